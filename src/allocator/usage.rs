//! Reading how a device's memory is used. Pooled and foreign blocks count alike.

use super::devices::{count_pages, lock};
use super::statistics::Statistics;
use crate::driver::cuda::Context;
use crate::ledger::Birth;
use crate::pool::{Pool, Segment};
use crate::types::Device;

#[derive(Clone, Copy, Debug, Default)]
pub struct Totals {
    pub live: u64,
    pub pool_reserved: u64,
    /// The part of `pool_reserved` that no block touches.
    pub pool_idle: u64,
    pub foreign_reserved: u64,
    /// Both are zero until the device has been opened.
    pub capacity: u64,
    pub limit: u64,
}

/// Makes no driver call.
pub fn totals(device: Device) -> Totals {
    let account = lock(device);
    Totals {
        live: account.counters.live_bytes(),
        pool_reserved: account.pool().map_or(0, Pool::reserved_bytes),
        pool_idle: account.pool().map_or(0, |pool| pool.reserved_bytes() - pool.busy_bytes()),
        foreign_reserved: account.foreign_reserved,
        capacity: account.capacity,
        limit: account.limit(),
    }
}

pub fn statistics(device: Device) -> Statistics {
    let account = &mut *lock(device);
    // Takes in any swap of pages that left the reserved bytes as they were.
    count_pages(account);
    account.counters.read(account.pending())
}

pub fn reset_peaks(device: Device) {
    lock(device).counters.reset_peaks();
}

pub fn reset_totals(device: Device) {
    lock(device).counters.reset_totals();
}

/// Counts a failure that has been passed on to the program.
pub fn count_out_of_memory(device: Device) {
    lock(device).counters.out_of_memory += 1;
}

/// The largest block that could be had now. Idle pages count in full, wherever they are mapped.
pub fn largest_available(device: Device) -> u64 {
    let totals = totals(device);
    if totals.capacity == 0 {
        return 0;
    }
    let free = Context::of(device).and_then(Context::memory).map_or(0, |memory| memory.free);
    let busy = totals.pool_reserved - totals.pool_idle + totals.foreign_reserved;
    (free + totals.pool_idle).min(totals.limit.saturating_sub(busy))
}

/// The pool's backed addresses and the blocks in them.
pub fn segments(device: Device) -> Vec<Segment<Birth>> {
    lock(device).pool().map(Pool::segments).unwrap_or_default()
}
