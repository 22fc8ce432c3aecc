//! The sampled blocks that are live, in a table of fixed size that needs no lock.
//!
//! A hash of a block's address decides whether it is sampled, with a chance in proportion to its size. That
//! needs no counter for threads to share, and blocks that are live together have different addresses.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64, AtomicUsize};

use crate::sites::MAX_SITES;
use crate::types::SiteId;

/// One block is sampled for about this many bytes, and every block that is larger.
const INTERVAL: u64 = 64 << 10;
const BUCKET_BITS: u32 = 12;
const BUCKETS: usize = 1 << BUCKET_BITS;
const WAYS: usize = u8::BITS as usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sample {
    pub site: SiteId,
    /// The address that the allocation returned to.
    pub caller: usize,
    pub bytes: u64,
}

impl Sample {
    /// The bytes of all the blocks that it stands for.
    pub fn weight(self) -> u64 {
        self.bytes.max(INTERVAL)
    }
}

struct Slot {
    /// Zero unless the rest is filled in.
    address: AtomicUsize,
    caller: AtomicUsize,
    bytes: AtomicU64,
    site: AtomicU32,
}

impl Slot {
    const fn empty() -> Self {
        let (address, caller) = (AtomicUsize::new(0), AtomicUsize::new(0));
        Self { address, caller, bytes: AtomicU64::new(0), site: AtomicU32::new(0) }
    }
}

/// A bit for each slot of a bucket that is taken. Most frees read nothing else.
static TAKEN: [AtomicU8; BUCKETS] = [const { AtomicU8::new(0) }; BUCKETS];
/// By way and then by bucket, so that few samples touch few pages.
static SLOTS: [[Slot; BUCKETS]; WAYS] = [const { [const { Slot::empty() }; BUCKETS] }; WAYS];
/// A bit for each site.
static DISTRUSTED: [AtomicU8; MAX_SITES / 8] = [const { AtomicU8::new(0) }; MAX_SITES / 8];

#[inline]
fn hash(address: usize) -> u64 {
    let product = address as u128 * 0x9e37_79b9_7f4a_7c15;
    (product as u64 ^ (product as u64 >> 32)).wrapping_mul(0xd6e8_feb8_6659_fd93)
}

#[inline]
fn bucket_of(address: usize) -> usize {
    (hash(address) >> (u64::BITS - BUCKET_BITS)) as usize
}

#[inline]
pub fn is_chosen(address: usize, bytes: usize) -> bool {
    (hash(address) >> 32) % INTERVAL < bytes as u64
}

/// A sample that finds its bucket full is dropped, which can only make an estimate low.
pub fn insert(address: usize, sample: Sample) {
    let bucket = bucket_of(address);
    if let Some(way) = (0..WAYS).find(|way| TAKEN[bucket].fetch_or(1 << way, Acquire) & 1 << way == 0) {
        let slot = &SLOTS[way][bucket];
        slot.caller.store(sample.caller, Relaxed);
        slot.bytes.store(sample.bytes, Relaxed);
        slot.site.store(sample.site.0, Relaxed);
        slot.address.store(address, Release);
    }
}

/// Gives the block's site, if it was sampled.
#[inline]
pub fn remove(address: usize) -> Option<SiteId> {
    let bucket = bucket_of(address);
    let taken = TAKEN[bucket].load(Relaxed);
    if taken == 0 || address == 0 {
        return None;
    }
    let mut ways = (0..WAYS).filter(|way| taken & 1 << way != 0);
    let way = ways.find(|&way| SLOTS[way][bucket].address.load(Relaxed) == address)?;
    let slot = &SLOTS[way][bucket];
    slot.address.compare_exchange(address, 0, AcqRel, Relaxed).ok()?;
    let site = SiteId(slot.site.load(Relaxed));
    TAKEN[bucket].fetch_and(!(1 << way), Release);
    Some(site)
}

/// One of this site's blocks was freed unseen, as through a pointer to `free`. So may the others be.
pub fn distrust(site: SiteId) {
    DISTRUSTED[site.0 as usize % MAX_SITES / 8].fetch_or(1 << (site.0 % 8), Relaxed);
}

fn is_trusted(site: SiteId) -> bool {
    DISTRUSTED[site.0 as usize % MAX_SITES / 8].load(Relaxed) & 1 << (site.0 % 8) == 0
}

fn taken_slots() -> impl Iterator<Item = &'static Slot> {
    (0..BUCKETS).flat_map(|bucket| {
        let taken = TAKEN[bucket].load(Relaxed);
        (0..WAYS).filter(move |way| taken & 1 << way != 0).map(move |way| &SLOTS[way][bucket])
    })
}

/// Those of the sites that are trusted. Other threads may go on meanwhile.
pub fn samples() -> impl Iterator<Item = Sample> {
    let read = |slot: &Slot| {
        let address = slot.address.load(Acquire);
        let site = SiteId(slot.site.load(Acquire));
        let sample = Sample { site, caller: slot.caller.load(Acquire), bytes: slot.bytes.load(Acquire) };
        (address != 0 && slot.address.load(Relaxed) == address).then_some((address, sample))
    };
    let mut found: Vec<_> = taken_slots().filter_map(|slot| Some((read(slot)?, slot))).collect();
    found.sort_unstable_by_key(|&((address, sample), _)| (sample.site.0, address));
    for (&(low, low_slot), &(high, high_slot)) in found.iter().zip(found.iter().skip(1)) {
        // Live blocks do not overlap. Both are read again, since one may have been freed before the other was made.
        let overlaps = low.1.site == high.1.site && ((high.0 - low.0) as u64) < low.1.bytes;
        if overlaps && read(low_slot) == Some(low) && read(high_slot) == Some(high) {
            distrust(low.1.site);
        }
    }
    found.into_iter().map(|((_, sample), _)| sample).filter(|sample| is_trusted(sample.site))
}

pub fn clear() {
    taken_slots().for_each(|slot| _ = remove(slot.address.load(Relaxed)));
    DISTRUSTED.iter().for_each(|sites| sites.store(0, Relaxed));
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    #[test]
    fn the_weights_of_the_sampled_blocks_add_up_to_the_size_of_all() {
        for bytes in [32, 48, 1000, 4096, 40_000, 1 << 20] {
            let sample = Sample { site: SiteId(1), caller: 1, bytes: bytes as u64 };
            let count = (128 << 20) / bytes;
            let addresses = (0..count).map(|index| 0x5555_0000_0010 + index * bytes);
            let estimate: u64 =
                addresses.filter(|&address| is_chosen(address, bytes)).map(|_| sample.weight()).sum();
            assert!(estimate.abs_diff(128 << 20) < 12 << 20, "{estimate} from blocks of {bytes}");
        }
    }

    #[test]
    fn only_what_threads_have_not_freed_at_a_trusted_site_is_left() {
        let sample = |thread| Sample { site: SiteId(thread as u32), caller: thread, bytes: 1 };
        thread::scope(|scope| {
            for thread in 1..=4 {
                scope.spawn(move || {
                    for index in 0..50_000 {
                        let address = thread << 32 | index << 4;
                        insert(address, sample(thread));
                        if index % 500 != 0 {
                            assert_eq!(remove(address), Some(sample(thread).site));
                        }
                    }
                });
            }
        });
        distrust(SiteId(2));
        let left = [1, 2, 3, 4].map(|thread| samples().filter(|&each| each == sample(thread)).count());
        assert_eq!(left, [100, 0, 100, 100]);

        // Blocks that overlap show a free that was not seen, but only at the site that has both.
        insert(3 << 32 | 8, Sample { bytes: 500 << 4, ..sample(3) });
        insert(4 << 32 | 8, Sample { bytes: 500 << 4, ..sample(5) });
        let left = [3, 4].map(|thread| samples().filter(|&each| each == sample(thread)).count());
        assert_eq!(left, [0, 100]);
        clear();
        assert_eq!(samples().count(), 0);
    }
}
