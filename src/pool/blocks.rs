//! Finds a block by its address.

use std::ops::{Index, IndexMut};

use hashbrown::HashTable;

use super::arenas::ArenaId;
use super::spans::{SpanId, Spans};
use crate::types::Address;

#[derive(Clone, Copy)]
pub struct Block<T> {
    /// False while it is kept for reuse.
    pub is_live: bool,
    /// Whether other streams have been recorded on it.
    pub is_shared: bool,
    /// Rounded size less requested size.
    pub padding: u16,
    pub arena: ArenaId,
    pub tag: T,
}

/// The live and the kept blocks. The table holds only span ids, so that it stays in the cache.
pub struct Blocks<T> {
    by_address: HashTable<SpanId>,
    /// Indexed by span, and meaningful only for one in the table.
    details: Vec<Block<T>>,
}

impl<T> Default for Blocks<T> {
    fn default() -> Self {
        Self { by_address: HashTable::new(), details: Vec::new() }
    }
}

impl<T: Copy> Blocks<T> {
    #[inline(always)]
    pub fn insert(&mut self, spans: &Spans, span: SpanId, block: Block<T>) {
        self.by_address.insert_unique(hash(spans[span].start), span, |&span| hash(spans[span].start));
        match self.details.get_mut(span.index()) {
            Some(details) => *details = block,
            None => self.details.resize(span.index() + 1, block),
        }
    }

    #[inline(always)]
    pub fn remove(&mut self, spans: &Spans, span: SpanId) {
        let entry = self.by_address.find_entry(hash(spans[span].start), |&other| other == span);
        entry.expect("the block is in the table").remove();
    }

    /// The live block that starts at an address.
    #[inline(always)]
    pub fn find(&self, spans: &Spans, Address(start): Address) -> Option<SpanId> {
        let span = self.by_address.find(hash(start), |&span| spans[span].start == start);
        span.copied().filter(|&span| self[span].is_live)
    }

    pub fn live(&self) -> impl Iterator<Item = SpanId> {
        self.by_address.iter().copied().filter(|&span| self[span].is_live)
    }

    pub fn len(&self) -> usize {
        self.by_address.len()
    }
}

impl<T> Index<SpanId> for Blocks<T> {
    type Output = Block<T>;

    #[inline(always)]
    fn index(&self, span: SpanId) -> &Block<T> {
        &self.details[span.index()]
    }
}

impl<T> IndexMut<SpanId> for Blocks<T> {
    #[inline(always)]
    fn index_mut(&mut self, span: SpanId) -> &mut Block<T> {
        &mut self.details[span.index()]
    }
}

/// Folding the product spreads addresses, whose low bits are all zero, over every bit.
#[inline(always)]
fn hash(address: u64) -> u64 {
    let product = u128::from(address) * 0x9e37_79b9_7f4a_7c15;
    (product >> 64) as u64 ^ product as u64
}
