//! Sorts out what no root reaches.
//!
//! Not being found proves nothing: C code or a running loop's value stack may hold the object. So this
//! counts references, as the collector does. An object with more references than the other orphans
//! account for is held from outside, and only what none of those reaches is garbage.

use hashbrown::HashMap;

use super::{Object, Origin, Walk, collector};

/// Bounds the memory that counting takes.
const MOST_ORPHANS: usize = 1 << 20;
const MOST_TRACKED_IN_A_SLICE: usize = 30_000;
const MOST_ORPHANS_IN_A_SLICE: usize = 5000;

struct Orphan<'py> {
    outside_references: i64,
    referrer: Option<Object<'py>>,
    followed: bool,
}

impl<'py> Walk<'_, 'py> {
    /// Walks from every tracked object that earlier walks did not visit.
    pub fn visit_orphans(&mut self) {
        let Some(objects) = self.list_orphans() else { return self.give_up() };
        let mut orphans = HashMap::new();
        for &object in &objects {
            let outside_references = object.references().into();
            orphans.insert(object, Orphan { outside_references, referrer: None, followed: false });
            if self.tick().is_break() {
                return;
            }
        }
        for &object in &objects {
            object.children(|child| {
                if let Some(orphan) = orphans.get_mut(&child) {
                    orphan.outside_references -= 1;
                    orphan.referrer = Some(object);
                }
                self.tick()
            });
            if self.tick().is_break() {
                return;
            }
        }

        self.follow_classes();
        let held = objects.iter().filter(|object| orphans[*object].outside_references > 0);
        self.visit(held.map(|&object| (object, Origin::Unnamed)));
        self.visit_bulk();
        for object in objects {
            if self.tick().is_break() {
                return;
            }
            if !self.has_visited(object) {
                self.visit([(cycle_above(object, &mut orphans), Origin::Garbage)]);
                self.visit_bulk();
            }
        }
    }

    /// Oldest first. A slice has time only for the youngest, and what the others refer to then counts as held.
    fn list_orphans(&mut self) -> Option<Vec<Object<'py>>> {
        let mut orphans = Vec::new();
        for (count, object) in collector::tracked(self.python())?.enumerate() {
            if self.tick().is_break() || orphans.len() == MOST_ORPHANS {
                return None;
            }
            if self.progress.is_sliced
                && (count == MOST_TRACKED_IN_A_SLICE || orphans.len() == MOST_ORPHANS_IN_A_SLICE)
            {
                self.progress.has_gaps = true;
                break;
            }
            if !self.has_visited(object) {
                orphans.push(object);
            }
        }
        orphans.reverse();
        Some(orphans)
    }
}

/// Only garbage refers to garbage, so going from referrer to referrer ends in the cycle that keeps it.
fn cycle_above<'py>(mut object: Object<'py>, orphans: &mut HashMap<Object<'py>, Orphan<'py>>) -> Object<'py> {
    while let Some(orphan) = orphans.get_mut(&object).filter(|orphan| !orphan.followed) {
        orphan.followed = true;
        object = orphan.referrer.unwrap_or(object);
    }
    object
}
