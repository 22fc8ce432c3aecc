//! One process's state: joins pool, sites and ledger.

pub mod accounts;
