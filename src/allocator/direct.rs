//! Serves a device that cannot be pooled with `cuMemAlloc`, in a process that has no PyTorch to do it.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::accounts;
use super::devices::{AllocError, lock, shortage};
use crate::driver::DriverError;
use crate::driver::cuda::Context;
use crate::fork::ForkLock;
use crate::sites;
use crate::trace::record;
use crate::types::{Address, BLOCK_ALIGNMENT, Device, Memory, Stream};

struct Block {
    device: Device,
    size: u64,
    /// `cuMemFree` waits for the block's own device, and for no other.
    other_users: Vec<Device>,
}

/// The accounts also hold the blocks of PyTorch's allocator, which `cuMemFree` must never get.
static BLOCKS: ForkLock<BTreeMap<Address, Block>> = ForkLock::new();
static IS_USED: AtomicBool = AtomicBool::new(false);

pub fn allocate(device: Device, bytes: u64) -> Result<Address, AllocError> {
    let address = match Context::of(device)?.allocate(bytes) {
        Err(DriverError::OutOfMemory) => return Err(shortage(&lock(device), device, bytes)),
        allocated => allocated?,
    };
    let size = bytes.next_multiple_of(BLOCK_ALIGNMENT);
    IS_USED.store(true, Relaxed);
    BLOCKS.lock().insert(address, Block { device, size, other_users: Vec::new() });
    accounts::enter(Memory::Cuda(device), address, size, bytes, sites::current());
    record::allocated(Memory::Cuda(device), address, bytes, || Stream::DEFAULT);
    accounts::update_foreign_reserved(device, |reserved| reserved + size);
    Ok(address)
}

/// Notes that `stream` also uses the block that holds `address`, if [`allocate`] made one.
pub fn record_stream(address: Address, stream: Stream) {
    if !IS_USED.load(Relaxed) {
        return;
    }
    let below =
        BLOCKS.lock().range(..=address).next_back().map(|(&start, block)| (start, block.size, block.device));
    if let Some((start, size, device)) = below
        && address.0 - start.0 < size
        && let Some(user) = Context::of(device).ok().and_then(|context| context.device_of(stream))
        && user != device
        && let Some(block) = BLOCKS.lock().get_mut(&start)
        && !block.other_users.contains(&user)
    {
        block.other_users.push(user);
    }
}

/// Returns whether [`allocate`] made the block. Waits for every device that used it.
pub fn free(address: Address) -> bool {
    let forget = || BLOCKS.lock().remove(&address);
    let Some(Block { device, size, other_users }) = IS_USED.load(Relaxed).then(forget).flatten() else {
        return false;
    };
    accounts::freed(Memory::Cuda(device), address);
    accounts::update_foreign_reserved(device, |reserved| reserved.saturating_sub(size));
    if !lock(device).is_forked() {
        // These fail once the driver has shut down at exit, when the memory is gone anyway.
        let waited = other_users.into_iter().try_for_each(|user| Context::of(user)?.synchronize());
        let _ = waited.and_then(|()| Context::of(device)?.free(address));
    }
    true
}
