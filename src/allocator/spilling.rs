//! `CAULK_SPILL`: which blocks get host pages, and when those pages go back.
//!
//! A block that leaks goes to the host once the device is getting full, so that the rest can stay. Any other
//! goes there only in place of an error.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use once_cell::race::OnceBool;

use super::accounts::{self, Account, Locked, Placer};
use super::devices::{self, Request, lock, with_pages};
use super::errors::{Shortage, Unspilled};
use crate::driver::cuda::spare_host_memory;
use crate::driver::{Driver, DriverError};
use crate::ledger::Beat;
use crate::pool::{Pool, Refusal, Spill};
use crate::process::stderr::say;
use crate::report::text::{Amount, place};
use crate::settings::settings;
use crate::sites;
use crate::trace::record;
use crate::types::{Address, Device, MIB, Memory, Stream};

/// Leaks may take the job's peak to this much of the device. The rest is for steps that are larger.
const FULL_PERCENT: u64 = 85;
/// Leaks that hold less than one part in this many of the device are left on it.
const LEAST_LEAK: u64 = 64;
/// The cap that an error suggests, in sizes of the device, if the host has that much. Only what is used is taken.
const SUGGESTED_DEVICES: u64 = 4;

/// The last step before an error. Call it once every cache of the device has been emptied.
#[cold]
pub fn overflow(shortage: Shortage, stream: Stream) -> Result<Address, Box<Shortage>> {
    let Shortage { device, requested, .. } = shortage;
    let refuse = |spilling| Box::new(Shortage { spilling, ..shortage });
    if settings().spill == 0 {
        return Err(refuse(suggestion(&shortage).map(Unspilled::WouldHelp)));
    }
    let request = Request { device, bytes: requested, stream: stream.canonical(), site: sites::current() };
    let attempt = || place_spilled(lock(device), request, Spill::Overflow).1;
    let placed = attempt().or_else(|_| {
        // Idle host pages count against the cap too, and this block may be unable to use them.
        devices::trim(device);
        // What a refused attempt has gathered must not be kept from the device's other users.
        attempt().inspect_err(|_| devices::trim(device))
    });
    match placed {
        Ok(address) => {
            record::allocated(Memory::Cuda(device), address, requested, || request.stream);
            Ok(address)
        }
        Err(Refusal::Driver(error)) => Err(refuse(Some(Unspilled::Refused(error)))),
        Err(_) => Err(refuse(Some(Unspilled::Refused(DriverError::OutOfMemory)))),
    }
}

/// `None` leaves the request to the device.
pub(super) fn place_if_leaked(account: Locked, request: Request) -> (Locked, Option<Address>) {
    let is_wanted = account.spilling.as_ref().is_some_and(|spilling| {
        let peak = spilling.leaks.peak_with(&account.ledger, request.site, request.bytes);
        !spilling.was_refused && peak.is_some_and(|peak| peak > spilling.reach / 100 * FULL_PERCENT)
    });
    if !is_wanted {
        return (account, None);
    }
    let (mut account, placed) = place_spilled(account, request, Spill::Whole);
    let spilled = account.spilled();
    if let Some(spilling) = &mut account.spilling {
        (spilling.was_refused, spilling.most_leaked) = (placed.is_err(), spilling.most_leaked.max(spilled));
    }
    (account, placed.ok())
}

/// Call it at each beat.
pub fn look(beat: Beat) {
    if settings().spill > 0 {
        Device::all().for_each(|device| look_at(device, beat));
    }
}

/// Learns which sites leak, and gives back the host pages of a need that has passed.
pub fn look_at(device: Device, beat: Beat) {
    let mut account = accounts::lock_at_once(Memory::Cuda(device));
    let allowed = account.limit().saturating_sub(account.foreign_reserved);
    let Account { placer: Placer::Pool(pool), spilling: Some(spilling), ledger, .. } = &mut *account else {
        return;
    };
    let free = pool.driver().memory().map_or(allowed, |memory| memory.free);
    spilling.reach = allowed.min(pool.reserved_bytes() + free);
    spilling.leaks.observe(beat, ledger, spilling.reach / LEAST_LEAK);
    let has_passed = !spilling.has_spilled && pool.spilled_bytes() < pool.host_bytes();
    (spilling.has_spilled, spilling.was_refused) = (false, false);
    if has_passed {
        // What the driver will not take back now stays idle until the next beat.
        drop(with_pages(device, account, Pool::shed_host_pages));
    }
}

fn place_spilled(account: Locked, request: Request, spill: Spill) -> (Locked, Result<Address, Refusal>) {
    static IS_TOLD: AtomicBool = AtomicBool::new(false);
    let (mut account, place) =
        with_pages(request.device, account, |pool| pool.place_spilled(request.bytes, request.stream, spill));
    let place = place.unwrap_or(Err(Refusal::Full));
    let placed = place.and_then(|place| request.fill(&mut account, place).ok_or(Refusal::Full));
    if let Some(spilling) = account.spilling.as_mut().filter(|_| placed.is_ok()) {
        spilling.has_spilled = true;
    }
    if placed.is_ok() && account.spilled() > 0 && !IS_TOLD.swap(true, Relaxed) {
        // Naming a site takes a lock that comes before the account's.
        drop(account);
        tell(request, spill);
        account = lock(request.device);
    }
    (account, placed)
}

fn tell(request: Request, spill: Spill) {
    let site = sites::describe(request.site);
    let at = site.line.frame.as_deref().map(|frame| format!(" at {}", place(frame))).unwrap_or_default();
    let what = match spill {
        Spill::Overflow => format!("is full{at}. What does not fit goes"),
        Spill::Whole => format!("is getting full. The blocks that pile up{at} go"),
    };
    let (ordinal, cap) = (request.device.ordinal(), Amount(settings().spill));
    say(format_args!("WARNING  GPU {ordinal} {what} to host memory, which is slower. It may spill {cap}."));
}

/// A cap under which this request would have been served.
fn suggestion(shortage: &Shortage) -> Option<u64> {
    static HAS_HOST_PAGES: OnceBool = OnceBool::new();
    let generous = shortage.memory.total.max(shortage.requested).saturating_mul(SUGGESTED_DEVICES);
    let cap = spare_host_memory().min(generous);
    // The words round it down.
    let is_enough = cap / 2 >= shortage.requested.max(64 * MIB);
    let probe = || match &mut *lock(shortage.device) {
        Account { placer: Placer::Pool(pool), unreturned, .. } => pool.driver().gives_host_pages(unreturned),
        _ => false,
    };
    (is_enough && HAS_HOST_PAGES.get_or_init(probe)).then_some(cap)
}
