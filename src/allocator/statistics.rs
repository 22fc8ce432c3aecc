//! A device's counters, with the meanings that `torch.cuda.memory_stats()` gives them.
//!
//! They cover pooled and foreign blocks alike.

use serde::Serialize;

use crate::pool::{SMALL_BLOCK, Turnover};
use crate::types::Tally;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Gauge {
    pub current: u64,
    pub peak: u64,
    /// The sum of all rises.
    pub allocated: u64,
    /// The sum of all falls.
    pub freed: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Gauges {
    pub all: Gauge,
    pub small: Gauge,
    pub large: Gauge,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Statistics {
    pub live_blocks: Gauges,
    pub live_bytes: Gauges,
    /// Live bytes before rounding.
    pub requested_bytes: Gauges,
    /// Live and pending together.
    pub active_blocks: Gauges,
    pub active_bytes: Gauges,
    /// What PyTorch's own allocator holds counts as large.
    pub reserved_bytes: Gauges,
    /// The pool's pages.
    pub pages: Gauges,
    /// Allocations that found the device full, and had to wait for it.
    pub retries: u64,
    pub out_of_memory: u64,
    /// Times that the host waited for the device.
    pub waits: u64,
}

/// A level and its history, for small, large and all blocks. The hot path stores nothing that follows.
#[derive(Clone, Copy, Default)]
struct Level {
    current: [u64; 2],
    risen: [u64; 2],
    /// `current` when `risen` was last reset.
    base: [u64; 2],
    peaks: Peaks,
}

#[derive(Clone, Copy, Default)]
struct Peaks {
    each: [u64; 2],
    all: u64,
}

impl Peaks {
    #[inline]
    fn note(&mut self, class: usize, current: [u64; 2]) {
        self.each[class] = self.each[class].max(current[class]);
        self.all = self.all.max(current[0] + current[1]);
    }

    fn at(current: [u64; 2]) -> Self {
        Self { each: current, all: current[0] + current[1] }
    }
}

impl Level {
    #[inline]
    fn rise(&mut self, class: usize, amount: u64) {
        self.current[class] += amount;
        self.risen[class] += amount;
        self.peaks.note(class, self.current);
    }

    #[inline]
    fn fall(&mut self, class: usize, amount: u64) {
        self.current[class] -= amount;
    }

    fn plus(&self, extra: [u64; 2]) -> [u64; 2] {
        [self.current[0] + extra[0], self.current[1] + extra[1]]
    }

    fn gauges(&self) -> Gauges {
        let [small, large] = [0, 1].map(|class| Gauge {
            current: self.current[class],
            peak: self.peaks.each[class].max(self.current[class]),
            allocated: self.risen[class],
            freed: (self.base[class] + self.risen[class]).saturating_sub(self.current[class]),
        });
        let current = small.current + large.current;
        let (allocated, freed) = (small.allocated + large.allocated, small.freed + large.freed);
        Gauges { all: Gauge { current, peak: self.peaks.all.max(current), allocated, freed }, small, large }
    }

    /// The gauges of this level with pending blocks on top, whose peaks were noted only while there were any.
    fn gauges_with(&self, pending: [u64; 2], seen: Peaks) -> Gauges {
        let each = [0, 1].map(|class| seen.each[class].max(self.peaks.each[class]));
        let peaks = Peaks { each, all: seen.all.max(self.peaks.all) };
        Self { current: self.plus(pending), peaks, ..*self }.gauges()
    }
}

#[derive(Default)]
pub(super) struct Counters {
    blocks: Level,
    bytes: Level,
    requested: Level,
    reserved: Level,
    pages: Level,
    active_blocks: Peaks,
    active_bytes: Peaks,
    pub retries: u64,
    pub out_of_memory: u64,
    pub waits: u64,
}

const LARGE: usize = 1;

#[inline]
fn class_of(size: u64) -> usize {
    usize::from(size > SMALL_BLOCK)
}

impl Counters {
    #[inline]
    pub fn allocated(&mut self, size: u64, requested: u64, pending: [Tally; 2]) {
        let class = class_of(size);
        self.blocks.rise(class, 1);
        self.bytes.rise(class, size);
        self.requested.rise(class, requested);
        if pending[0].count + pending[1].count > 0 {
            self.active_blocks.note(class, self.blocks.plus(pending.map(|tally| tally.count)));
            self.active_bytes.note(class, self.bytes.plus(pending.map(|tally| tally.bytes)));
        }
    }

    #[inline]
    pub fn freed(&mut self, size: u64, requested: u64) {
        let class = class_of(size);
        self.blocks.fall(class, 1);
        self.bytes.fall(class, size);
        self.requested.fall(class, requested);
    }

    pub fn live_bytes(&self) -> u64 {
        self.bytes.current.iter().sum()
    }

    /// Pages of one size are released to make room for another, so peaks are taken after both.
    pub fn pages_changed(&mut self, Turnover { created, released }: Turnover) {
        for (level, amounts) in [
            (&mut self.pages, [created, released].map(|tallies| tallies.map(|tally| tally.count))),
            (&mut self.reserved, [created, released].map(|tallies| tallies.map(|tally| tally.bytes))),
        ] {
            let [created, released] = amounts;
            for class in 0..2 {
                level.risen[class] += created[class];
                level.current[class] = level.current[class] + created[class] - released[class];
            }
            (0..2).for_each(|class| level.peaks.note(class, level.current));
        }
    }

    pub fn foreign_reserved_changed(&mut self, before: u64, after: u64) {
        self.reserved.fall(LARGE, before.saturating_sub(after));
        self.reserved.rise(LARGE, after.saturating_sub(before));
    }

    pub fn reset_peaks(&mut self) {
        self.levels().into_iter().for_each(|level| level.peaks = Peaks::at(level.current));
        (self.active_blocks, self.active_bytes) = Default::default();
    }

    pub fn reset_totals(&mut self) {
        self.levels().into_iter().for_each(|level| (level.base, level.risen) = (level.current, [0; 2]));
        (self.retries, self.out_of_memory, self.waits) = (0, 0, 0);
    }

    fn levels(&mut self) -> [&mut Level; 5] {
        [&mut self.blocks, &mut self.bytes, &mut self.requested, &mut self.reserved, &mut self.pages]
    }

    pub fn read(&self, pending: [Tally; 2]) -> Statistics {
        Statistics {
            live_blocks: self.blocks.gauges(),
            live_bytes: self.bytes.gauges(),
            requested_bytes: self.requested.gauges(),
            active_blocks: self.blocks.gauges_with(pending.map(|tally| tally.count), self.active_blocks),
            active_bytes: self.bytes.gauges_with(pending.map(|tally| tally.bytes), self.active_bytes),
            reserved_bytes: self.reserved.gauges(),
            pages: self.pages.gauges(),
            retries: self.retries,
            out_of_memory: self.out_of_memory,
            waits: self.waits,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::types::MIB;

    const NONE: [Tally; 2] = [Tally { count: 0, bytes: 0 }; 2];

    #[test]
    fn the_peak_of_all_is_not_the_sum_of_the_peaks() {
        let mut counters = Counters::default();
        counters.allocated(512, 100, NONE);
        counters.freed(512, 100);
        counters.allocated(4 * MIB, 4 * MIB, NONE);
        let bytes = counters.read(NONE).live_bytes;
        assert_eq!(bytes.small, Gauge { current: 0, peak: 512, allocated: 512, freed: 512 });
        assert_eq!(
            bytes.all,
            Gauge { current: 4 * MIB, peak: 4 * MIB, allocated: 4 * MIB + 512, freed: 512 }
        );
    }

    #[test]
    fn a_pending_block_is_active_but_not_live() {
        let pending = [Tally { count: 1, bytes: 512 }, Tally::default()];
        let mut counters = Counters::default();
        counters.allocated(512, 512, NONE);
        counters.freed(512, 512);
        counters.allocated(1024, 1024, pending);
        assert_eq!(
            counters.read(pending).active_bytes.all,
            Gauge { current: 1536, peak: 1536, allocated: 1536, freed: 0 }
        );
        assert_eq!(
            counters.read(NONE).active_bytes.all,
            Gauge { current: 1024, peak: 1536, allocated: 1536, freed: 512 }
        );
        assert_eq!(counters.read(NONE).live_bytes.all.peak, 1024);
    }

    #[test]
    fn resets_keep_the_current_level() {
        let mut counters = Counters::default();
        [512, 1024].into_iter().for_each(|size| counters.allocated(size, size, NONE));
        counters.freed(1024, 1024);
        counters.reset_peaks();
        counters.reset_totals();
        assert_eq!(
            counters.read(NONE).live_bytes.all,
            Gauge { current: 512, peak: 512, allocated: 0, freed: 0 }
        );
        counters.freed(512, 512);
        assert_eq!(
            counters.read(NONE).live_bytes.all,
            Gauge { current: 0, peak: 512, allocated: 0, freed: 512 }
        );
    }
}
