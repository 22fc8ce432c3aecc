//! Serves a device that cannot be pooled with `cuMemAlloc`, in a process that has no PyTorch to do it.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};

use super::accounts;
use super::devices::{AllocError, lock, shortage};
use crate::driver::DriverError;
use crate::driver::cuda::Context;
use crate::sites;
use crate::types::{Address, BLOCK_ALIGNMENT, Device, Memory};

/// The accounts also hold the blocks of PyTorch's allocator, which `cuMemFree` must never get.
static BLOCKS: Mutex<BTreeMap<Address, Device>> = Mutex::new(BTreeMap::new());
static IS_USED: AtomicBool = AtomicBool::new(false);

pub fn allocate(device: Device, bytes: u64) -> Result<Address, AllocError> {
    let address = match Context::of(device)?.allocate(bytes) {
        Err(DriverError::OutOfMemory) => return Err(shortage(&lock(device), device, bytes)),
        allocated => allocated?,
    };
    IS_USED.store(true, Relaxed);
    BLOCKS.lock().unwrap_or_else(PoisonError::into_inner).insert(address, device);
    let size = bytes.next_multiple_of(BLOCK_ALIGNMENT);
    accounts::enter(Memory::Cuda(device), address, size, bytes, sites::current());
    accounts::update_foreign_reserved(device, |reserved| reserved + size);
    Ok(address)
}

/// Returns whether [`allocate`] made the block. The driver waits for the device, so no stream needs recording.
pub fn free(address: Address) -> bool {
    let forget = || BLOCKS.lock().unwrap_or_else(PoisonError::into_inner).remove(&address);
    let Some(device) = IS_USED.load(Relaxed).then(forget).flatten() else { return false };
    let size = accounts::freed(Memory::Cuda(device), address).unwrap_or(0);
    accounts::update_foreign_reserved(device, |reserved| reserved.saturating_sub(size));
    if lock(device).is_forked() {
        return true;
    }
    // This fails once the driver has shut down at exit, when the memory is gone anyway.
    let _ = Context::of(device).and_then(|context| context.free(address));
    true
}
