//! One account for each memory: its lock, its ledger and its live blocks.
//!
//! A *foreign* block is one that the pool did not place: a CPU tensor, or a block of PyTorch's own
//! allocator. Accounts are never dropped, because frees arrive until the process is gone.

use std::cell::RefCell;
use std::sync::{Mutex, MutexGuard, PoisonError};

use hashbrown::HashMap;
use once_cell::sync::Lazy;
use serde::Serialize;

use crate::ledger::{Birth, Ledger};
use crate::sites;
use crate::types::{Address, Device, Memory};

#[derive(Default)]
pub struct Account {
    pub ledger: Ledger,
    foreign: HashMap<Address, (u64, Birth)>,
    foreign_reserved: u64,
    used: bool,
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
        self.used
    }

    /// Every live block, in no order.
    pub fn live_blocks(&self) -> impl Iterator<Item = LiveBlock> {
        self.foreign.iter().map(|(&address, &(bytes, birth))| LiveBlock { address, bytes, birth })
    }

    /// Bytes held from the driver. Zero for host memories.
    pub fn reserved(&self) -> u64 {
        self.foreign_reserved
    }
}

/// Aligned so that threads on different devices share no cache line.
#[derive(Default)]
#[repr(align(128))]
struct Shelf(Mutex<Account>);

static ACCOUNTS: Lazy<[Shelf; Memory::COUNT]> = Lazy::new(|| {
    // SAFETY: the handlers only take and release our own locks.
    unsafe { libc::pthread_atfork(Some(before_fork), Some(after_fork), Some(after_fork)) };
    std::array::from_fn(|_| Shelf::default())
});

/// Locks a memory's account. Hold one at a time, and call neither torch nor `sites` meanwhile.
#[inline]
pub fn lock(memory: Memory) -> MutexGuard<'static, Account> {
    ACCOUNTS[memory.index()].0.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Records a foreign block, charged to the calling thread's stack.
#[inline]
pub fn allocated(memory: Memory, address: Address, bytes: u64) {
    let site = sites::current();
    let account = &mut *lock(memory);
    account.used = true;
    let birth = account.ledger.allocated(site, bytes);
    // An address that comes back was freed behind our back.
    if let Some((bytes, birth)) = account.foreign.insert(address, (bytes, birth)) {
        account.ledger.freed(birth, bytes);
    }
}

/// Records the free of a foreign block and gives its size. One from before the hooks is ignored.
#[inline]
pub fn freed(memory: Memory, address: Address) -> Option<u64> {
    let account = &mut *lock(memory);
    let (bytes, birth) = account.foreign.remove(&address)?;
    account.ledger.freed(birth, bytes);
    Some(bytes)
}

/// Records how much PyTorch's own allocator now holds on a device.
pub fn set_foreign_reserved(device: Device, bytes: u64) {
    lock(Memory::Cuda(device)).foreign_reserved = bytes;
}

thread_local! {
    static HELD_FOR_FORK: RefCell<Vec<MutexGuard<'static, Account>>> = const { RefCell::new(Vec::new()) };
}

/// Holds every lock across a fork, so that the child inherits none from a thread that it lacks.
extern "C" fn before_fork() {
    let _ = HELD_FOR_FORK.try_with(|held| held.borrow_mut().extend(Memory::all().map(lock)));
}

extern "C" fn after_fork() {
    let _ = HELD_FOR_FORK.try_with(|held| held.borrow_mut().clear());
}
