//! Watches PyTorch's own allocator, without replacing it.
//!
//! That allocator tells the profiler of each allocation and free, on the calling thread, through one
//! GOT slot. Redirecting the slot is all of watch mode, and in pool mode it is how delegated blocks
//! reach the accounts. The hooks run under the allocator's lock, so they never call back into it.

use std::ffi::c_void;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use once_cell::sync::OnceCell;

use super::c10::errors::quietly;
use super::c10::native::Native;
use super::c10::{Object, PoolId, TorchDevice, Unsupported, pointer};
use super::profiler::{self, Profiler};
use crate::allocator::accounts;
use crate::linker;
use crate::types::{Address, Device, Memory};

const CALLER: &str = "libc10_cuda.so";

static PROFILER: OnceCell<Profiler> = OnceCell::new();

/// Starts watch mode.
pub fn start() -> Result<(), Unsupported> {
    follow_blocks()?;
    Ok(())
}

/// Enters the blocks and reserved bytes of PyTorch's allocator in the accounts from now on.
pub(super) fn follow_blocks() -> Result<&'static Profiler, Unsupported> {
    static FOLLOWING: OnceCell<()> = OnceCell::new();
    let profiler = PROFILER.get_or_try_init(Profiler::find)?;
    FOLLOWING.get_or_try_init(|| {
        // SAFETY: the hook has the symbol's signature.
        let slots = unsafe { linker::redirect(CALLER, profiler::USAGE, on_usage as *const () as usize) };
        if slots.unwrap_or(0) == 0 {
            return Err(Unsupported::Hook("memory profiling"));
        }
        follow_empty_cache();
        Ok(())
    })?;
    Ok(profiler)
}

unsafe extern "C-unwind" fn on_usage(
    block: *mut c_void,
    change: i64,
    live: u64,
    reserved: u64,
    torch_device: TorchDevice,
) {
    if let Some(device) = torch_device.as_cuda() {
        quietly(|| {
            set_reserved(device, reserved);
            let (memory, address) = (Memory::Cuda(device), Address(block as u64));
            if change > 0 {
                accounts::allocated(memory, address, change.unsigned_abs());
            } else {
                accounts::freed(memory, address);
            }
        });
    }
    if let Some(profiler) = PROFILER.get() {
        profiler.pass_on(block, change, live, reserved, torch_device);
    }
}

static RESERVED: [AtomicU64; Device::LIMIT] = [const { AtomicU64::new(0) }; Device::LIMIT];

/// The bytes that PyTorch's allocator holds on a device.
pub(super) fn reserved(device: Device) -> u64 {
    RESERVED[device.index()].load(Relaxed)
}

/// Records the bytes that PyTorch's allocator holds on a device.
#[inline]
pub fn set_reserved(device: Device, bytes: u64) {
    if reserved(device) != bytes {
        RESERVED[device.index()].store(bytes, Relaxed);
        accounts::set_foreign_reserved(device, bytes);
    }
}

/// The profiler does not hear of `empty_cache`. In an unknown torch the reserved figure stays as it
/// was until the next allocation or free.
fn follow_empty_cache() {
    type EmptyCache = unsafe extern "C-unwind" fn(*mut Object, PoolId);
    static ORIGINAL: AtomicUsize = AtomicUsize::new(0);

    unsafe extern "C-unwind" fn on_empty_cache(this: *mut Object, pool: PoolId) {
        // SAFETY: it is the method that this slot held.
        unsafe { pointer::<EmptyCache>(ORIGINAL.load(Relaxed))(this, pool) };
        let Ok(native) = Native::get() else { return };
        for device in Device::all().filter(|&device| reserved(device) > 0) {
            let bytes = native.stats(device).head.reserved_bytes.all.current.unsigned_abs();
            quietly(|| set_reserved(device, bytes));
        }
    }

    if let Ok(native) = Native::get() {
        let slot = native.slot("emptyCache").cast_mut();
        // SAFETY: the slot is a word of a virtual table, and the hook has its method's signature.
        unsafe {
            ORIGINAL.store(*slot, Relaxed);
            let _ = linker::overwrite(slot, on_empty_cache as *const () as usize);
        }
    }
}
