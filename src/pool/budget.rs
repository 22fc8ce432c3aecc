//! How much memory the pool may hold: rent or buy.
//!
//! Moving an idle page saves memory and costs driver time. The pool moves pages once it is at its budget,
//! and raises the budget when the same addresses keep needing them, so thrashing always ends.

/// The budget starts this many thousandths above the peak of busy pages.
const SLACK_PER_MILLE: u64 = 3;

/// An address that is mapped only this often is still adapting to the job, and pays no rent.
const FREE_MAPPINGS: u8 = 3;

const RENTS_PER_PAGE: u64 = 4;

/// How many more rents a page costs once the pool has bought its own peak over again.
/// At a flat price, a job that never repeats itself buys more than it takes to stop the remapping.
const SURCHARGE: u64 = 16;

#[derive(Debug, Default)]
pub struct Budget {
    peak_busy: u64,
    bought: u64,
}

impl Budget {
    /// The pool grows freely up to this, and beyond it only when no idle page can be moved.
    pub fn bytes(&self) -> u64 {
        self.peak_busy + self.peak_busy / 1000 * SLACK_PER_MILLE + self.bought
    }

    #[inline]
    pub fn note_busy(&mut self, bytes: u64) {
        self.peak_busy = self.peak_busy.max(bytes);
    }

    /// Notes that an address which has been mapped `times` before needs a page.
    pub fn note_mapping(&mut self, times: u8, page_size: u64) {
        if times >= FREE_MAPPINGS {
            self.bought += page_size / (RENTS_PER_PAGE + SURCHARGE * self.bought / self.peak_busy.max(1));
        }
    }

    /// Drops the savings that a full device leaves no room to spend.
    pub fn cap_at(&mut self, reachable: u64) {
        self.bought = self.bought.saturating_sub(self.bytes().saturating_sub(reachable));
    }
}
