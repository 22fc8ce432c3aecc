//! Small freed blocks that are kept whole, in case their stream soon asks for the same size again.
//!
//! Most requests do, and then skip merging, splitting and the page table. The blocks go back to their holes
//! before the pool maps anything, so they never make it grow. Keeping large blocks too costs memory.

use arrayvec::ArrayVec;

use super::arenas::ArenaId;
use super::fences::Generation;
use super::spans::SpanId;

const SHELVES: usize = 64;
const DEPTH: usize = 8;

pub type Kept = ArrayVec<(SpanId, Generation), DEPTH>;

/// Blocks of one size and arena, the last freed on top.
#[derive(Default)]
struct Shelf {
    label: Option<(ArenaId, u64)>,
    blocks: Kept,
}

pub struct Recent {
    shelves: [Shelf; SHELVES],
    /// Bit `i` is set if `shelves[i]` may hold a block.
    used: u64,
}

impl Default for Recent {
    fn default() -> Self {
        Self { shelves: std::array::from_fn(|_| Shelf::default()), used: 0 }
    }
}

impl Recent {
    #[inline(always)]
    pub fn take(&mut self, arena: ArenaId, size: u64) -> Option<SpanId> {
        let shelf = &mut self.shelves[shelf_for(arena, size)];
        if shelf.label == Some((arena, size)) { shelf.blocks.pop().map(|(span, _)| span) } else { None }
    }

    /// Keeps a block if its shelf has room, and says whether it did.
    #[inline(always)]
    pub fn keep(&mut self, arena: ArenaId, size: u64, span: SpanId, freed_in: Generation) -> bool {
        let index = shelf_for(arena, size);
        let shelf = &mut self.shelves[index];
        if shelf.blocks.is_empty() {
            shelf.label = Some((arena, size));
            self.used |= 1 << index;
        }
        shelf.label == Some((arena, size)) && shelf.blocks.try_push((span, freed_in)).is_ok()
    }

    /// Empties the shelf of a size, if another size has it: the newer one is likelier to be asked for.
    pub fn evict_rival(&mut self, arena: ArenaId, size: u64) -> Option<Kept> {
        let shelf = &mut self.shelves[shelf_for(arena, size)];
        (shelf.label != Some((arena, size))).then(|| shelf.blocks.take())
    }

    /// Empties one shelf, or gives `None` when all are empty.
    pub fn evict_any(&mut self) -> Option<Kept> {
        let shelf = self.shelves.get_mut(self.used.trailing_zeros() as usize)?;
        self.used &= self.used - 1;
        Some(shelf.blocks.take())
    }

    pub fn is_empty(&self) -> bool {
        self.used == 0
    }

    pub fn spans(&self) -> impl Iterator<Item = SpanId> {
        self.shelves.iter().flat_map(|shelf| &shelf.blocks).map(|&(span, _)| span)
    }
}

#[inline(always)]
fn shelf_for(arena: ArenaId, size: u64) -> usize {
    ((size + arena.index() as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (u64::BITS - SHELVES.ilog2()))
        as usize
}
