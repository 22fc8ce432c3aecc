//! How much memory the pool may hold, and when to buy a page instead of moving one.

use super::knob;

#[derive(Debug, Default)]
pub struct Budget {
    peak_busy: u64,
    bought: u64,
}

impl Budget {
    /// The pool grows freely up to this, and beyond it only when no idle page can be moved.
    pub fn bytes(&self) -> u64 {
        self.peak_busy + self.peak_busy * knob!("SLACK", 10) / 1000 + self.bought
    }

    #[inline]
    pub fn note_busy(&mut self, bytes: u64) {
        self.peak_busy = self.peak_busy.max(bytes);
    }

    /// Notes that an address needs a page again. Each time pays towards a new page, so thrashing ends.
    pub fn note_remap(&mut self, page_size: u64) {
        self.bought += page_size / knob!("RENT", 4);
    }

    /// Drops the savings that a full device leaves no room to spend.
    pub fn cap_at(&mut self, reserved: u64) {
        self.bought = self.bought.saturating_sub(self.bytes().saturating_sub(reserved));
    }
}
