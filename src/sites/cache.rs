//! From the hash of a stack to its site, without a lock.
//!
//! The cache is direct-mapped and may lose any entry: the registry has them all. Each slot is one word,
//! so a reader never sees half of an update. The slot's index and its tag together check 60 bits of
//! the hash, and a collision in those could only charge a block to the wrong line.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::types::SiteId;

pub const SITE_BITS: u32 = 17;
const SITE_MASK: u64 = (1 << SITE_BITS) - 1;
const MAY_BE_BACKWARD: u64 = 1 << SITE_BITS;
const HAS_USER_FRAME: u64 = 2 << SITE_BITS;
const ENTRY_MASK: u64 = (4 << SITE_BITS) - 1;
const SLOTS: usize = 1 << 15;

static CACHE: [AtomicU64; SLOTS] = [const { AtomicU64::new(0) }; SLOTS];

/// A running hash of a stack's frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key(u64);

impl Key {
    pub const PYTHON: Self = Self(0x243f_6a88_85a3_08d3);
    pub const NATIVE: Self = Self(0x1319_8a2e_0370_7344);
    pub const BACKWARD: Self = Self(0xa409_3822_299f_31d0);

    /// One multiplication, so that it keeps up with the walk's chain of loads.
    #[inline]
    pub fn with(self, word: usize) -> Self {
        let product = u128::from(self.0 ^ word as u64) * 0x9e37_79b9_7f4a_7c15;
        Self(product as u64 ^ (product >> 64) as u64)
    }

    fn slot(self) -> &'static AtomicU64 {
        &CACHE[self.0 as usize % SLOTS]
    }

    /// Never zero, which is an empty slot.
    fn tag(self) -> u64 {
        (self.0 | 1 << 63) & !ENTRY_MASK
    }
}

/// A site, with what the allocation path must know of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry(u64);

impl Entry {
    /// A thread with no Python frames, as the autograd engine's threads are.
    pub const NO_FRAMES: Self = Self(MAY_BE_BACKWARD);

    pub fn new(site: SiteId, may_be_backward: bool, has_user_frame: bool) -> Self {
        let flag = |set, bit| if set { bit } else { 0 };
        Self(
            u64::from(site.0) | flag(may_be_backward, MAY_BE_BACKWARD) | flag(has_user_frame, HAS_USER_FRAME),
        )
    }

    pub fn site(self) -> SiteId {
        SiteId((self.0 & SITE_MASK) as u32)
    }

    /// Whether a running autograd node would know better where the allocation comes from.
    pub fn may_be_backward(self) -> bool {
        self.0 & MAY_BE_BACKWARD != 0
    }

    pub fn has_user_frame(self) -> bool {
        self.0 & HAS_USER_FRAME != 0
    }
}

#[inline]
pub fn get(key: Key) -> Option<Entry> {
    let word = key.slot().load(Ordering::Relaxed);
    (word & !ENTRY_MASK == key.tag()).then_some(Entry(word & ENTRY_MASK))
}

/// Writers hold the registry's lock.
pub fn put(key: Key, entry: Entry) {
    key.slot().store(key.tag() | entry.0, Ordering::Relaxed);
}

pub fn evict(key: Key) {
    if get(key).is_some() {
        key.slot().store(0, Ordering::Relaxed);
    }
}
