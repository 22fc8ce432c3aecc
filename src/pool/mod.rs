//! Where a block goes on one device.
//!
//! Addresses are plentiful and pages are scarce, so the pool keeps them apart:
//!
//! ```text
//! range of stream A   | block |  block  |      hole       | block |   hole ...
//! its slots           |    0     |    1     |    2     |    3     |    4   ...
//!                          |          |          :          |
//! pages                  page 7     page 2     page 5     page 4
//!                                                |
//! range of stream B                         |  block   |    hole ...
//! ```
//!
//! A *range* is reserved addresses, tiled by blocks and *holes*, and cut into page-sized *slots*. A *page*
//! is physical memory, shared by all streams. It is *busy* while a block touches it and otherwise *idle*,
//! so a hole costs addresses and no memory. A page that moves stays mapped at its old slot (page 5 above):
//! either *alias* can claim it later with no driver call.
//!
//! Two rules keep this safe. A page changes stream, and a slot is unmapped, only after a device-wide
//! *fence* recorded after the last free has passed. The pool never waits: it hands a [`Wait`] to its caller.
#![forbid(unsafe_code)]

mod arenas;
mod backing;
mod blocks;
mod budget;
mod exports;
mod fences;
mod holes;
mod inspect;
mod pages;
mod pending;
mod placement;
mod ranges;
mod sharing;
mod slab;
mod spans;
mod spilling;
mod table;
mod trim;
mod yardstick;

use hashbrown::HashMap;

use self::arenas::{ArenaId, Arenas, Class};
pub use self::arenas::{SMALL_BLOCK, Spill};
use self::blocks::{Block, Blocks};
use self::budget::Budget;
pub use self::exports::Footprint;
pub use self::fences::Wait;
use self::fences::{Fences, Generation};
pub use self::inspect::{BlockInfo, BlockState, Segment};
use self::pages::Side;
pub use self::pages::Turnover;
use self::pending::{Pending, Users};
use self::placement::preferred_start;
use self::spans::{SpanId, Spans};
use self::table::PageTable;
use crate::driver::{Driver, DriverError};
use crate::types::{Address, BLOCK_ALIGNMENT, Stream, Tally};

#[derive(Clone, Copy, Debug)]
pub struct Config {
    /// The most memory that the process may hold on the device.
    pub limit: u64,
    /// Whether a page may stay mapped at several addresses.
    pub aliases: bool,
}

/// Why a block was not placed. The pool is as usable as before.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// The device or the limit is full, at least until [`Pool::settle`] has nothing to wait for.
    Full,
    /// No more addresses can be reserved, at least until [`Pool::trim`].
    OutOfAddresses,
    Driver(DriverError),
}

impl From<DriverError> for Refusal {
    fn from(error: DriverError) -> Self {
        if error == DriverError::OutOfMemory { Self::Full } else { Self::Driver(error) }
    }
}

/// Backed addresses that are set aside for a block, until [`Pool::fill`].
#[must_use]
pub struct Place {
    span: SpanId,
    requested: u64,
    /// Whether a graph may hold its address.
    is_in_graph: bool,
}

/// A block that has just been freed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Freed<T> {
    pub size: u64,
    pub requested: u64,
    pub tag: T,
}

/// One device's memory. Each live block carries a `T` for the caller.
pub struct Pool<D, T> {
    driver: D,
    config: Config,
    /// What other allocators hold against the same limit.
    held_by_others: u64,
    arenas: Arenas,
    spans: Spans,
    table: PageTable,
    blocks: Blocks<T>,
    shared_with: HashMap<Address, Users>,
    pending: Pending,
    /// Small blocks, then the others.
    pending_tally: [Tally; 2],
    fences: Fences,
    budget: Budget,
    /// While set, there is no fence, event, query, wait or unmap.
    is_capturing: bool,
}

impl<D: Driver, T: Copy> Pool<D, T> {
    pub fn new(driver: D, config: Config) -> Self {
        Self {
            driver,
            config,
            held_by_others: 0,
            arenas: Arenas::default(),
            spans: Spans::default(),
            table: PageTable::default(),
            blocks: Blocks::default(),
            shared_with: HashMap::new(),
            pending: Pending::default(),
            pending_tally: Default::default(),
            fences: Fences::default(),
            budget: Budget::default(),
            is_capturing: false,
        }
    }

    /// Places a block for use on `stream`. On success `tag` is called with its rounded size.
    #[inline(always)]
    pub fn allocate(
        &mut self,
        requested: u64,
        stream: Stream,
        tag: impl FnOnce(u64) -> T,
    ) -> Result<Address, Refusal> {
        let place = match self.place_quickly(requested, stream) {
            Some(place) => place,
            None => self.place_slowly(requested, stream)?,
        };
        Ok(self.fill(place, tag))
    }

    /// Takes the best fit if it is backed. This maps nothing, so the driver cannot make it wait.
    #[inline(always)]
    pub fn place_quickly(&mut self, requested: u64, stream: Stream) -> Option<Place> {
        let (arena, size) = self.arena_and_size(requested, stream)?;
        if self.fences.is_due() || self.arenas.all[arena].pending > 0 {
            self.keep_up(arena);
        }
        Some(Place { span: self.place_at_best_fit(arena, size)?, requested, is_in_graph: false })
    }

    /// For when [`Pool::place_quickly`] has found nothing.
    #[inline(never)]
    pub fn place_slowly(&mut self, requested: u64, stream: Stream) -> Result<Place, Refusal> {
        let (arena, size) = self.arena_and_size(requested, stream).ok_or(Refusal::Full)?;
        if let Some(span) = self.reuse_withheld(arena, size) {
            return Ok(Place { span, requested, is_in_graph: true });
        }
        Ok(Place { span: self.place_anywhere(arena, size)?, requested, is_in_graph: false })
    }

    /// Makes the block live. `tag` is called with its rounded size.
    #[inline(always)]
    pub fn fill(
        &mut self,
        Place { span, requested, is_in_graph }: Place,
        tag: impl FnOnce(u64) -> T,
    ) -> Address {
        let (start, size) = (self.spans[span].start, self.spans[span].size);
        self.budget.note_busy(self.table.pages.busy_bytes(Side::Device));
        self.measure(span);
        let block = Block { padding: (size - requested) as u16, is_shared: false, tag: tag(size) };
        self.blocks.insert(&self.spans, span, block);
        if is_in_graph {
            self.users_of(span).graph = true;
        }
        Address(start)
    }

    /// Frees the live block that starts at `address`, if there is one. Never waits, and never fails.
    #[inline(always)]
    pub fn free(&mut self, address: Address) -> Option<Freed<T>> {
        let (span, block) = self.blocks.remove(&self.spans, address)?;
        let size = self.spans[span].size;
        let freed_in = self.fences.stamp_free(size);
        if block.is_shared {
            self.hold_back(span, freed_in);
        } else {
            self.vacate(span, freed_in);
        }
        Some(Freed { size, requested: size - u64::from(block.padding), tag: block.tag })
    }

    /// Set this for as long as any stream of the device may be capturing a graph.
    pub fn set_capturing(&mut self, capturing: bool) {
        if std::mem::replace(&mut self.is_capturing, capturing) && !capturing {
            self.pending.record(&mut self.driver);
        }
    }

    pub fn set_limit(&mut self, bytes: u64) {
        self.config.limit = bytes;
    }

    pub fn set_held_by_others(&mut self, bytes: u64) {
        self.held_by_others = bytes;
    }

    pub fn driver(&mut self) -> &mut D {
        &mut self.driver
    }

    #[inline(always)]
    fn arena_and_size(&mut self, requested: u64, stream: Stream) -> Option<(ArenaId, u64)> {
        if requested > self.config.limit {
            return None;
        }
        let size = requested.max(1).next_multiple_of(BLOCK_ALIGNMENT);
        Some((self.arenas.of(stream)[Class::index_for(size)], size))
    }

    #[inline(always)]
    fn place_at_best_fit(&mut self, arena: ArenaId, size: u64) -> Option<SpanId> {
        let arena = &mut self.arenas.all[arena];
        let hole = arena.holes.best_fit(&self.spans, size)?;
        let range = self.spans[hole].range;
        let start = preferred_start(&self.spans[hole], &self.table.ranges[range], size);
        let extent = self.table.extent(range, start, size);
        if !self.table.is_ready(&extent, arena.stream, self.fences.passed()) {
            return None;
        }
        self.table.enter(&extent, arena.stream);
        Some(self.spans.carve(&mut arena.holes, hole, start, size))
    }

    #[inline(always)]
    fn vacate(&mut self, block: SpanId, freed_in: Generation) {
        let span = &self.spans[block];
        let arena = self.table.ranges[span.range].arena;
        let extent = self.table.extent(span.range, span.start, span.size);
        self.table.leave(&extent, freed_in);
        if self.budget.yardstick.is_running() {
            self.budget.yardstick.vacated(arena, block);
        }
        self.spans.vacate(&mut self.arenas.all[arena].holes, block);
    }

    /// Records a fence if one is due, and takes back the arena's pending blocks that are done.
    #[inline(never)]
    fn keep_up(&mut self, arena: ArenaId) {
        if self.is_capturing {
            return;
        }
        if self.fences.is_due() {
            self.fences.record(&mut self.driver, self.arenas.all[arena].stream);
        }
        if self.arenas.all[arena].pending > 0 && self.pending.is_worth_asking() {
            self.collect_pending();
        }
    }

    /// Asks the device what has finished. No capture may be open.
    fn poll(&mut self) {
        self.fences.poll(&mut self.driver);
        self.collect_pending();
    }
}
