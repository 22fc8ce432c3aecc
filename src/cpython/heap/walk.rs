//! The walk itself.
//!
//! It goes breadth first, so that paths are short, but takes only a sample of a large container. The
//! rest, the *bulk*, comes last and depth first. A data set of millions of objects therefore cannot use up
//! the time before a small list is reached, and costs the walk no memory beyond its marks.
//!
//! A walk can stop, and a later one go on from its [`Progress`] after the job has run. That holds only
//! addresses, and each is trusted again only once it has been reached from a root that is alive.

use std::collections::VecDeque;
use std::ops::ControlFlow::{self, Break, Continue};
use std::ops::Range;
use std::time::Duration;

use hashbrown::{HashMap, HashSet};

use super::extensions::Extensions;
use super::marks::Marks;
use super::survey::Surveyed;
use super::{Heap, Object, arrays};

/// A container with more children than this is sampled first.
const LARGE: usize = 512;
/// How many children the sample takes from each end.
const SAMPLE: usize = 32;
/// Past this many links, everything is bulk.
const MOST_BREADTH_FIRST: usize = 1 << 19;
const MOST_LINKS: usize = 1 << 21;
/// A link with this many bytes beneath it is reported even if it leads to no target.
pub(super) const HEAVY: u64 = 32 << 10;
const STEPS_PER_CLOCK_READING: u32 = 1 << 12;
/// An entry of the bulk with fewer objects is finished although the time is up. Finding it again is slow.
const SMALL_ENTRY: usize = 1024;
/// Every node of a long linked list is heavy, and naming one takes some 400 bytes. A slice has time for only a few.
const DEEP: u8 = 64;
const MOST_DEEP: usize = 1 << 15;
const MOST_DEEP_IN_A_SLICE: usize = 2048;

/// What the walks of one search have seen. It holds addresses, never references.
#[derive(Default)]
pub struct Progress {
    pub(super) marks: Marks,
    /// Objects that are entered only as roots, such as the namespaces of modules, unless they have been.
    pub(super) fences: HashMap<usize, bool>,
    /// Parents come before their children.
    pub(super) links: Vec<Link>,
    /// The first link that is still to be expanded.
    pub(super) next: usize,
    /// Links whose children are still to be visited, and the positions of those.
    pub(super) bulk: VecDeque<(u32, Range<usize>)>,
    /// How many tiers of roots have been taken.
    pub(super) tiers: usize,
    /// Counts the walks.
    turn: u32,
    /// Whether it goes in slices, and so has no time to look for the far end of a container.
    pub(super) is_sliced: bool,
    /// What a survey found beneath the heavy objects.
    pub(super) surveyed: HashMap<usize, Surveyed>,
    /// Whether something was left out for good.
    pub(super) has_gaps: bool,
}

impl Progress {
    pub fn fence(&mut self, object: Object<'_>) {
        self.marks.insert(object.address());
        self.fences.insert(object.address(), false);
    }

    /// Takes the links, each with the totals of all beneath it.
    pub(super) fn take_totals(&mut self) -> Vec<Link> {
        let mut links = std::mem::take(&mut self.links);
        (self.next, self.tiers) = (0, 0);
        self.bulk.clear();
        for index in (0..links.len()).rev() {
            let link = &mut links[index];
            if let Some(Surveyed { link: known, .. }) = self.surveyed.get(&link.address) {
                (link.children, link.objects, link.bytes) = (known.children, known.objects, known.bytes);
            }
            let link = *link;
            if let Origin::Parent(parent) = link.origin {
                let parent = &mut links[parent as usize];
                parent.objects = parent.objects.saturating_add(link.objects);
                parent.bytes += link.bytes;
            }
        }
        links
    }
}

/// Where a link hangs.
#[derive(Clone, Copy, Debug)]
pub enum Origin {
    /// Below an earlier link.
    Parent(u32),
    /// It is the caller's root with this index.
    Root(u32),
    /// Something that the walk cannot see refers to it.
    Unnamed,
    /// It is part of an unreachable cycle.
    Garbage,
}

#[derive(Clone, Copy, Debug)]
pub struct Link {
    pub(super) address: usize,
    /// The last walk that reached it.
    turn: u32,
    /// Where its parent has it, if it is part of the bulk.
    pub(super) position: u32,
    /// Whether it is a large list or dictionary, which can be entered at any position.
    pub(super) is_indexed: bool,
    /// Whether some of its children are still to be visited.
    pub(super) is_open: bool,
    pub origin: Origin,
    /// The index of the target class that the object is an instance of.
    pub target: Option<u8>,
    /// How many references the object holds.
    pub children: u32,
    /// The objects first reached through this one, itself included, and their size.
    pub objects: u32,
    pub bytes: u64,
}

/// For each link, whether it or one beneath it passes the test.
pub(super) fn leading_to(links: &[Link], test: impl Fn(&Link) -> bool) -> Vec<bool> {
    let mut leads = vec![false; links.len()];
    for (index, link) in links.iter().enumerate().rev() {
        leads[index] |= test(link);
        if let Origin::Parent(parent) = link.origin {
            leads[parent as usize] |= leads[index];
        }
    }
    leads
}

pub struct Walk<'a, 'py> {
    python: &'a Heap<'py>,
    pub(super) progress: &'a mut Progress,
    roots: HashSet<usize>,
    targets: Vec<Object<'py>>,
    /// If one of the targets is no class. It then stands for every class of an extension.
    extensions: Option<Extensions>,
    /// Which target, if any, each recently seen class belongs to.
    class_targets: [Option<(Object<'py>, Option<u8>)>; 64],
    /// A class reads better under its own name than as some instance's `__class__`.
    follows_classes: bool,
    deadline: Duration,
    steps: u32,
    pub(super) has_stopped: bool,
}

impl<'a, 'py> Walk<'a, 'py> {
    /// Looks for instances of the classes in `targets`, for at most `budget` of this thread's CPU time.
    pub fn new(
        python: &'a Heap<'py>,
        progress: &'a mut Progress,
        targets: Vec<Object<'py>>,
        budget: Duration,
    ) -> Self {
        // malloc maps this much apart, so the job's heap gets no hole. Room that is not touched is free.
        let _ = progress.links.try_reserve_exact(MOST_LINKS.saturating_sub(progress.links.len()));
        progress.turn += 1;
        targets.iter().copied().for_each(arrays::recognise);
        Self {
            python,
            progress,
            roots: HashSet::new(),
            extensions: targets.iter().find(|each| !each.is_class()).copied().map(Extensions::loaded),
            targets,
            class_targets: [None; 64],
            follows_classes: false,
            deadline: thread_time().saturating_add(budget),
            steps: 0,
            has_stopped: false,
        }
    }

    /// Walks from each tier of roots in turn, and then through the bulk. Roots are numbered on.
    pub fn visit_tiers(&mut self, tiers: &[Vec<Object<'py>>]) {
        self.roots = tiers.iter().flatten().map(|root| root.address()).collect();
        self.visit([]);
        while let Some(tier) = tiers.get(self.progress.tiers).filter(|_| !self.has_stopped) {
            let first = tiers[..self.progress.tiers].iter().map(Vec::len).sum::<usize>() as u32;
            self.progress.tiers += 1;
            self.visit(tier.iter().copied().zip((first..).map(Origin::Root)));
        }
        self.visit_bulk();
    }

    /// Goes breadth first from `roots`, leaving the bulk for [`Walk::visit_bulk`].
    pub(super) fn visit(&mut self, roots: impl IntoIterator<Item = (Object<'py>, Origin)>) {
        for (root, origin) in roots {
            let fence = self.progress.fences.get_mut(&root.address());
            let opens = fence.is_some_and(|is_entered| !std::mem::replace(is_entered, true));
            if self.progress.marks.insert(root.address()) || opens {
                self.add_link(root, origin, true);
            }
        }
        let mut sample = Vec::new();
        while self.progress.next < self.progress.links.len() && !self.has_stopped {
            let index = self.progress.next as u32;
            match self.reach(index) {
                Some(object) => self.expand(index, object, &mut sample),
                None if self.has_stopped => return,
                None => {}
            }
            self.progress.next += 1;
        }
    }

    /// A link's object. None if the way that an earlier walk took no longer leads there, or the time is up.
    fn reach(&mut self, index: u32) -> Option<Object<'py>> {
        let turn = self.progress.turn;
        let (mut top, mut below) = (index, Vec::new());
        while self.link(top).turn != turn {
            let Link { origin, address, .. } = *self.link(top);
            match origin {
                Origin::Parent(parent) => below.push(std::mem::replace(&mut top, parent)),
                _ => self.link(top).turn = self.roots.contains(&address).then_some(turn)?,
            }
            self.tick().continue_value()?;
        }
        // SAFETY: this walk has met an object at that address, and none dies during a walk.
        let mut object = unsafe { Object::at(self.link(top).address) }?;
        for index in below.into_iter().rev() {
            let (Link { address, position, .. }, python, mut found) = (*self.link(index), self.python, None);
            let mut seek = |child: Object<'py>| {
                found = found.or(Some(child).filter(|child| child.address() == address));
                if found.is_some() { Break(()) } else { self.tick() }
            };
            match object.many_entries(LARGE).filter(|_| position > 0) {
                Some(_) => python.entries(object, position as usize, |_, child| seek(child)),
                None => object.children(seek),
            }
            object = found?;
            self.link(index).turn = turn;
        }
        Some(object)
    }

    fn expand(&mut self, index: u32, object: Object<'py>, sample: &mut Vec<Object<'py>>) {
        let mut count = 0;
        sample.clear();
        object.children(|child| {
            if count < LARGE {
                sample.push(child);
            } else {
                sample[SAMPLE + count % SAMPLE] = child;
            }
            count += 1;
            let is_hurried = self.tick().is_break() || self.progress.is_sliced;
            if count > LARGE && is_hurried { Break(()) } else { Continue(()) }
        });
        self.link(index).children = count.try_into().unwrap_or(u32::MAX);
        self.link(index).is_open = false;
        self.count(index, object, count);
        if count > LARGE || self.progress.links.len() >= MOST_BREADTH_FIRST {
            self.defer(index);
            sample.truncate(if count > LARGE { 2 * SAMPLE } else { 0 });
        }
        for &child in sample.iter() {
            if !self.enters(object, child) {
                continue;
            }
            if child.is_container() || self.target(child).is_some() || self.python.size(child, 0) >= HEAVY {
                self.add_link(child, Origin::Parent(index), true);
            } else {
                self.count(index, child, 0);
            }
        }
    }

    fn defer(&mut self, index: u32) {
        let link = &mut self.progress.links[index as usize];
        link.is_open = true;
        match self.progress.surveyed.get(&link.address).and_then(|known| known.parts.as_ref()) {
            Some(parts) => self.progress.bulk.extend(parts.iter().map(|part| (index, part.clone()))),
            None => self.progress.bulk.push_back((index, 0..usize::MAX)),
        }
    }

    /// Visits what [`Walk::visit`] left out. Only the paths to targets and large containers become links.
    pub(super) fn visit_bulk(&mut self) {
        let (python, mut pending, mut path) = (self.python, Vec::new(), Vec::new());
        while let Some((index, part)) = self.progress.bulk.front().cloned().filter(|_| !self.has_stopped) {
            let Some(container) = self.reach(index) else {
                self.progress.bulk.drain(..usize::from(!self.has_stopped));
                continue;
            };
            let (mut last, mut count) = (part.start, 0);
            let mut visit = |position: usize, child| {
                if part.contains(&position) && self.enters(container, child) {
                    let first_link = self.progress.links.len();
                    pending.push((child, 0));
                    self.descend(index, &mut pending, &mut path);
                    if let Some(link) = self.progress.links.get_mut(first_link) {
                        link.position = position as u32;
                    }
                }
                last = last.max(position);
                if position < part.end { self.tick() } else { Break(()) }
            };
            match container.many_entries(LARGE) {
                Some(all) => {
                    python.entries(container, part.start, visit);
                    count = all;
                }
                None => container.children(|child| {
                    count += 1;
                    visit(count - 1, child)
                }),
            }
            self.progress.next = self.progress.links.len();
            let (has_stopped, link) = (self.has_stopped, self.link(index));
            link.is_indexed = container.many_entries(LARGE).is_some();
            let count = count.max(link.children as usize) as u64;
            link.bytes +=
                python.size(container, count).saturating_sub(python.size(container, link.children.into()));
            (link.children, link.is_open) = (count.try_into().unwrap_or(u32::MAX), has_stopped);
            match has_stopped {
                true => self.progress.bulk[0].1.start = last,
                false => _ = self.progress.bulk.pop_front(),
            }
        }
    }

    /// `pending` pairs objects with their depth below `container`; `path` leads from it to the current one.
    #[inline]
    fn descend(
        &mut self,
        container: u32,
        pending: &mut Vec<(Object<'py>, usize)>,
        path: &mut Vec<(Object<'py>, Option<u32>)>,
    ) {
        let mut visited = 0;
        while let Some((object, depth)) = pending.pop() {
            path.truncate(depth);
            path.push((object, None));
            if self.target(object).is_some() {
                self.link_path(container, path);
            }
            visited += 1;
            let most = if self.tick().is_break() && visited > SMALL_ENTRY { 0 } else { LARGE };
            let (mut count, mut has_more) = (0, false);
            object.children(|child| {
                has_more = count == most;
                if has_more {
                    return Break(());
                }
                count += 1;
                if self.enters(object, child) {
                    if child.is_container() || self.target(child).is_some() {
                        pending.push((child, depth + 1));
                    } else {
                        self.count(container, child, 0);
                    }
                }
                let _ = self.tick();
                Continue(())
            });
            let owner = if has_more { self.link_path(container, path) } else { container };
            self.count(owner, object, count);
            if has_more {
                self.link(owner).children = count as u32;
                self.defer(owner);
            }
        }
    }

    /// Gives the link at the end of the path.
    fn link_path(&mut self, container: u32, path: &mut [(Object<'py>, Option<u32>)]) -> u32 {
        let linked = path.iter().rposition(|(_, link)| link.is_some());
        let mut parent = linked.and_then(|last| path[last].1).unwrap_or(container);
        for (object, link) in &mut path[linked.map_or(0, |last| last + 1)..] {
            parent = self.add_link(*object, Origin::Parent(parent), false);
            *link = Some(parent);
        }
        parent
    }

    #[inline]
    fn enters(&mut self, parent: Object<'py>, child: Object<'py>) -> bool {
        (child != parent.class() || self.follows_classes) && self.progress.marks.insert(child.address())
    }

    #[inline]
    fn link(&mut self, index: u32) -> &mut Link {
        &mut self.progress.links[index as usize]
    }

    fn add_link(&mut self, object: Object<'py>, origin: Origin, is_open: bool) -> u32 {
        if self.progress.links.len() >= MOST_LINKS {
            self.give_up();
        }
        let (address, turn, target) = (object.address(), self.progress.turn, self.target(object));
        let links = &mut self.progress.links;
        links.push(Link {
            address,
            turn,
            position: 0,
            is_indexed: false,
            is_open,
            origin,
            target,
            children: 0,
            objects: 0,
            bytes: 0,
        });
        links.len() as u32 - 1
    }

    #[inline]
    fn count(&mut self, index: u32, object: Object<'py>, children: usize) {
        let (bytes, link) = (self.python.size(object, children as u64), self.link(index));
        link.objects = link.objects.saturating_add(1);
        link.bytes += bytes;
    }

    #[inline]
    fn target(&mut self, object: Object<'py>) -> Option<u8> {
        let class = object.class();
        let slot = &mut self.class_targets[class.address() / 32 % 61];
        match *slot {
            Some((known, target)) if known == class => target,
            _ => {
                let target = self.targets.iter().position(|&target| match &self.extensions {
                    Some(extensions) if !target.is_class() => extensions.own(object),
                    _ => self.python.is_instance(object, target),
                });
                slot.insert((class, target.map(|index| index as u8))).1
            }
        }
    }

    /// Counts a step, and breaks from the moment that the time is up.
    #[inline]
    pub(super) fn tick(&mut self) -> ControlFlow<()> {
        self.steps = self.steps.wrapping_add(1);
        if self.steps.is_multiple_of(STEPS_PER_CLOCK_READING) && thread_time() >= self.deadline {
            self.has_stopped = true;
        }
        if self.has_stopped { Break(()) } else { Continue(()) }
    }

    pub(super) fn give_up(&mut self) {
        (self.has_stopped, self.progress.has_gaps) = (true, true);
    }

    pub(super) fn follow_classes(&mut self) {
        self.follows_classes = true;
    }

    pub(super) fn has_visited(&mut self, object: Object<'py>) -> bool {
        self.progress.marks.contains(object.address())
    }

    pub(super) fn python(&self) -> &'a Heap<'py> {
        self.python
    }

    /// The links that lead to a target or are heavy, with their totals, parents first, and whether that is all.
    /// None if one of them is from an earlier walk, and so may be dead.
    pub fn finish(self) -> Option<(Vec<(Object<'py>, Link)>, bool)> {
        let links = self.progress.take_totals();
        let wanted = leading_to(&links, |link| link.target.is_some() || link.bytes >= HEAVY);
        let (mut places, mut kept) = (Vec::with_capacity(links.len()), Vec::new());
        let (mut deep, most_deep) =
            (0, if self.progress.is_sliced { MOST_DEEP_IN_A_SLICE } else { MOST_DEEP });
        for (mut link, is_wanted) in links.into_iter().zip(wanted) {
            let mut depth = 0_u8;
            if let Origin::Parent(parent) = &mut link.origin {
                (*parent, depth) = places[*parent as usize];
            }
            places.push((kept.len() as u32, depth.saturating_add(1)));
            deep += usize::from(is_wanted && depth >= DEEP);
            if depth >= DEEP && deep > most_deep {
                self.progress.has_gaps |= link.target.is_some();
            } else if is_wanted {
                let address = (link.turn == self.progress.turn).then_some(link.address)?;
                // SAFETY: this walk has met an object at that address, and none dies during a walk.
                kept.push((unsafe { Object::at(address) }?, link));
            }
        }
        Some((kept, !self.has_stopped && !self.progress.has_gaps))
    }
}

fn thread_time() -> Duration {
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `now` is valid for writing, and every Linux has this clock.
    unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut now) };
    Duration::new(now.tv_sec as u64, now.tv_nsec as u32)
}
