//! Live blocks by site and epoch, and the trend of each line.
//!
//! A [`Ledger`] counts on the allocation path. Closing it gives [`Figures`] by site, which the caller
//! sums by line and shows to [`Trends`]. A block is *young* in the epoch of its birth, and *survives*
//! after that. All earlier epochs are folded into that one count, so memory does not grow with epochs.
#![forbid(unsafe_code)]

mod counters;
mod figures;
mod streak;
mod trends;

pub use counters::{Birth, Ledger, Statement};
pub use figures::{Figures, LineFigures};
pub use trends::{Moment, Trend, Trends, Verdict};

#[cfg(test)]
mod tests;
