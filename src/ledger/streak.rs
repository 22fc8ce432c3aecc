//! A figure that has been rising, and the evidence that it will go on.

use std::collections::VecDeque;

use super::trends::{Moment, Verdict};
use crate::types::{Epoch, Tally};

/// Rises that make a trend, when chance could hardly have caused them.
const CLEAR_RISES: usize = 3;
/// Rises that make a trend among blocks that come and go. Noise gives this many once in 362,880 tries.
const NOISY_RISES: usize = 8;
/// A rise is clear unless this many times more old bytes died in its epoch.
const NOISY_TURNOVER: u64 = 4;
/// Enlargement is clear when an epoch makes this many blocks, none smaller than the one before.
const CLEAR_REPLACEMENTS: u64 = 3;
/// Rates within this ratio are the same rate, which noise does not produce.
const SAME_RATE: f64 = 1.02;
/// Epochs within this ratio are of the same length.
const SAME_LENGTH: f64 = 1.1;
/// A rise whose rate falls by this ratio over three epochs is levelling off.
const FADING: f64 = 2.0;
/// A trend whose rate falls by this ratio at once has ended.
const COLLAPSED: f64 = 8.0;
/// Gaps between rises that differ by more than this ratio are separate events, not a period.
const IRREGULAR: u32 = 3;
/// A rise counts toward the rate for at most this many times the median, since more is a one-time step.
const OUTLIER: f64 = 4.0;

/// What a line's epoch looked like, beyond the figure that is followed.
#[derive(Clone, Copy, Debug)]
pub struct Evidence {
    pub survived: u64,
    /// Bytes from earlier epochs that were freed in this one.
    pub died: u64,
    /// How many blocks were born, if their sizes never went down.
    pub blocks_in_order: u64,
    /// Whether blocks were replaced by larger ones.
    pub enlarged: bool,
}

#[derive(Clone, Copy, Debug)]
struct Rise {
    at: Moment,
    bytes: u64,
    blocks: u64,
    /// The work done since the rise before.
    span: f64,
    evidence: Evidence,
}

impl Rise {
    fn rate(&self) -> f64 {
        self.bytes as f64 / self.span
    }
}

/// A trend that stands. Rates are per unit of an epoch's length.
#[derive(Clone, Copy, Debug)]
pub struct Standing {
    pub verdict: Verdict,
    pub since: Epoch,
    pub rises: u32,
    pub grown: u64,
    pub byte_rate: f64,
    pub block_rate: f64,
}

#[derive(Debug, Default)]
pub struct Streak {
    level: Tally,
    /// The last [`NOISY_RISES`] rises, with no fall between them.
    recent: VecDeque<Rise>,
    /// When the first of the rises since the last fall began.
    began: f64,
    /// The highest level that later fell, and the longest climb that did. A sawtooth repeats both.
    ceiling: u64,
    longest_climb: f64,
    standing: Option<Standing>,
}

impl Streak {
    pub fn starting_at(level: Tally) -> Self {
        Self { level, ..Self::default() }
    }

    pub fn standing(&self) -> Option<Standing> {
        self.standing
    }

    pub fn observe(&mut self, now: Moment, level: Tally, evidence: Evidence) {
        if level.bytes > self.level.bytes && self.continues(level, evidence) {
            self.rise(now, level, evidence);
        } else if self.has_fallen(level) {
            self.fall(level);
        } else if self.standing.is_some() && self.is_overdue(now) {
            self.forget(level);
        }
    }

    /// A full ring of ragged blocks drifts upward too, but gains no blocks.
    fn continues(&self, level: Tally, evidence: Evidence) -> bool {
        match self.standing.map(|standing| standing.verdict) {
            Some(Verdict::Leak) => level.count > self.level.count,
            Some(Verdict::Growing) => evidence.enlarged,
            None => true,
        }
    }

    fn has_fallen(&self, level: Tally) -> bool {
        let slack = self.standing.and(self.recent.back()).map_or(0, |last| last.bytes / 2);
        level.bytes + slack < self.level.bytes
    }

    /// Whether the next rise should have come by now. A long trend may miss one.
    fn is_overdue(&self, now: Moment) -> bool {
        let (Some(standing), Some(last)) = (self.standing, self.recent.back()) else { return false };
        let spans = || self.recent.iter().map(|rise| rise.span);
        let is_long = standing.rises as usize >= NOISY_RISES;
        let grace = if is_long { spans().fold(f64::INFINITY, f64::min) } else { 0.0 };
        (now.clock - last.at.clock) * SAME_LENGTH >= spans().fold(0.0, f64::max) + grace
    }

    fn fall(&mut self, level: Tally) {
        if let Some(last) = self.recent.back() {
            self.ceiling = self.ceiling.max(self.level.bytes);
            self.longest_climb = self.longest_climb.max(last.at.clock - self.began);
        }
        self.forget(level);
    }

    fn forget(&mut self, level: Tally) {
        self.level = level;
        self.recent.clear();
        self.standing = None;
    }

    fn rise(&mut self, at: Moment, level: Tally, evidence: Evidence) {
        let rise = Rise {
            at,
            bytes: level.bytes - self.level.bytes,
            blocks: level.count.saturating_sub(self.level.count),
            span: self.recent.back().map_or(at.length, |last| at.clock - last.at.clock),
            evidence,
        };
        if self.standing.is_some() && rise.rate() * COLLAPSED < self.median_rate() {
            self.forget(self.level);
        }
        match self.recent.make_contiguous() {
            [] => self.began = at.clock - at.length,
            // The first rise had nothing to be measured from, so it is given the period of the second.
            [first] => first.span *= f64::from(epochs_between(first, &rise)),
            _ => {}
        }
        if self.recent.len() == NOISY_RISES {
            self.recent.pop_front();
        }
        self.recent.push_back(rise);
        self.level = level;
        self.standing = match self.standing {
            Some(old) => Some(self.measure(old.verdict, old.since, old.rises + 1, old.grown + rise.bytes)),
            None => self.establish(at),
        };
    }

    fn establish(&mut self, now: Moment) -> Option<Standing> {
        let repeats = self.level.bytes <= self.ceiling && now.clock - self.began <= 2.0 * self.longest_climb;
        if repeats {
            return None;
        }
        let recent = self.recent.make_contiguous();
        let (verdict, count) = [NOISY_RISES, CLEAR_RISES].into_iter().find_map(|count| {
            let rises = &recent[recent.len().checked_sub(count)?..];
            Some((judge(rises)?, count))
        })?;
        // What came before these rises was something else, such as warm-up.
        self.recent.drain(..self.recent.len() - count);
        let grown = self.recent.iter().map(|rise| rise.bytes).sum();
        Some(self.measure(verdict, self.recent[0].at.epoch, count as u32, grown))
    }

    fn measure(&self, verdict: Verdict, since: Epoch, rises: u32, grown: u64) -> Standing {
        let limit = OUTLIER * self.median_rate();
        let (mut bytes, mut blocks, mut span) = (0.0, 0.0, 0.0);
        for rise in self.recent.iter().filter(|rise| rise.rate() <= limit) {
            bytes += rise.bytes as f64;
            blocks += rise.blocks as f64;
            span += rise.span;
        }
        Standing { verdict, since, rises, grown, byte_rate: bytes / span, block_rate: blocks / span }
    }

    fn median_rate(&self) -> f64 {
        let mut rates = [0.0; NOISY_RISES];
        let rates = &mut rates[..self.recent.len()];
        rates.iter_mut().zip(&self.recent).for_each(|(rate, rise)| *rate = rise.rate());
        rates.sort_unstable_by(f64::total_cmp);
        rates[(rates.len() - 1) / 2]
    }
}

fn epochs_between(earlier: &Rise, later: &Rise) -> u32 {
    later.at.epoch.0.wrapping_sub(earlier.at.epoch.0)
}

/// The verdict that these successive rises support, if any.
fn judge(rises: &[Rise]) -> Option<Verdict> {
    let [first, .., last] = rises else { return None };
    let long = rises.len() >= NOISY_RISES;
    let gaps = || rises.windows(2).map(|pair| epochs_between(&pair[0], &pair[1]));
    let periodic = gaps().max()? <= gaps().min()?.saturating_mul(IRREGULAR);
    if last.rate() * FADING < first.rate() || !(periodic || long) {
        return None;
    }

    let rates = || rises.iter().map(Rise::rate);
    let even = rates().fold(0.0, f64::max) <= SAME_RATE * rates().fold(f64::INFINITY, f64::min);
    let all = |holds: fn(&Rise) -> bool| rises.iter().all(holds);
    // What one rise added is seen to have survived only at the next.
    let added: u64 = rises[..rises.len() - 1].iter().map(|rise| rise.bytes).sum();
    let survives = last.evidence.survived >= first.evidence.survived + added / 2;

    if survives && all(|rise| rise.blocks > 0) {
        let clear = all(|rise| rise.evidence.died <= NOISY_TURNOVER * rise.bytes);
        (clear || even || long).then_some(Verdict::Leak)
    } else if all(|rise| rise.evidence.enlarged) {
        let clear = all(|rise| rise.evidence.blocks_in_order >= CLEAR_REPLACEMENTS);
        (clear || even || long).then_some(Verdict::Growing)
    } else {
        None
    }
}
