//! One process's state: joins pool, sites and ledger.

pub mod accounts;
pub mod devices;
pub mod direct;
mod errors;
pub mod statistics;
pub mod usage;
