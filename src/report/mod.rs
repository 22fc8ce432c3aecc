//! The report file, and what is printed where there is no Python.

mod epoch;
pub mod file;
mod identity;
pub mod stacks;
pub mod survey;
pub mod text;

pub use epoch::{EpochReport, Finding, LineUsage, TrendRow, Usage};
pub use identity::{Identity, identity, mode, set_mode};
