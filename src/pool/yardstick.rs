//! What the same requests would reserve if no page ever moved, as under PyTorch's expandable segments.
//!
//! The pool's own addresses cannot tell: it steps round every slot that awaits a fence, and so spreads further.
//! Large blocks are therefore placed a second time, on paper, but only while the pool is paying rent. Each such
//! run starts with the live blocks packed tight, so the figure errs on the low side.

use super::Pool;
use super::arenas::{ArenaId, Class};
use super::holes::Holes;
use super::ranges::Range;
use super::spans::{Span, SpanId, Spans};
use crate::driver::Driver;

/// A run ends after this many blocks with no rent: a few steps of a large model.
const PATIENCE: u32 = 8192;

const ENDLESS: u64 = 1 << 56;

#[derive(Default)]
pub struct Yardstick {
    run: Option<Box<Run>>,
    /// The furthest that each arena's large blocks have reached, by its index, and the sum of those.
    reach: Vec<u64>,
    large: u64,
    /// Small blocks are too many to follow, and their own addresses stand in.
    small: u64,
}

#[derive(Default)]
struct Run {
    spans: Spans,
    holes: Vec<Option<Holes>>,
    /// By the index of the pool's own span.
    blocks: Vec<Option<SpanId>>,
    patience: u32,
}

impl Yardstick {
    pub fn bytes(&self) -> u64 {
        self.large + self.small
    }

    #[inline(always)]
    pub fn is_running(&self) -> bool {
        self.run.is_some()
    }

    /// How many blocks the present run has.
    pub fn followed(&self) -> Option<usize> {
        self.run.as_ref().map(|run| run.blocks.iter().flatten().count())
    }

    #[inline(never)]
    pub fn placed(&mut self, id: SpanId, block: &Span, range: &Range) {
        let Some(Run { spans, holes, blocks, .. }) = self.run.as_deref_mut() else { return };
        let holes = entry(holes, range.arena.index()).get_or_insert_with(|| {
            let mut holes = Holes::default();
            spans.add_range(&mut holes, block.range, 0, ENDLESS);
            holes
        });
        let hole = holes.best_fit(spans, block.size).expect("the range is endless");
        let twin = spans.carve(holes, hole, spans[hole].start, block.size);
        *entry(blocks, id.index()) = Some(twin);
        let reach = entry(&mut self.reach, range.arena.index());
        let further = spans[twin].end().next_multiple_of(range.page_size()).saturating_sub(*reach);
        *reach += further;
        self.large += further;
    }

    #[inline(never)]
    pub fn vacated(&mut self, arena: ArenaId, id: SpanId) {
        let Some(run) = self.run.as_deref_mut() else { return };
        let Some(twin) = run.blocks.get_mut(id.index()).and_then(Option::take) else { return };
        let holes = run.holes[arena.index()].as_mut().expect("the twin was placed there");
        run.spans.vacate(holes, twin);
        run.patience -= 1;
        if run.patience == 0 {
            self.run = None;
        }
    }
}

#[inline(always)]
fn entry<T: Default>(by_index: &mut Vec<T>, index: usize) -> &mut T {
    if index >= by_index.len() {
        by_index.resize_with(index + 1, T::default);
    }
    &mut by_index[index]
}

impl<D: Driver, T: Copy> Pool<D, T> {
    /// Starts a run, or prolongs the present one.
    pub(super) fn keep_measuring(&mut self) {
        let ranges = self.ranges_of(Class::Small);
        self.budget.yardstick.small = ranges.map(|range| range.slots.len() as u64 * range.page_size()).sum();
        let missed = if self.budget.yardstick.is_running() { Vec::new() } else { self.large_blocks() };
        self.budget.yardstick.run.get_or_insert_default().patience = PATIENCE;
        missed.into_iter().for_each(|block| self.measure(block));
    }

    #[inline(always)]
    pub(super) fn measure(&mut self, block: SpanId) {
        if self.budget.yardstick.is_running() {
            let (span, range) = (&self.spans[block], &self.table.ranges[self.spans[block].range]);
            if self.arenas.all[range.arena].class == Class::Large {
                self.budget.yardstick.placed(block, span, range);
            }
        }
    }

    /// The live and pending blocks of the large ranges.
    pub(super) fn large_blocks(&self) -> Vec<SpanId> {
        let spans = self.ranges_of(Class::Large).flat_map(|range| self.spans.walk(range.first_span()));
        spans.filter(|&span| !self.spans[span].is_hole).collect()
    }
}
