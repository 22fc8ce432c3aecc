//! Divides ranges of addresses into blocks and holes, by splitting and merging.

use std::iter;

use super::holes::{Holes, Node};
use super::ranges::RangeId;
use super::slab::{Id, Slab};

pub type SpanId = Id<Span>;

/// A block or a hole. A range's spans tile it, and no two holes are neighbours.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    pub start: u64,
    pub size: u64,
    pub range: RangeId,
    pub is_hole: bool,
    before: Option<SpanId>,
    after: Option<SpanId>,
    /// Meaningful only in a hole.
    pub node: Node,
}

impl Span {
    pub fn end(&self) -> u64 {
        self.start + self.size
    }
}

pub type Spans = Slab<Span>;

impl Spans {
    /// Makes a new range one hole. That span stays the range's first, however it is split or merged.
    pub fn add_range(&mut self, holes: &mut Holes, range: RangeId, start: u64, size: u64) -> SpanId {
        let node = Node::default();
        let id = self.insert(Span { start, size, range, is_hole: true, before: None, after: None, node });
        holes.insert(self, id);
        id
    }

    /// Forgets a range that is one hole.
    pub fn remove_range(&mut self, holes: &mut Holes, hole: SpanId) {
        holes.remove(self, hole);
        self.remove(hole);
    }

    /// Turns `size` bytes from `start`, which lie inside `hole`, into a block.
    #[inline(always)]
    pub fn carve(&mut self, holes: &mut Holes, hole: SpanId, start: u64, size: u64) -> SpanId {
        holes.remove(self, hole);
        let mut block = hole;
        if start > self[hole].start {
            block = self.split(hole, start);
            holes.insert(self, hole);
        }
        if size < self[block].size {
            let rest = self.split(block, start + size);
            holes.insert(self, rest);
        }
        self[block].is_hole = false;
        block
    }

    /// Turns a block into a hole, joined with those beside it.
    #[inline(always)]
    pub fn vacate(&mut self, holes: &mut Holes, block: SpanId) {
        let Span { before, after, .. } = self[block];
        let mut hole = block;
        if let Some(after) = after.filter(|&after| self[after].is_hole) {
            holes.remove(self, after);
            self.join(block, after);
        }
        if let Some(before) = before.filter(|&before| self[before].is_hole) {
            holes.remove(self, before);
            self.join(before, block);
            hole = before;
        }
        self[hole].is_hole = true;
        holes.insert(self, hole);
    }

    /// The spans from `first` to the end of its range.
    pub fn walk(&self, first: SpanId) -> impl Iterator<Item = SpanId> {
        iter::successors(Some(first), |&span| self[span].after)
    }

    /// Cuts a span at an address inside it, and returns the upper part.
    #[inline(always)]
    fn split(&mut self, lower: SpanId, at: u64) -> SpanId {
        let whole = self[lower];
        let upper = self.insert(Span { start: at, size: whole.end() - at, before: Some(lower), ..whole });
        if let Some(after) = whole.after {
            self[after].before = Some(upper);
        }
        let lower = &mut self[lower];
        lower.size = at - whole.start;
        lower.after = Some(upper);
        upper
    }

    #[inline(always)]
    fn join(&mut self, lower: SpanId, upper: SpanId) {
        let Span { size, after, .. } = self[upper];
        if let Some(after) = after {
            self[after].before = Some(lower);
        }
        let lower = &mut self[lower];
        lower.size += size;
        lower.after = after;
        self.remove(upper);
    }

    /// Checks that the spans from `first` tile `start..end`.
    pub fn check_range(&self, first: SpanId, range: RangeId, start: u64, end: u64) {
        let (mut at, mut before) = (start, None::<SpanId>);
        for id in self.walk(first) {
            let span = &self[id];
            assert_eq!((span.start, span.before, span.range), (at, before, range));
            assert!(span.size > 0);
            assert!(!(span.is_hole && before.is_some_and(|before| self[before].is_hole)), "unmerged holes");
            (at, before) = (span.end(), Some(id));
        }
        assert_eq!(at, end);
    }
}
