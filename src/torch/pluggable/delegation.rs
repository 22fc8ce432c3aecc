//! Blocks that PyTorch's own allocator places on our behalf.

use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::{blocks, torch};
use crate::torch::c10::errors::ErrorClass;
use crate::torch::c10::native::Native;
use crate::torch::c10::{DataPtr, Deleter, DeviceIndex, Object, PoolId, TorchStream, Vector};
use crate::torch::watch;
use crate::types::Stream;

/// The native allocator's methods for single blocks, looked up once.
pub struct Delegate {
    native: &'static Native,
    out_of_memory: &'static ErrorClass,
    allocate: unsafe extern "C-unwind" fn(*mut Object, u64, u64) -> *mut c_void,
    raw_delete: unsafe extern "C-unwind" fn(*mut Object, *mut c_void),
    record_stream: unsafe extern "C-unwind" fn(*mut Object, &DataPtr, TorchStream),
    deleter: Deleter,
}

impl Delegate {
    pub fn new(native: &'static Native, out_of_memory: &'static ErrorClass) -> Self {
        // SAFETY: the types follow the signatures that `Slots` has checked.
        unsafe {
            Self {
                native,
                out_of_memory,
                allocate: native.method("raw_alloc_with_stream"),
                raw_delete: native.method("raw_delete"),
                record_stream: native.method("recordStream"),
                deleter: deleter_of(native),
            }
        }
    }

    /// Allocates on the current device. `None` means that it is out of memory.
    pub fn allocate(&self, bytes: u64, stream: Stream) -> Option<*mut c_void> {
        watch::with_request(bytes, || self.out_of_memory.catch(|| self.allocate_or_throw(bytes, stream)))
    }

    pub fn allocate_or_throw(&self, bytes: u64, stream: Stream) -> *mut c_void {
        // SAFETY: the allocator checks its arguments.
        unsafe { (self.allocate)(self.native.object, bytes, stream.0) }
    }

    /// # Safety
    /// `block` came from the native allocator's cache, and is live.
    pub unsafe fn delete(&self, block: *mut c_void) {
        // SAFETY: the caller vouches for the block.
        unsafe { (self.deleter)(block) }
    }

    /// Throws if the allocator does not know `block`.
    pub fn raw_delete(&self, block: *mut c_void) {
        // SAFETY: the allocator looks the pointer up before it uses it.
        unsafe { (self.raw_delete)(self.native.object, block) }
    }

    pub fn record_stream(&self, block: &DataPtr, stream: TorchStream) {
        // The native allocator ignores a block that does not carry its own deleter.
        let mut block = *block;
        if block.deleter.is_some_and(|deleter| ptr::fn_addr_eq(deleter, blocks::delete as Deleter)) {
            block.deleter = Some(self.deleter);
        }
        // SAFETY: the copy is only read, and is never destroyed.
        unsafe { (self.record_stream)(self.native.object, &block, stream) }
    }

    /// Gives a block from the native allocator's cache the deleter that torch expects of ours.
    fn relabel(&self, block: &mut DataPtr) {
        if block.deleter.is_some_and(|deleter| ptr::fn_addr_eq(deleter, self.deleter)) {
            block.deleter = Some(blocks::delete);
        }
    }
}

/// What frees the blocks that the native allocator is now making: `cudaFree`, while caching is off.
pub fn deleter_of(native: &Native) -> Deleter {
    // SAFETY: the type follows the signature that `Slots` has checked, and the method only reads.
    unsafe { native.method::<unsafe extern "C" fn(*mut Object) -> Deleter>("raw_deleter")(native.object) }
}

/// `CheckpointDelta`.
#[repr(C)]
pub struct Restored {
    freed: Vector<*mut c_void>,
    allocated: Vector<DataPtr>,
}

/// Graph trees rewind a private pool, and wrap the blocks that come back to life in tensors.
pub unsafe extern "C-unwind" fn restore_checkpoint(
    _: *mut Object,
    device: DeviceIndex,
    state: *mut c_void,
) -> Restored {
    type Restore = unsafe extern "C-unwind" fn(*mut Object, DeviceIndex, *mut c_void) -> Restored;
    let torch = torch();
    // SAFETY: the arguments are torch's own. The accounts hear of each block through the watch hook.
    let mut restored = unsafe {
        torch.native.method::<Restore>("setCheckpointPoolState")(torch.native.object, device, state)
    };
    restored.allocated.items().iter_mut().for_each(|block| torch.delegate.relabel(block));
    restored
}

pub unsafe extern "C-unwind" fn allocate_with_address(
    _: *mut Object,
    bytes: u64,
    at: *mut c_void,
) -> DataPtr {
    type Allocate = unsafe extern "C-unwind" fn(*mut Object, u64, *mut c_void) -> DataPtr;
    let torch = torch();
    // SAFETY: the arguments are torch's own.
    let mut block =
        unsafe { torch.native.method::<Allocate>("allocateWithAddress")(torch.native.object, bytes, at) };
    torch.delegate.relabel(&mut block);
    block
}

static CACHING: AtomicBool = AtomicBool::new(true);

/// False after `caching_allocator_enable(False)`, when each tensor must be a `cudaMalloc` of its own.
#[inline(always)]
pub fn is_caching() -> bool {
    CACHING.load(Relaxed)
}

pub unsafe extern "C-unwind" fn enable_caching(_: *mut Object, enabled: bool) {
    type Enable = unsafe extern "C-unwind" fn(*mut Object, bool);
    let native = torch().native;
    // SAFETY: the argument is torch's own.
    unsafe { native.method::<Enable>("enable")(native.object, enabled) };
    CACHING.store(enabled, Relaxed);
}

#[cold]
pub fn allocate_uncached(bytes: u64) -> DataPtr {
    type Allocate = unsafe extern "C-unwind" fn(*mut Object, u64) -> DataPtr;
    let torch = torch();
    // SAFETY: the allocator checks the size.
    let mut block = unsafe { torch.native.method::<Allocate>("allocate")(torch.native.object, bytes) };
    torch.delegate.relabel(&mut block);
    block
}

static LENDING: AtomicBool = AtomicBool::new(false);

/// Whether a `MemPool(use_on_oom=True)` has offered its idle memory to other allocations.
pub fn may_lend() -> bool {
    LENDING.load(Relaxed)
}

/// Older releases lack the last parameter, and ignore the register that carries it.
pub unsafe extern "C-unwind" fn set_use_on_oom(_: *mut Object, device: DeviceIndex, pool: PoolId, flag: u64) {
    type SetUse = unsafe extern "C-unwind" fn(*mut Object, DeviceIndex, PoolId, u64);
    let native = torch().native;
    // SAFETY: the arguments are torch's own.
    unsafe { native.method::<SetUse>("setUseOnOOM")(native.object, device, pool, flag) };
    LENDING.store(true, Relaxed);
}
