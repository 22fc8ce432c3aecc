//! Freed blocks that other streams may still be using.
//!
//! Each waits for one event on every stream that it was shared with, as in PyTorch.

use std::collections::VecDeque;

use hashbrown::HashMap;

use super::exports::Export;
use super::fences::Generation;
use super::slab::{Id, Slab};
use super::spans::SpanId;
use crate::driver::{DeviceStream, Driver, Event};
use crate::types::{Device, Stream};

/// Events are asked about once in this many allocations, and at once just after a block has joined them.
const ALLOCATIONS_PER_QUERY: u32 = 32;
const QUERIES_PER_BLOCK: u32 = 2;
const MOST_QUERIES_SAVED: u32 = 8;

/// What may use a block, besides its own stream.
#[derive(Default)]
pub struct Users {
    pub streams: Vec<DeviceStream>,
    pub graph: bool,
    /// Other processes have let go by the time of the free, so there is nothing to wait for.
    pub export: Option<Export>,
}

#[derive(Clone, Copy, Debug)]
pub struct PendingBlock {
    pub span: SpanId,
    pub freed_in: Generation,
    users_left: usize,
}

#[derive(Default)]
pub struct Pending {
    blocks: Slab<PendingBlock>,
    /// Each stream's events, oldest first. No queue is empty.
    queues: HashMap<DeviceStream, VecDeque<(Event, Id<PendingBlock>)>>,
    /// Uses with no event yet, because a capture was open, the driver refused, or the stream is out of reach.
    unrecorded: Vec<(DeviceStream, Id<PendingBlock>)>,
    /// Blocks that a graph may use, for which there is nothing to wait.
    withheld: Vec<Id<PendingBlock>>,
    /// What is saved towards asking the driver about the events, in allocations.
    credit: u32,
}

impl Pending {
    pub fn is_empty(&self) -> bool {
        self.blocks.len() == 0
    }

    pub fn blocks(&self) -> impl Iterator<Item = &PendingBlock> {
        self.blocks.ids().into_iter().map(|id| &self.blocks[id])
    }

    pub fn add(&mut self, span: SpanId, freed_in: Generation, users: &Users) {
        let users_left = users.streams.len() + usize::from(users.graph);
        let id = self.blocks.insert(PendingBlock { span, freed_in, users_left });
        self.credit += QUERIES_PER_BLOCK * ALLOCATIONS_PER_QUERY;
        self.credit = self.credit.min(MOST_QUERIES_SAVED * ALLOCATIONS_PER_QUERY);
        self.unrecorded.extend(users.streams.iter().map(|&stream| (stream, id)));
        self.withheld.extend(users.graph.then_some(id));
    }

    /// For an allocation that may well find a backed place anyway. One that does not always asks.
    pub fn is_worth_asking(&mut self) -> bool {
        self.credit += 1;
        self.credit.checked_sub(ALLOCATIONS_PER_QUERY).map(|left| self.credit = left).is_some()
    }

    pub fn has_withheld(&self) -> bool {
        !self.withheld.is_empty()
    }

    /// Removes a wanted block that is withheld for a graph, and for nothing else.
    pub fn take_withheld(&mut self, is_wanted: impl Fn(SpanId) -> bool) -> Option<PendingBlock> {
        let fits =
            |&id: &Id<PendingBlock>| self.blocks[id].users_left == 1 && is_wanted(self.blocks[id].span);
        let id = self.withheld.remove(self.withheld.iter().position(fits)?);
        let block = self.blocks[id];
        self.blocks.remove(id);
        Some(block)
    }

    /// Takes the withheld blocks as freed `now`, by a stream that only a fence can cover.
    pub fn stop_withholding(&mut self, device: Device, now: Generation) {
        for id in self.withheld.drain(..) {
            self.blocks[id].freed_in = now;
            self.unrecorded.push((DeviceStream { device, stream: Stream::PER_THREAD }, id));
        }
    }

    /// Records the events that are owed. A late event covers all that an earlier one would have.
    pub fn record(&mut self, driver: &mut impl Driver) {
        self.record_on(driver, Stream::is_within_reach);
    }

    /// Records what is owed on a stream that is about to be destroyed, or else leaves it to a fence.
    pub fn forget(&mut self, stream: Stream, driver: &mut impl Driver) {
        self.record_on(driver, |other| other == stream);
        for (at, _) in self.unrecorded.iter_mut().filter(|(at, _)| at.stream == stream) {
            at.stream = Stream::PER_THREAD;
        }
    }

    fn record_on(&mut self, driver: &mut impl Driver, is_wanted: impl Fn(Stream) -> bool) {
        self.unrecorded.retain(|&(at, id)| {
            let event = is_wanted(at.stream).then(|| driver.record(at).ok()).flatten();
            event.map(|event| self.queues.entry(at).or_default().push_back((event, id))).is_none()
        });
    }

    /// Whether some use has no event, so that for now only a fence covers it.
    pub fn has_unrecorded(&self) -> bool {
        !self.unrecorded.is_empty()
    }

    /// Removes and returns the blocks that no stream uses any more.
    pub fn collect(&mut self, driver: &mut impl Driver, passed: Generation) -> Vec<PendingBlock> {
        let mut finished = Vec::new();
        let mut user_done = |blocks: &mut Slab<PendingBlock>, id| {
            blocks[id].users_left -= 1;
            if blocks[id].users_left == 0 {
                finished.push(blocks[id]);
                blocks.remove(id);
            }
        };
        let (blocks, device) = (&mut self.blocks, driver.device());
        self.unrecorded.retain(|&(at, id)| {
            let fenced = at.device == device && blocks[id].freed_in <= passed;
            if fenced {
                user_done(blocks, id);
            }
            !fenced
        });
        self.queues.retain(|at, queue| {
            while let Some(&(event, id)) = queue.front()
                && (at.device == device && blocks[id].freed_in <= passed
                    || driver.has_passed(event) == Ok(true))
            {
                queue.pop_front();
                driver.recycle(event);
                user_done(blocks, id);
            }
            !queue.is_empty()
        });
        // The map's order is random, and placement should not be.
        finished.sort_unstable_by_key(|block| block.span.index());
        finished
    }

    /// The last event on some stream.
    pub fn any_last_event(&self) -> Option<Event> {
        self.queues.values().find_map(|queue| queue.back()).map(|&(event, _)| event)
    }
}
