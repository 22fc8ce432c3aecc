//! Finds a live block by its address.
//!
//! This is a chained hash table threaded through the blocks. Most blocks are freed soon after they are made,
//! and are then first in their chain. hashbrown was slower: it stalls on reading a group that it just wrote.

use std::{iter, mem};

use super::spans::{SpanId, Spans};
use crate::types::Address;

#[derive(Clone, Copy)]
pub struct Block<T> {
    /// Rounded size less requested size.
    pub padding: u16,
    /// Whether another stream or a graph may use it.
    pub is_shared: bool,
    pub tag: T,
}

#[derive(Clone, Copy)]
struct Entry<T> {
    block: Block<T>,
    next: Option<SpanId>,
}

pub struct Blocks<T> {
    /// A power of two of them, at least four times `len`.
    chains: Vec<Option<SpanId>>,
    /// Indexed by span, and meaningful only for a live one.
    entries: Vec<Entry<T>>,
    len: usize,
}

impl<T> Default for Blocks<T> {
    fn default() -> Self {
        Self { chains: vec![None; 1024], entries: Vec::new(), len: 0 }
    }
}

impl<T: Copy> Blocks<T> {
    #[inline(always)]
    pub fn insert(&mut self, spans: &Spans, span: SpanId, block: Block<T>) {
        let chain = self.chain_of(spans[span].start);
        let entry = Entry { block, next: self.chains[chain].replace(span) };
        match self.entries.get_mut(span.index()) {
            Some(slot) => *slot = entry,
            None => self.entries.resize(span.index() + 1, entry),
        }
        self.len += 1;
        if self.len * 4 > self.chains.len() {
            self.grow(spans);
        }
    }

    #[inline(always)]
    pub fn remove(&mut self, spans: &Spans, Address(start): Address) -> Option<(SpanId, Block<T>)> {
        let chain = self.chain_of(start);
        let (mut previous, mut span) = (None::<SpanId>, self.chains[chain]?);
        while spans[span].start != start {
            (previous, span) = (Some(span), self.entries[span.index()].next?);
        }
        let Entry { block, next } = self.entries[span.index()];
        match previous {
            Some(previous) => self.entries[previous.index()].next = next,
            None => self.chains[chain] = next,
        }
        self.len -= 1;
        Some((span, block))
    }

    pub fn find(&self, spans: &Spans, Address(start): Address) -> Option<SpanId> {
        self.follow(self.chains[self.chain_of(start)]).find(|&span| spans[span].start == start)
    }

    pub fn get(&self, span: SpanId) -> &Block<T> {
        &self.entries[span.index()].block
    }

    pub fn mark_shared(&mut self, span: SpanId) {
        self.entries[span.index()].block.is_shared = true;
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn spans(&self) -> impl Iterator<Item = SpanId> {
        self.chains.iter().flat_map(|&first| self.follow(first))
    }

    fn follow(&self, first: Option<SpanId>) -> impl Iterator<Item = SpanId> {
        iter::successors(first, |span| self.entries[span.index()].next)
    }

    /// Folding the product spreads addresses, whose low bits are all zero, over every bit.
    #[inline(always)]
    fn chain_of(&self, address: u64) -> usize {
        let product = u128::from(address) * 0x9e37_79b9_7f4a_7c15;
        ((product >> 64) as usize ^ product as usize) & (self.chains.len() - 1)
    }

    #[cold]
    fn grow(&mut self, spans: &Spans) {
        let doubled = vec![None; self.chains.len() * 2];
        for mut next in mem::replace(&mut self.chains, doubled) {
            while let Some(span) = next {
                let chain = self.chain_of(spans[span].start);
                next = mem::replace(&mut self.entries[span.index()].next, self.chains[chain].replace(span));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::driver::model::Model;
    use crate::pool::{Config, Pool};
    use crate::types::{GIB, Stream};

    #[test]
    fn every_block_is_found_after_the_table_has_grown() {
        let mut pool = Pool::new(Model::new(GIB, 0), Config { limit: GIB, aliases: true });
        let blocks: Vec<_> =
            (0..20_000).map(|tag| (pool.allocate(1, Stream::DEFAULT, |_| tag).unwrap(), tag)).collect();
        pool.check_invariants();
        for (address, tag) in blocks {
            assert_eq!(pool.free(address).map(|freed| freed.tag), Some(tag));
        }
        assert_eq!(pool.live_blocks().count(), 0);
    }
}
