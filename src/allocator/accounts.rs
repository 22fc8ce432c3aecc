//! One account for each memory: its lock, its ledger and its live blocks.
//!
//! A *foreign* block is one that the pool did not place: a CPU tensor, or a block of PyTorch's own
//! allocator. Accounts are never dropped, because frees arrive until the process is gone.

use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::PoisonError;

use hashbrown::HashMap;
use once_cell::sync::Lazy;
use serde::Serialize;

use super::statistics::Counters;
use crate::driver::cuda::{self, Cuda, Grant};
use crate::ledger::{Birth, LeakingSites, Ledger};
use crate::pool::Pool;
use crate::process::fork::{self, AcrossFork};
use crate::process::hooks;
use crate::process::stderr::say;
use crate::process::sync::{BriefGuard, BriefMutex, Mutex, MutexGuard, at_fork};
use crate::say_once;
use crate::sites;
use crate::trace::record;
use crate::types::{Address, Device, Memory, SiteId, Stream, Tally};

pub(super) type DevicePool = Pool<Cuda, Birth>;

/// Who places a memory's blocks.
#[derive(Default)]
pub(super) enum Placer {
    /// Nobody has asked for a pooled block yet.
    #[default]
    Unopened,
    Pool(Box<DevicePool>),
    /// A thread has taken the placer to the driver, through [`unlocked`].
    Away(Absence),
    /// Another allocator must. Any blocks that a pool did place stay where they are for good.
    Unpoolable,
    /// This is a forked child, in which the parent's CUDA state is unusable.
    Forked,
}

pub(super) struct Absence {
    /// The blocks that were freed meanwhile.
    freed: Vec<Address>,
    /// Whether a capture has begun meanwhile.
    was_captured: bool,
    /// As they were when the placer left.
    owes_events: bool,
    reserved: u64,
    spilled: u64,
}

/// What decides which blocks go to the host while the device still has room.
#[derive(Default)]
pub(super) struct Spilling {
    pub leaks: LeakingSites,
    /// What the pool could have of the device, at the last beat.
    pub reach: u64,
    /// The most that was on the host just after a leaked block went there.
    pub most_leaked: u64,
    /// Both since the last beat.
    pub has_spilled: bool,
    pub was_refused: bool,
}

#[derive(Default)]
pub struct Account {
    pub ledger: Ledger,
    pub(super) placer: Placer,
    /// Kept for devices only.
    pub(super) counters: Counters,
    /// The device's size, once it has been opened.
    pub(super) capacity: u64,
    pub(super) fraction: Option<f64>,
    pub(super) open_captures: usize,
    pub(super) foreign_reserved: u64,
    /// What the driver refused to take back from outside the pool. Emptying the cache tries again.
    pub(super) unreturned: Vec<Grant>,
    /// Only where spilling is allowed.
    pub(super) spilling: Option<Box<Spilling>>,
    foreign: HashMap<Address, ForeignBlock>,
    used: bool,
}

pub type Locked = BriefGuard<'static, Account>;

struct ForeignBlock {
    bytes: u64,
    requested: u64,
    birth: Birth,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct LiveBlock {
    pub address: Address,
    pub bytes: u64,
    pub birth: Birth,
}

impl Account {
    /// Whether this memory has ever had a block.
    pub fn is_used(&self) -> bool {
        self.used || self.pool().is_some()
    }

    /// Every live block, in no order.
    pub fn live_blocks(&self) -> impl Iterator<Item = LiveBlock> {
        let foreign = self.foreign.iter().map(|(&address, block)| (address, block.bytes, block.birth));
        let pooled = self.pool().into_iter().flat_map(Pool::live_blocks);
        foreign.chain(pooled).map(|(address, bytes, birth)| LiveBlock { address, bytes, birth })
    }

    /// The live block that starts at `address`.
    pub fn block_at(&self, address: Address) -> Option<LiveBlock> {
        let foreign = self.foreign.get(&address).map(|block| (block.bytes, block.birth));
        let (bytes, birth) = foreign.or_else(|| self.pool()?.block_at(address))?;
        Some(LiveBlock { address, bytes, birth })
    }

    pub(super) fn is_placer_away(&self) -> bool {
        matches!(self.placer, Placer::Away(_))
    }

    /// Bytes of host pages that blocks of this device lie in.
    pub fn spilled(&self) -> u64 {
        match &self.placer {
            Placer::Away(absence) => absence.spilled,
            _ => self.pool().map_or(0, Pool::spilled_bytes),
        }
    }

    /// Bytes of the device that are held from the driver. Zero for host memories.
    pub fn reserved(&self) -> u64 {
        match &self.placer {
            Placer::Away(absence) => absence.reserved,
            _ => self.foreign_reserved + self.pool().map_or(0, Pool::reserved_bytes),
        }
    }

    /// The events that the pool holds for reuse. Once it has settled, that is all of them.
    pub fn spare_events(&mut self) -> usize {
        self.pool_mut().map_or(0, |pool| pool.driver().spare_events())
    }

    /// Panics unless the pool and the ledger are whole, and agree on what is live. Takes linear time.
    pub fn check_invariants(&self) {
        self.ledger.check_invariants();
        self.pool().inspect(|pool| pool.check_invariants());
        assert_eq!(self.live_blocks().map(|block| block.bytes).sum::<u64>(), self.ledger.live());
    }

    #[inline]
    pub(super) fn pool(&self) -> Option<&DevicePool> {
        if let Placer::Pool(pool) = &self.placer { Some(pool) } else { None }
    }

    #[inline]
    pub(super) fn pool_mut(&mut self) -> Option<&mut DevicePool> {
        if let Placer::Pool(pool) = &mut self.placer { Some(pool) } else { None }
    }

    pub(super) fn limit(&self) -> u64 {
        self.fraction.map_or(self.capacity, |fraction| (fraction * self.capacity as f64) as u64)
    }

    /// Tells the pool what the account was told, perhaps while there was none or it was away.
    pub(super) fn share_settings(&mut self) {
        let (limit, foreign, capturing) = (self.limit(), self.foreign_reserved, self.open_captures > 0);
        if let Some(pool) = self.pool_mut() {
            pool.set_limit(limit);
            pool.set_held_by_others(foreign);
            pool.set_capturing(capturing);
        }
    }

    pub(super) fn capture_began(&mut self) {
        self.open_captures += 1;
        self.share_settings();
        match &mut self.placer {
            Placer::Pool(pool) => pool.withhold_for_graph(),
            Placer::Away(absence) => absence.was_captured = true,
            _ => {}
        }
    }

    pub(super) fn is_forked(&self) -> bool {
        matches!(self.placer, Placer::Forked)
    }

    pub(super) fn pending(&self) -> [Tally; 2] {
        self.pool().map(Pool::pending).unwrap_or_default()
    }

    /// Frees the pooled block that starts at `address`, and gives its size, or 0 if that is not known now.
    #[inline(always)]
    pub(super) fn free_pooled(&mut self, address: Address) -> Option<u64> {
        let block = match &mut self.placer {
            Placer::Pool(pool) => pool.free(address)?,
            Placer::Away(Absence { freed, .. }) => {
                freed.push(address);
                return Some(0);
            }
            // The blocks of an abandoned pool are left alone.
            _ => return Some(0),
        };
        self.ledger.freed(block.tag, block.size);
        self.counters.freed(block.size, block.requested);
        Some(block.size)
    }

    #[inline]
    fn enter(&mut self, memory: Memory, address: Address, bytes: u64, requested: u64, site: SiteId) {
        self.used = true;
        let birth = self.ledger.allocated(site, bytes);
        // An address that comes back was freed behind our back.
        if let Some(missed) = self.foreign.insert(address, ForeignBlock { bytes, requested, birth }) {
            self.forget(memory, &missed);
        }
        if matches!(memory, Memory::Cuda(_)) {
            self.counters.allocated(bytes, requested, self.pending());
        }
    }

    #[inline]
    fn forget(&mut self, memory: Memory, block: &ForeignBlock) {
        self.ledger.freed(block.birth, block.bytes);
        if matches!(memory, Memory::Cuda(_)) {
            self.counters.freed(block.bytes, block.requested);
        }
    }

    /// Leaks the pool: its blocks are in use, and in a forked child freeing its records would copy them.
    fn abandon_pool(&mut self, successor: Placer) {
        mem::forget(mem::replace(&mut self.placer, successor));
    }
}

/// Aligned so that threads on different devices share no cache line.
#[derive(Default)]
#[repr(align(128))]
struct Shelf {
    account: BriefMutex<Account>,
    /// Held while the placer is away, so that others can wait for it.
    absence: Mutex<()>,
}

static ACCOUNTS: Lazy<Box<[Shelf]>> = Lazy::new(|| {
    // So that a fork takes its locks in the order of everyone else: ours, and then each `ForkLock`.
    fork::prepare();
    at_fork(&hooks::ACCOUNTS_AT_FORK, before_fork, after_fork, after_fork_in_child);
    Memory::all().map(|_| Shelf::default()).collect()
});

/// Opens the accounts. A child forked while another thread did so would wait for them for ever.
pub fn prepare() {
    Lazy::force(&ACCOUNTS);
}

/// Lets one thread at a time close an epoch in all the accounts. This lock comes before any other.
pub(super) fn take_turn_to_close() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Locks a memory's account. Hold one at a time, and call neither torch nor `sites` meanwhile.
#[inline]
pub fn lock(memory: Memory) -> Locked {
    let account = lock_at_once(memory);
    if account.is_placer_away() { wait_for_placer(memory, account) } else { account }
}

/// As [`lock`], but the placer may be away. It is for frees and for readers of the ledger, which must
/// not wait for a device.
#[inline]
pub(super) fn lock_at_once(memory: Memory) -> Locked {
    ACCOUNTS[memory.index()].account.lock().unwrap_or_else(|poisoned| recover(memory, poisoned.into_inner()))
}

/// As [`lock`], but it waits for the placer only if that may have an event to record.
pub(super) fn lock_to_record(memory: Memory) -> Locked {
    let account = lock_at_once(memory);
    match &account.placer {
        Placer::Away(away) if away.owes_events || !away.freed.is_empty() => wait_for_placer(memory, account),
        _ => account,
    }
}

#[cold]
fn wait_for_placer(memory: Memory, mut account: Locked) -> Locked {
    while account.is_placer_away() {
        drop(account);
        drop(ACCOUNTS[memory.index()].absence.lock());
        account = lock_at_once(memory);
    }
    account
}

/// Lets `work` have the placer with the account unlocked. To all but frees, it is as if the lock were held.
///
/// Granting access and unmapping may wait for the device, whose kernels may be waiting for a thread that frees.
pub(super) fn unlocked<T>(
    memory: Memory,
    mut account: Locked,
    work: impl FnOnce(&mut Placer) -> T,
) -> (Locked, T) {
    // The placer is here, so whoever holds this is only passing through, and does not want the account first.
    let absence = ACCOUNTS[memory.index()].absence.lock();
    let away = Absence {
        freed: Vec::new(),
        was_captured: false,
        owes_events: account.pool().is_some_and(Pool::owes_events),
        reserved: account.reserved(),
        spilled: account.spilled(),
    };
    let mut placer = mem::replace(&mut account.placer, Placer::Away(away));
    drop(account);
    let outcome = catch_unwind(AssertUnwindSafe(|| work(&mut placer)));
    let mut account = lock_at_once(memory);
    let away = mem::replace(&mut account.placer, placer);
    drop(absence);
    // Under the lock, so that the next thread to take it examines the pool.
    let outcome = outcome.unwrap_or_else(|panic| resume_unwind(panic));
    account.share_settings();
    if let Placer::Away(Absence { freed, was_captured, .. }) = away {
        account.pool_mut().filter(|_| was_captured).map(Pool::withhold_for_graph);
        for address in freed {
            if account.free_pooled(address).is_none() {
                say_once!("ignoring a free of {:#x}, which is not the start of a live block", address.0);
            }
        }
    }
    (account, outcome)
}

/// After a panic under the lock, a pool goes on placing only if it is provably whole.
#[cold]
fn recover(memory: Memory, mut account: Locked) -> Locked {
    ACCOUNTS[memory.index()].account.clear_poison();
    if account.pool().is_some_and(|pool| catch_unwind(AssertUnwindSafe(|| pool.check_invariants())).is_err())
    {
        say(format_args!("an internal error stopped pooling on {memory}; live tensors are untouched"));
        account.abandon_pool(Placer::Unpoolable);
    }
    account
}

/// Records a block of host memory, charged to the calling thread's stack.
///
/// Reading a deep stack takes longer than the operation that makes a tiny block. So such a block has a
/// brief site, unless blocks are gathering there, when it matters who called.
#[inline]
pub fn allocated(memory: Memory, address: Address, bytes: u64) {
    const TINY: u64 = 4096;
    /// A loop makes its next result while the last is alive.
    const FEW: u64 = 2;
    let brief = (bytes <= TINY).then(sites::brief).flatten().map(|site| (lock(memory), site));
    let (mut account, site) =
        brief.filter(|(account, site)| account.ledger.live_of(*site).count < FEW).unwrap_or_else(|| {
            let site = sites::current();
            (lock(memory), site)
        });
    account.enter(memory, address, bytes, bytes, site);
    drop(account);
    record::allocated(memory, address, bytes, || Stream::DEFAULT);
}

/// Records a foreign block of `bytes`, of which `requested` were asked for.
#[inline]
pub fn enter(memory: Memory, address: Address, bytes: u64, requested: u64, site: SiteId) {
    lock_at_once(memory).enter(memory, address, bytes, requested, site);
}

/// Records the free of a foreign block and gives its size. One from before the hooks is ignored.
#[inline]
pub fn freed(memory: Memory, address: Address) -> Option<u64> {
    record::freeing(memory, address);
    let account = &mut *lock_at_once(memory);
    let block = account.foreign.remove(&address)?;
    account.forget(memory, &block);
    Some(block.bytes)
}

/// Records how much another allocator now holds on a device. It counts against the memory limit.
pub fn set_foreign_reserved(device: Device, bytes: u64) {
    update_foreign_reserved(device, |_| bytes);
}

pub(super) fn update_foreign_reserved(device: Device, change: impl FnOnce(u64) -> u64) {
    let account = &mut *lock_at_once(Memory::Cuda(device));
    let bytes = change(account.foreign_reserved);
    account.counters.foreign_reserved_changed(mem::replace(&mut account.foreign_reserved, bytes), bytes);
    if let Some(pool) = account.pool_mut() {
        pool.set_held_by_others(bytes);
    }
}

type AllLocks = (MutexGuard<'static, ()>, Vec<Locked>);

thread_local! {
    static HELD_FOR_FORK: AcrossFork<AllLocks> = const { AcrossFork::empty() };
}

/// Holds every lock across a fork, so that the child inherits none from a thread that it lacks.
extern "C" fn before_fork() {
    let locks = (take_turn_to_close(), Memory::all().map(lock).collect());
    HELD_FOR_FORK.with(|held| held.keep(locks));
}

extern "C" fn after_fork() {
    HELD_FOR_FORK.with(AcrossFork::take);
}

extern "C" fn after_fork_in_child() {
    // Once the parent has begun to start the driver, no device works here.
    if let Some((_turn, accounts)) = HELD_FOR_FORK.with(AcrossFork::take)
        && cuda::has_started()
    {
        for mut account in accounts {
            account.abandon_pool(Placer::Forked);
            account.unreturned.clear();
        }
        super::exports::close_in_child();
    }
}
