//! The exported functions. Each checks its arguments, stops panics and calls down.
//!
//! Those named `caulk_private_*` serve the Python package of the same release, and may change.

pub mod analysis;
pub mod epochs;
pub mod guard;
pub mod heap;
pub mod limits;
pub mod memory;
pub mod pytorch;
pub mod refusals;
pub mod reports;
pub mod rounds;
pub mod settings;
pub mod sharing;
pub mod sites;
pub mod stores;
mod symbols;
pub mod trace;
pub mod writes;
