//! Keeps each stream's addresses apart, and within a stream those of small and large blocks.

use hashbrown::HashMap;

use super::holes::Holes;
use super::slab::{Id, Slab};
use crate::types::{MIB, Stream};

/// Blocks up to this size are *small*, here as in PyTorch's statistics.
pub const SMALL_BLOCK: u64 = MIB;

/// Past this many, streams with no block give up their addresses. PyTorch has at most 129 on a device.
pub const MOST_STREAMS: usize = 160;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    Small,
    Large,
}

impl Class {
    const ALL: [Self; 2] = [Self::Small, Self::Large];

    #[inline(always)]
    pub fn of(size: u64) -> Self {
        if size <= SMALL_BLOCK { Self::Small } else { Self::Large }
    }
}

pub type ArenaId = Id<Arena>;

/// The ranges of one class on one stream.
pub struct Arena {
    pub stream: Stream,
    pub class: Class,
    pub holes: Holes,
    /// How many of its blocks are pending.
    pub pending: usize,
}

#[derive(Default)]
pub struct Arenas {
    pub all: Slab<Arena>,
    by_stream: HashMap<Stream, [ArenaId; 2]>,
    latest: Option<(Stream, [ArenaId; 2])>,
}

impl Arenas {
    /// A stream's arenas, indexed by class.
    #[inline(always)]
    pub fn of(&mut self, stream: Stream) -> [ArenaId; 2] {
        match self.latest {
            Some((latest, arenas)) if latest == stream => arenas,
            _ => self.switch_to(stream),
        }
    }

    pub fn stream_count(&self) -> usize {
        self.by_stream.len()
    }

    fn switch_to(&mut self, stream: Stream) -> [ArenaId; 2] {
        let new = |class| self.all.insert(Arena { stream, class, holes: Holes::default(), pending: 0 });
        let arenas = *self.by_stream.entry(stream).or_insert_with(|| Class::ALL.map(new));
        self.latest = Some((stream, arenas));
        arenas
    }

    /// Forgets each stream none of whose arenas is needed. The program may well have destroyed it.
    pub fn retain(&mut self, is_needed: impl Fn(Stream, ArenaId) -> bool) {
        self.latest = None;
        let is_idle = |&stream: &Stream, arenas: &mut [ArenaId; 2]| {
            !arenas.iter().any(|&arena| is_needed(stream, arena))
        };
        for (_, arenas) in self.by_stream.extract_if(is_idle) {
            arenas.into_iter().for_each(|arena| self.all.remove(arena));
        }
    }
}
