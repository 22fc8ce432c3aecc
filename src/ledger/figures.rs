//! What a site, or a line, did in one epoch.

use std::ops::{AddAssign, Sub, SubAssign};

use crate::types::{SiteId, Tally};

impl Tally {
    pub fn one(bytes: u64) -> Self {
        Self { bytes, count: 1 }
    }

    pub fn mean_size(self) -> u64 {
        self.bytes.checked_div(self.count).unwrap_or(0)
    }
}

impl AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.bytes += other.bytes;
        self.count += other.count;
    }
}

impl SubAssign for Tally {
    fn sub_assign(&mut self, other: Self) {
        self.bytes -= other.bytes;
        self.count -= other.count;
    }
}

impl Sub for Tally {
    type Output = Self;

    fn sub(mut self, other: Self) -> Self {
        self -= other;
        self
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Figures {
    pub live: Tally,
    /// The part of `live` that was born in this epoch.
    pub young: Tally,
    /// All that was allocated in this epoch, freed or not.
    pub born: Tally,
    /// What was live when the memory as a whole reached this epoch's peak.
    pub at_peak: Tally,
    /// What was live when the epoch began.
    pub opening: Tally,
    /// The fewest live bytes at any time in this epoch. For a line, a lower bound on that.
    pub floor: u64,
    /// The size of the smallest block born in this epoch, or `u64::MAX`.
    pub smallest: u64,
    /// The size of the largest block born in this epoch, or 0.
    pub largest: u64,
    /// Whether a block was smaller than one born before it at the same site in this epoch.
    pub shrank: bool,
}

impl Figures {
    /// An epoch in which nothing has happened yet.
    pub fn opening_with(live: Tally) -> Self {
        Self {
            live,
            young: Tally::default(),
            born: Tally::default(),
            at_peak: live,
            opening: live,
            floor: live.bytes,
            smallest: u64::MAX,
            largest: 0,
            shrank: false,
        }
    }

    pub fn survived(&self) -> Tally {
        self.live - self.young
    }

    pub fn change(&self) -> i64 {
        self.live.bytes.wrapping_sub(self.opening.bytes).cast_signed()
    }
}

impl Default for Figures {
    fn default() -> Self {
        Self::opening_with(Tally::default())
    }
}

/// The sum of the sites that share a line.
#[derive(Clone, Copy, Debug, Default)]
pub struct LineFigures {
    pub total: Figures,
    /// The site with the most live bytes, or else with the most at the peak.
    pub main_site: SiteId,
    main_weight: (u64, u64),
}

impl LineFigures {
    pub fn add(&mut self, site: SiteId, figures: &Figures) {
        let weight = (figures.live.bytes, figures.at_peak.bytes);
        if weight >= self.main_weight {
            (self.main_site, self.main_weight) = (site, weight);
        }
        let total = &mut self.total;
        total.live += figures.live;
        total.young += figures.young;
        total.born += figures.born;
        total.at_peak += figures.at_peak;
        total.opening += figures.opening;
        total.floor += figures.floor;
        total.smallest = total.smallest.min(figures.smallest);
        total.largest = total.largest.max(figures.largest);
        total.shrank |= figures.shrank;
    }
}
