//! The counters that every allocation and free updates.

use serde::Serialize;

use super::figures::{Figures, LineFigures};
use crate::types::{Epoch, LineId, SiteId, Tally};

/// Where and when a block was made. Whoever keeps the block keeps this, and returns it at the free.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Birth {
    pub site: SiteId,
    pub epoch: Epoch,
}

/// The books of one memory.
#[derive(Debug, Default)]
pub struct Ledger {
    sites: Vec<SiteCounters>,
    epoch: Epoch,
    live: u64,
    peak: u64,
    /// Counts the times that `peak` was set.
    peaks: u64,
    used: bool,
    /// The highest peak of the closed epochs, by site.
    highest: u64,
    at_highest: Vec<(SiteId, Tally)>,
}

/// A peak is broken down by site without visiting the sites. One that has not changed since the peak
/// still holds what it held then, so each saves its share just before its first change after a peak.
#[derive(Clone, Copy, Debug, Default)]
struct SiteCounters {
    figures: Figures,
    /// The value of [`Ledger::peaks`] for which `figures.at_peak` was saved.
    saved_peak: u64,
}

impl SiteCounters {
    #[inline]
    fn save_share_of_peak(&mut self, peaks: u64) {
        if self.saved_peak != peaks {
            self.saved_peak = peaks;
            self.figures.at_peak = self.figures.live;
        }
    }
}

/// One memory over one epoch.
#[derive(Debug)]
pub struct Statement {
    pub epoch: Epoch,
    pub peak: u64,
    /// Every site that had a live block at any time in the epoch.
    pub sites: Vec<(SiteId, Figures)>,
}

impl Statement {
    fn at_peak(&self) -> Vec<(SiteId, Tally)> {
        self.sites.iter().map(|(site, figures)| (*site, figures.at_peak)).collect()
    }

    /// Sums the sites that share a line. `line_of` is indexed by site.
    pub fn by_line(&self, line_of: &[LineId]) -> Vec<(LineId, LineFigures)> {
        let mut lines = Vec::with_capacity(self.sites.len());
        // There are no more lines than sites.
        let mut positions = vec![None; line_of.len()];
        for (site, figures) in &self.sites {
            let line = line_of[site.0 as usize];
            let position = *positions[line.0 as usize].get_or_insert_with(|| {
                lines.push((line, LineFigures::default()));
                lines.len() as u32 - 1
            });
            lines[position as usize].1.add(*site, figures);
        }
        lines
    }
}

impl Ledger {
    #[inline(always)]
    pub fn allocated(&mut self, site: SiteId, bytes: u64) -> Birth {
        let index = site.0 as usize;
        if index >= self.sites.len() {
            self.make_room(index);
        }
        let counters = &mut self.sites[index];
        counters.save_share_of_peak(self.peaks);
        let figures = &mut counters.figures;
        figures.live += Tally::one(bytes);
        figures.young += Tally::one(bytes);
        figures.born += Tally::one(bytes);
        figures.shrank |= bytes < figures.largest;
        figures.smallest = figures.smallest.min(bytes);
        figures.largest = figures.largest.max(bytes);
        self.live += bytes;
        if self.live > self.peak {
            self.peak = self.live;
            self.peaks += 1;
        }
        Birth { site, epoch: self.epoch }
    }

    /// `birth` and `bytes` are those of a live block of this ledger.
    #[inline]
    pub fn freed(&mut self, birth: Birth, bytes: u64) {
        let counters = &mut self.sites[birth.site.0 as usize];
        counters.save_share_of_peak(self.peaks);
        let figures = &mut counters.figures;
        figures.live -= Tally::one(bytes);
        if birth.epoch == self.epoch {
            figures.young -= Tally::one(bytes);
        }
        figures.floor = figures.floor.min(figures.live.bytes);
        self.live -= bytes;
    }

    #[cold]
    fn make_room(&mut self, index: usize) {
        self.used = true;
        self.sites.resize_with(index + 1, SiteCounters::default);
    }

    /// Whether this ledger has ever had a block.
    pub fn is_used(&self) -> bool {
        self.used
    }

    pub fn live(&self) -> u64 {
        self.live
    }

    #[inline]
    pub fn live_of(&self, site: SiteId) -> Tally {
        self.sites.get(site.0 as usize).map_or_else(Tally::default, |counters| counters.figures.live)
    }

    /// Every site that has a live block.
    pub fn live_sites(&self) -> impl Iterator<Item = (SiteId, Tally)> {
        let all = (0..).map(SiteId).zip(self.sites.iter().map(|counters| counters.figures.live));
        all.filter(|(_, live)| live.count > 0)
    }

    /// The peak of the whole run.
    pub fn highest(&self) -> u64 {
        self.highest.max(self.peak)
    }

    /// What each site had live then.
    pub fn at_highest(&self) -> Vec<(SiteId, Tally)> {
        if self.peak > self.highest { self.statement().at_peak() } else { self.at_highest.clone() }
    }

    /// The open epoch so far.
    pub fn statement(&self) -> Statement {
        let active = (0..).map(SiteId).zip(&self.sites).filter_map(|(site, counters)| {
            let mut counters = *counters;
            counters.save_share_of_peak(self.peaks);
            let figures = counters.figures;
            (figures.opening.count + figures.born.count > 0).then_some((site, figures))
        });
        let mut sites = Vec::with_capacity(self.sites.len());
        sites.extend(active);
        Statement { epoch: self.epoch, peak: self.peak, sites }
    }

    /// Ends the open epoch and starts the next.
    pub fn close(&mut self) -> Statement {
        let statement = self.statement();
        if self.peak > self.highest {
            (self.highest, self.at_highest) = (self.peak, statement.at_peak());
        }
        for &(site, figures) in &statement.sites {
            self.sites[site.0 as usize].figures = Figures::opening_with(figures.live);
        }
        self.epoch = Epoch(self.epoch.0.wrapping_add(1));
        self.peak = self.live;
        self.peaks += 1;
        statement
    }

    /// Panics unless the counters agree with each other.
    pub fn check_invariants(&self) {
        let Statement { sites, peak, .. } = self.statement();
        assert_eq!(sites.iter().map(|(_, figures)| figures.live.bytes).sum::<u64>(), self.live);
        assert_eq!(sites.iter().map(|(_, figures)| figures.at_peak.bytes).sum::<u64>(), peak);
        assert_eq!(self.at_highest().iter().map(|(_, tally)| tally.bytes).sum::<u64>(), self.highest());
        for (_, figures) in sites {
            assert!(figures.young.bytes <= figures.live.bytes.min(figures.born.bytes));
            assert!(figures.survived().bytes <= figures.floor);
            assert!(figures.floor <= figures.live.bytes.min(figures.opening.bytes));
        }
    }
}
