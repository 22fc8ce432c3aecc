//! Tells, without a lock, which device's reservations an address lies in.
//!
//! Reservations are whole, aligned zones, so one byte for each zone of the address space is enough.

use std::sync::atomic::{AtomicU8, Ordering};

use crate::types::{Address, Device, GIB};

pub const ZONE: u64 = GIB;

/// Linux hands out no user address above 2^47 unless asked to.
const ZONES: usize = ((1 << 48) / ZONE) as usize;

/// A device's ordinal plus one, or zero.
static OWNERS: [AtomicU8; ZONES] = [const { AtomicU8::new(0) }; ZONES];

#[inline]
pub fn owner_of(address: Address) -> Option<Device> {
    let owner = OWNERS.get((address.0 / ZONE) as usize)?.load(Ordering::Acquire);
    Device::new(i32::from(owner) - 1)
}

/// Sets the owner of the zones from `start`. Returns false if they lie beyond the directory.
pub(super) fn assign(start: Address, bytes: u64, owner: Option<Device>) -> bool {
    let zones = OWNERS.get((start.0 / ZONE) as usize..(start.0 + bytes).div_ceil(ZONE) as usize);
    let mark = owner.map_or(0, |device| device.index() as u8 + 1);
    zones.map(|zones| zones.iter().for_each(|zone| zone.store(mark, Ordering::Release))).is_some()
}
