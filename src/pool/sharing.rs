//! Blocks that something besides their own stream may use after their free: another stream, or a graph.

use super::arenas::ArenaId;
use super::fences::Generation;
use super::pending::Users;
use super::spans::SpanId;
use super::{Pool, SMALL_BLOCK};
use crate::driver::{DeviceStream, Driver};
use crate::types::{Address, Stream};

impl<D: Driver, T: Copy> Pool<D, T> {
    /// Delays reuse of the live block that holds `address` until `user` has finished what it has at the free.
    /// Says whether there is such a block.
    pub fn record_stream(&mut self, address: Address, user: DeviceStream) -> bool {
        let Some(span) = self.block_holding(address) else { return false };
        if user != (DeviceStream { device: self.driver.device(), stream: self.stream_of(span) }) {
            let streams = &mut self.users_of(span).streams;
            if !streams.contains(&user) {
                streams.push(user);
            }
        }
        true
    }

    pub fn owes_events(&self) -> bool {
        self.pending.has_unrecorded()
    }

    /// Call it before a stream is destroyed, since a capture may have put off the stream's events.
    pub fn forget_stream(&mut self, stream: Stream) {
        self.pending.forget(stream, &mut self.driver);
    }

    /// Notes that a graph may hold the address of any block now live on a stream that could join its capture.
    ///
    /// PyTorch frees cuBLAS workspaces that graphs still write to. Its own cache leaves such a block on a
    /// stream that is seldom used again, whereas we would give its pages to another stream at once.
    pub fn withhold_for_graph(&mut self) {
        let spans: Vec<SpanId> =
            self.blocks.spans().filter(|&span| self.stream_of(span) != Stream::DEFAULT).collect();
        spans.into_iter().for_each(|span| self.users_of(span).graph = true);
    }

    /// Gives a withheld block of just this size to its own stream again, as PyTorch would.
    ///
    /// Otherwise a library that captures at every step would have every step's blocks withheld.
    pub(super) fn reuse_withheld(&mut self, arena: ArenaId, size: u64) -> Option<SpanId> {
        let (spans, ranges) = (&self.spans, &self.table.ranges);
        let is_alike = |span: SpanId| spans[span].size == size && ranges[spans[span].range].arena == arena;
        let span = self.pending.take_withheld(is_alike)?.span;
        self.end_pending(span);
        if self.budget.yardstick.is_running() {
            self.budget.yardstick.vacated(arena, span);
        }
        Some(span)
    }

    /// Lets the freed blocks that were withheld for graphs go, at the next fence. Says whether there were any.
    ///
    /// Call it where PyTorch would empty its cache: when asked to, and before running out of memory.
    pub fn stop_withholding(&mut self) -> bool {
        let any = !self.is_capturing && self.pending.has_withheld();
        if any {
            self.pending.stop_withholding(self.driver.device(), self.fences.stamp_free(0));
        }
        any
    }

    #[inline(never)]
    pub(super) fn hold_back(&mut self, block: SpanId, freed_in: Generation) {
        let span = self.spans[block];
        let users = self.shared_with.remove(&Address(span.start)).expect("a shared block has users");
        if users.streams.is_empty() && !users.graph {
            return self.vacate(block, freed_in);
        }
        self.pending.add(block, freed_in, &users);
        self.arenas.all[self.table.ranges[span.range].arena].pending += 1;
        self.pending_tally[usize::from(span.size > SMALL_BLOCK)].add(span.size);
        if !self.is_capturing {
            self.pending.record(&mut self.driver);
        }
        if self.pending.has_unrecorded() {
            self.fences.wish();
        }
    }

    pub(super) fn collect_pending(&mut self) {
        for block in self.pending.collect(&mut self.driver, self.fences.passed()) {
            self.end_pending(block.span);
            self.vacate(block.span, block.freed_in);
        }
    }

    fn end_pending(&mut self, block: SpanId) {
        let span = self.spans[block];
        self.arenas.all[self.table.ranges[span.range].arena].pending -= 1;
        self.pending_tally[usize::from(span.size > SMALL_BLOCK)].remove(span.size);
    }

    fn stream_of(&self, span: SpanId) -> Stream {
        self.arenas.all[self.table.ranges[self.spans[span].range].arena].stream
    }

    pub(super) fn users_of(&mut self, span: SpanId) -> &mut Users {
        self.blocks.mark_shared(span);
        self.shared_with.entry(Address(self.spans[span].start)).or_default()
    }
}
