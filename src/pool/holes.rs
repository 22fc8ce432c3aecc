//! Finds the best fit: the smallest hole that is large enough, and of those the lowest.
//!
//! A bitmap leads to the first non-empty size bin, and each bin is a treap threaded through its spans.
//! Most bins hold one hole or none, so the usual cost is constant and the worst is logarithmic. An exact
//! order makes the choice depend only on which blocks are live, so a loop gets the same addresses each turn.

use std::iter;

use super::spans::{SpanId, Spans};
use crate::types::BLOCK_ALIGNMENT;

/// Each power of two is cut into `2^SPLIT_BITS` bins.
const SPLIT_BITS: u32 = 4;
const BINS: usize = 1024;

type Tree = Option<SpanId>;

/// Size, then address.
type Key = (u64, u64);

/// A hole's place in the index.
#[derive(Clone, Copy, Debug, Default)]
pub struct Node {
    lower: Tree,
    higher: Tree,
    bin: u16,
}

pub struct Holes {
    /// Bit `w` is set when `occupied[w]` is not zero.
    occupied_words: u64,
    /// Bit `b % 64` of word `b / 64` is set when `bins[b]` is not empty.
    occupied: [u64; BINS / 64],
    bins: Box<[Tree; BINS]>,
}

impl Default for Holes {
    fn default() -> Self {
        Self { occupied_words: 0, occupied: [0; BINS / 64], bins: Box::new([None; BINS]) }
    }
}

impl Holes {
    #[inline(always)]
    pub fn insert(&mut self, spans: &mut Spans, hole: SpanId) {
        let bin = bin_of(spans[hole].size);
        spans[hole].node = Node { lower: None, higher: None, bin: bin as u16 };
        self.bins[bin] = Some(match self.bins[bin] {
            None => hole,
            tree => insert(spans, tree, hole),
        });
        self.occupied[bin / 64] |= 1 << (bin % 64);
        self.occupied_words |= 1 << (bin / 64);
    }

    /// Removes a hole whose size and start are as they were when it was inserted.
    #[inline(always)]
    pub fn remove(&mut self, spans: &mut Spans, hole: SpanId) {
        let bin = usize::from(spans[hole].node.bin) % BINS;
        self.bins[bin] = match spans[hole].node {
            Node { lower: None, higher: None, .. } if self.bins[bin] == Some(hole) => None,
            _ => remove(spans, self.bins[bin], hole),
        };
        if self.bins[bin].is_none() {
            self.occupied[bin / 64] &= !(1 << (bin % 64));
            if self.occupied[bin / 64] == 0 {
                self.occupied_words &= !(1 << (bin / 64));
            }
        }
    }

    #[inline(always)]
    pub fn best_fit(&self, spans: &Spans, size: u64) -> Option<SpanId> {
        self.first_from(spans, (size, 0))
    }

    /// Every hole of at least `size` bytes, best first.
    pub fn fitting(&self, spans: &Spans, size: u64) -> impl Iterator<Item = SpanId> {
        let mut from = (size, 0);
        iter::from_fn(move || {
            let hole = self.first_from(spans, from)?;
            from = (spans[hole].size, spans[hole].start + 1);
            Some(hole)
        })
    }

    #[inline(always)]
    fn first_from(&self, spans: &Spans, from: Key) -> Option<SpanId> {
        let bin = bin_of(from.0);
        if let Some(hole) = first_from(spans, self.bins[bin], from) {
            return Some(hole);
        }
        let mut first = self.bins[self.occupied_above(bin)? % BINS]?;
        while let Some(lower) = spans[first].node.lower {
            first = lower;
        }
        Some(first)
    }

    #[inline(always)]
    fn occupied_above(&self, bin: usize) -> Option<usize> {
        let word = bin / 64;
        let near = self.occupied[word] & (!1 << (bin % 64));
        if near != 0 {
            return Some(word * 64 + near.trailing_zeros() as usize);
        }
        let word = (self.occupied_words & (!1 << word)).trailing_zeros() as usize;
        Some(word * 64 + self.occupied.get(word)?.trailing_zeros() as usize)
    }

    pub fn check_invariants(&self, spans: &Spans) {
        for (bin, tree) in self.bins.iter().enumerate() {
            assert_eq!(tree.is_some(), self.occupied[bin / 64] >> (bin % 64) & 1 == 1);
            assert_eq!(self.occupied[bin / 64] != 0, self.occupied_words >> (bin / 64) & 1 == 1);
            assert!(tree.is_none_or(|root| bin_of(spans[root].size) == bin));
        }
        assert!(self.fitting(spans, 0).all(|hole| spans[hole].is_hole));
    }
}

/// Rises with `size`, like the exponent and leading bits of a float.
#[inline(always)]
fn bin_of(size: u64) -> usize {
    let units = size / BLOCK_ALIGNMENT;
    let shift = (units | 1 << SPLIT_BITS).ilog2() - SPLIT_BITS;
    // The largest size gives bin 831: the remainder only tells the compiler so.
    (((shift as usize) << SPLIT_BITS) + (units >> shift) as usize) % BINS
}

#[inline(always)]
fn key(spans: &Spans, hole: SpanId) -> Key {
    (spans[hole].size, spans[hole].start)
}

/// A fixed hash of the id stands in for a random priority. Parents outrank their children.
fn priority(hole: SpanId) -> u64 {
    let mixed = (hole.index() as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (mixed ^ mixed >> 32).wrapping_mul(0xd6e8_feb8_6659_fd93)
}

#[inline(always)]
fn first_from(spans: &Spans, mut tree: Tree, from: Key) -> Option<SpanId> {
    let mut first = None;
    while let Some(root) = tree {
        if key(spans, root) >= from {
            first = Some(root);
            tree = spans[root].node.lower;
        } else {
            tree = spans[root].node.higher;
        }
    }
    first
}

/// Returns the new root.
fn insert(spans: &mut Spans, tree: Tree, hole: SpanId) -> SpanId {
    let Some(root) = tree.filter(|&root| priority(root) > priority(hole)) else {
        let (lower, higher) = split(spans, tree, key(spans, hole));
        spans[hole].node = Node { lower, higher, ..spans[hole].node };
        return hole;
    };
    let node = spans[root].node;
    if key(spans, hole) < key(spans, root) {
        spans[root].node.lower = Some(insert(spans, node.lower, hole));
    } else {
        spans[root].node.higher = Some(insert(spans, node.higher, hole));
    }
    root
}

fn remove(spans: &mut Spans, tree: Tree, hole: SpanId) -> Tree {
    let root = tree.expect("a hole is in the bin of its size");
    let node = spans[root].node;
    if root == hole {
        return join(spans, node.lower, node.higher);
    }
    if key(spans, hole) < key(spans, root) {
        spans[root].node.lower = remove(spans, node.lower, hole);
    } else {
        spans[root].node.higher = remove(spans, node.higher, hole);
    }
    tree
}

/// Returns the holes below `at`, and the rest.
fn split(spans: &mut Spans, tree: Tree, at: Key) -> (Tree, Tree) {
    let Some(root) = tree else { return (None, None) };
    let node = spans[root].node;
    if key(spans, root) < at {
        let (lower, higher) = split(spans, node.higher, at);
        spans[root].node.higher = lower;
        (tree, higher)
    } else {
        let (lower, higher) = split(spans, node.lower, at);
        spans[root].node.lower = higher;
        (lower, tree)
    }
}

fn join(spans: &mut Spans, lower: Tree, higher: Tree) -> Tree {
    let (Some(low), Some(high)) = (lower, higher) else { return lower.or(higher) };
    if priority(low) > priority(high) {
        spans[low].node.higher = join(spans, spans[low].node.higher, higher);
        lower
    } else {
        spans[high].node.lower = join(spans, lower, spans[high].node.lower);
        higher
    }
}
