//! Allocating and freeing pooled device memory, from any thread.

use std::sync::PoisonError;
use std::time::Duration;
use std::{mem, thread};

use super::accounts::{self, Account, DevicePool, Locked, Placer};
pub use super::errors::{AllocError, Shortage};
use super::{captures, spilling};
use crate::driver::cuda::{self, Context, Cuda, Grant};
use crate::driver::{self, DeviceMemory, DeviceStream, Driver, DriverError};
use crate::pool::{Config, Place, Pool, Refusal, Wait};
use crate::process::stderr::say;
use crate::process::sync::{Mutex, MutexGuard};
use crate::say_once;
use crate::settings::settings;
use crate::sites;
use crate::trace::record;
use crate::types::{Address, Device, Memory, SiteId, Stream};

/// Other threads may free all the while, so that there is always something more to wait for.
const MOST_WAITS: usize = 16;

/// One thread at a time may wait for a device. This lock comes before the account's, and `free` never takes it.
static TURNS: [Mutex<()>; Device::LIMIT] = [const { Mutex::new(()) }; Device::LIMIT];

/// Allocates a block for use on `stream`, charged to the calling thread's stack.
#[inline(always)]
pub fn allocate(device: Device, bytes: u64, stream: Stream) -> Result<Address, AllocError> {
    allocate_then(device, bytes, stream, || ())
}

/// As [`allocate`], for the CUDA runtime's current device. Like the `cudaMalloc` that it stands in for, it
/// gives a thread that has no context the device's, on which other libraries' driver calls rely.
#[inline(always)]
pub fn allocate_on_current(device: Device, bytes: u64, stream: Stream) -> Result<Address, AllocError> {
    // After a failure the thread is only as it was.
    allocate_then(device, bytes, stream, || _ = Context::of(device).and_then(Context::bind_thread))
}

#[inline(always)]
fn allocate_then(
    device: Device,
    bytes: u64,
    stream: Stream,
    after_slow_path: impl FnOnce(),
) -> Result<Address, AllocError> {
    let request = Request { device, bytes, stream: stream.canonical(), site: sites::current() };
    let mut account = lock(device);
    let quickly = if account.spilling.is_none() { request.place_quickly(&mut account) } else { None };
    let address = match quickly {
        Some(address) => {
            drop(account);
            address
        }
        None => request.place_slowly(account).inspect(|_| after_slow_path())?,
    };
    record::allocated(Memory::Cuda(device), address, bytes, || request.stream);
    Ok(address)
}

/// Frees a pooled block, and gives its device and size. `None` means that no live block starts there.
///
/// While another thread is mapping pages, the free is left for that thread to finish, and the size is 0.
#[inline]
pub fn free(address: Address) -> Option<(Device, u64)> {
    free_under(accounts::lock_at_once, address)
}

/// As [`free`], but it waits for such a thread, and so knows the size.
#[cold]
pub fn free_and_measure(address: Address) -> Option<(Device, u64)> {
    free_under(accounts::lock, address)
}

#[inline(always)]
fn free_under(lock: impl FnOnce(Memory) -> Locked, address: Address) -> Option<(Device, u64)> {
    let device = cuda::owner_of(address)?;
    record::freeing(Memory::Cuda(device), address);
    Some((device, lock(Memory::Cuda(device)).free_pooled(address)?))
}

/// The device and the requested size of the live pooled block that starts at `address`.
pub fn request_at(address: Address) -> Option<(Device, u64)> {
    let device = cuda::owner_of(address)?;
    Some((device, lock(device).pool()?.requested_at(address)?))
}

/// As [`request_at`], but `None` too where that would wait for a thread that is mapping pages.
pub fn request_at_once(address: Address) -> Option<(Device, u64)> {
    let device = cuda::owner_of(address)?;
    Some((device, accounts::lock_at_once(Memory::Cuda(device)).pool()?.requested_at(address)?))
}

/// Whether an address lies in the pool's ranges, in a live block or not. Takes no lock.
#[inline]
pub fn owns(address: Address) -> bool {
    cuda::owner_of(address).is_some()
}

/// Notes that `stream` also uses the pooled block that holds `address`. False means that no live one does.
pub fn record_stream(address: Address, stream: Stream, stream_device: Option<Device>) -> bool {
    let Some(device) = cuda::owner_of(address) else { return false };
    record::shared(device, address, stream.canonical());
    // The blocks of an abandoned pool are never reused.
    lock(device).pool_mut().is_none_or(|pool| {
        let stream_device = stream_device.or_else(|| Context::of(device).ok()?.device_of(stream).ok());
        let user =
            DeviceStream { device: stream_device.unwrap_or(Device::UNKNOWN), stream: stream.canonical() };
        pool.record_stream(address, user)
    })
}

/// Gives every idle page of every device back to the driver.
pub fn empty_cache() {
    Device::all().for_each(trim);
}

/// Waits for pending frees, and gives every idle page back to the driver. Does nothing in a capture.
pub fn trim(device: Device) {
    lock(device).pool_mut().map(Pool::stop_withholding);
    release(device, |_| true, DevicePool::trim);
    if let Err(error) = give_back_unreturned(device) {
        say(format_args!("could not empty the cache of {}: {error}", Memory::Cuda(device)));
    }
}

pub(super) fn give_back_unreturned(device: Device) -> driver::Result<()> {
    let mut unreturned = match &mut *lock(device) {
        Account { unreturned, open_captures: 0, .. } if !unreturned.is_empty() => mem::take(unreturned),
        _ => return Ok(()),
    };
    let outcome = Context::of(device).and_then(|context| Grant::give_all_back(&mut unreturned, context));
    lock(device).unreturned.append(&mut unreturned);
    outcome
}

/// Like [`trim`], but stops once the pool holds at most `reserved`.
pub fn shrink_to(device: Device, reserved: u64) {
    release(device, |pool| pool.reserved_bytes() > reserved, |pool| pool.shrink_to(reserved));
}

/// Call before one of the device's streams starts to capture. The calls nest.
pub fn capture_began(device: Device) {
    // A device synchronise that is under way would break the capture.
    let _turn = take_turn_to_wait(device);
    lock(device).capture_began();
}

/// As [`capture_began`], for a device whose streams might join the capture.
///
/// It soon stops waiting for a synchronise or a mapping, which may itself wait for a collective that this thread
/// has yet to join. One that has lasted so long is past the point at which the driver looks for captures.
pub fn capture_began_elsewhere(device: Device) {
    let memory = Memory::Cuda(device);
    let _turn = within_a_second(|| TURNS[device.index()].try_lock().ok());
    let at_home =
        within_a_second(|| Some(accounts::lock_at_once(memory)).filter(|account| !account.is_placer_away()));
    at_home.unwrap_or_else(|| accounts::lock_at_once(memory)).capture_began();
}

fn within_a_second<T>(mut attempt: impl FnMut() -> Option<T>) -> Option<T> {
    let pause = || thread::sleep(Duration::from_millis(5));
    (0..200).find_map(|_| attempt().ok_or_else(pause).ok())
}

pub fn capture_ended(device: Device) {
    let mut account = accounts::lock_at_once(Memory::Cuda(device));
    account.open_captures = account.open_captures.saturating_sub(1);
    account.share_settings();
}

/// Call before `stream` is destroyed. An event that a capture or a mapping has put off may be owed on it.
pub fn forget_stream(device: Device, stream: Stream) {
    if let Some(pool) = accounts::lock_to_record(Memory::Cuda(device)).pool_mut() {
        pool.forget_stream(stream);
    }
}

/// Lets kernels and copies on `reader` use the pooled memory of `owner`, now and later.
pub fn allow_peer(owner: Device, reader: Device) -> Result<(), AllocError> {
    let account = match open(owner, 0) {
        // PyTorch's allocator has opened its own memory.
        Err(AllocError::Unpoolable) => return Ok(()),
        opened => opened?,
    };
    let (_account, opened) = with_pages(owner, account, |pool| match pool.driver().add_peer(reader) {
        true => pool.reopen().inspect_err(|_| pool.driver().remove_last_peer()),
        false => Ok(()),
    });
    Ok(opened.unwrap_or(Ok(()))?)
}

/// Leaves each device that has no pool yet to another allocator.
pub fn pass_through(reason: &str) {
    say(format_args!(
        "not pooling, because {reason}. PyTorch's allocator serves the job, and reports go on."
    ));
    for mut account in Device::all().map(lock).filter(|account| matches!(account.placer, Placer::Unopened)) {
        account.placer = Placer::Unpoolable;
    }
}

/// Limits what the pool and PyTorch's own allocator together hold to a share of the device.
pub fn set_memory_fraction(device: Device, fraction: f64) {
    let account = &mut *lock(device);
    account.fraction = (fraction < 1.0).then_some(fraction);
    account.share_settings();
}

pub fn memory_fraction(device: Device) -> f64 {
    lock(device).fraction.unwrap_or(1.0)
}

#[inline]
pub(super) fn lock(device: Device) -> Locked {
    accounts::lock(Memory::Cuda(device))
}

#[derive(Clone, Copy)]
pub(super) struct Request {
    pub device: Device,
    pub bytes: u64,
    pub stream: Stream,
    pub site: SiteId,
}

impl Request {
    #[inline(always)]
    fn place_quickly(self, account: &mut Account) -> Option<Address> {
        let place = account.pool_mut()?.place_quickly(self.bytes, self.stream)?;
        self.fill(account, place)
    }

    #[inline(always)]
    pub fn fill(self, account: &mut Account, place: Place) -> Option<Address> {
        let Account { placer: Placer::Pool(pool), ledger, counters, .. } = account else { return None };
        let mut rounded = 0;
        let address = pool.fill(place, |size| {
            rounded = size;
            ledger.allocated(self.site, size)
        });
        counters.allocated(rounded, self.bytes, pool.pending());
        Some(address)
    }

    #[inline(never)]
    fn place_slowly(self, mut account: Locked) -> Result<Address, AllocError> {
        if account.spilling.is_some() {
            let on_host;
            (account, on_host) = spilling::place_if_leaked(account, self);
            if let Some(address) = on_host.or_else(|| self.place_quickly(&mut account)) {
                return Ok(address);
            }
        }
        let (account, placed) = self.place_by_mapping(account);
        drop(account);
        match placed {
            Some(Ok(address)) => Ok(address),
            Some(Err(Refusal::Driver(error))) => Err(error.into()),
            _ => self.place_patiently(),
        }
    }

    /// `None` means that the device has no pool.
    fn place_by_mapping(self, account: Locked) -> (Locked, Option<Result<Address, Refusal>>) {
        let (mut account, place) =
            with_pages(self.device, account, |pool| pool.place_slowly(self.bytes, self.stream));
        let placed = place.and_then(|place| place.map(|place| self.fill(&mut account, place)).transpose());
        (account, placed)
    }

    /// Opens the device if need be, and waits for it while that can make room.
    #[cold]
    fn place_patiently(self) -> Result<Address, AllocError> {
        drop(open(self.device, self.bytes)?);
        let _turn = take_turn_to_wait(self.device);
        let (mut waits, mut trimmed) = (0, false);
        loop {
            let mut account = lock(self.device);
            // Settling may itself find room, so it comes before the attempt.
            let wait = account.pool_mut().and_then(|pool| pool.settle(self.stream));
            if let Some(address) = self.place_quickly(&mut account) {
                return Ok(address);
            }
            let (mut account, placed) = self.place_by_mapping(account);
            let refusal = match placed.ok_or(AllocError::Unpoolable)? {
                Ok(address) => return Ok(address),
                Err(Refusal::Driver(error)) => return Err(error.into()),
                Err(refusal) => refusal,
            };
            if let Some(wait) = wait.filter(|_| waits < MOST_WAITS) {
                account.counters.retries += u64::from(waits == 0);
                waits += 1;
                wait_unlocked(self.device, account, wait)?;
                continue;
            }
            if account.pool_mut().is_some_and(Pool::stop_withholding) {
                continue;
            }
            // The pages that this attempt made must not keep other users of the device waiting.
            let (account, given_back) = with_pages(self.device, account, DevicePool::trim_device);
            given_back.transpose()?;
            if refusal == Refusal::Full || trimmed {
                return Err(shortage(&account, self.device, self.bytes));
            }
            trimmed = true;
        }
    }
}

pub(super) fn shortage(account: &Account, device: Device, requested: u64) -> AllocError {
    let unknown = DeviceMemory { free: 0, total: account.capacity };
    AllocError::OutOfMemory(Box::new(Shortage {
        device,
        requested,
        memory: Context::of(device).and_then(Context::memory).unwrap_or(unknown),
        allowed: account.fraction.map(|_| account.limit()),
        live: account.counters.live_bytes(),
        reserved: account.reserved() + account.spilled(),
        spilling: None,
    }))
}

/// Locks an account that has a pool. The driver starts only now: doing so earlier would break `fork`.
fn open(device: Device, requested: u64) -> Result<Locked, AllocError> {
    if lock(device).is_forked() {
        return Err(AllocError::Forked);
    }
    // Starting the driver may fork a helper, and our fork handler takes every account's lock.
    let context = Context::of(device)?;
    let mut account = lock(device);
    if matches!(account.placer, Placer::Unopened) {
        account.capacity = context.memory()?.total;
        let config = Config { limit: account.limit(), aliases: settings().alias };
        let mut unreturned = mem::take(&mut account.unreturned);
        let opened;
        (account, opened) = accounts::unlocked(Memory::Cuda(device), account, |_| {
            let mut cuda = Cuda::open(device, config.aliases, &mut unreturned)?;
            if let Err(why) = captures::listen() {
                say_once!("pages will move only on a full GPU, because graph captures cannot be seen: {why}");
                cuda.forgo_fences();
            }
            Ok(cuda)
        });
        account.unreturned.append(&mut unreturned);
        match opened {
            Ok(cuda) => {
                tracing::info!(device = device.ordinal(), granularity = cuda.granularity(), "pooling");
                account.placer = Placer::Pool(Box::new(Pool::new(cuda, config)));
                account.spilling = (settings().spill > 0).then(Box::default);
                account.share_settings();
            }
            // A full device says nothing about what it supports, so the next request tries again.
            Err(DriverError::OutOfMemory) if context.is_full() => {
                return Err(shortage(&account, device, requested));
            }
            Err(error) => {
                say(format_args!("not pooling {}, because {error}", Memory::Cuda(device)));
                account.placer = Placer::Unpoolable;
            }
        }
    }
    if account.pool().is_some() { Ok(account) } else { Err(AllocError::Unpoolable) }
}

/// Runs `give_back` once the frees so far are fenced, if there is a pool and it `is_needed`.
fn release(
    device: Device,
    is_needed: impl FnOnce(&DevicePool) -> bool,
    give_back: impl FnOnce(&mut DevicePool) -> driver::Result<()>,
) {
    if !lock(device).pool().is_some_and(is_needed) {
        return;
    }
    let _turn = take_turn_to_wait(device);
    let settle_and_give_back = || {
        for _ in 0..MOST_WAITS {
            let mut account = lock(device);
            let pool = account.pool_mut().filter(|pool| pool.has_spare_pages());
            let Some(wait) = pool.and_then(|pool| pool.settle(Stream::DEFAULT)) else { break };
            wait_unlocked(device, account, wait)?;
        }
        with_pages(device, lock(device), give_back).1.unwrap_or(Ok(()))
    };
    if let Err(error) = settle_and_give_back() {
        say(format_args!("could not empty the cache of {}: {error}", Memory::Cuda(device)));
    }
}

/// Runs something that maps, makes or releases pages, if there is a pool, and counts them. Frees go on meanwhile.
pub(super) fn with_pages<T>(
    device: Device,
    account: Locked,
    change: impl FnOnce(&mut DevicePool) -> T,
) -> (Locked, Option<T>) {
    if account.pool().is_none() {
        return (account, None);
    }
    let (mut account, outcome) = accounts::unlocked(Memory::Cuda(device), account, |placer| match placer {
        Placer::Pool(pool) => Some(change(pool)),
        _ => None,
    });
    count_pages(&mut account);
    (account, outcome)
}

pub(super) fn count_pages(account: &mut Account) {
    if let Account { placer: Placer::Pool(pool), counters, .. } = account {
        counters.pages_changed(pool.take_turnover());
    }
}

fn take_turn_to_wait(device: Device) -> MutexGuard<'static, ()> {
    TURNS[device.index()].lock().unwrap_or_else(PoisonError::into_inner)
}

fn wait_unlocked(device: Device, mut account: Locked, wait: Wait) -> driver::Result<()> {
    account.counters.waits += 1;
    drop(account);
    tracing::debug!(device = device.ordinal(), "waiting for the device");
    match wait.event {
        Some(event) => Context::wait_for(event)?,
        None => Context::of(device)?.synchronize()?,
    }
    if let Some(pool) = lock(device).pool_mut() {
        pool.waited(wait);
    }
    Ok(())
}
