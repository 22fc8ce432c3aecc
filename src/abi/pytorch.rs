//! What the Python package asks of the library to switch it on beneath PyTorch.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int};

use super::guard::{guarded, json};
use crate::allocator::{accounts, devices, usage};
use crate::driver::cuda::Context;
use crate::torch::{pluggable, watch};
use crate::trace::record;
use crate::types::{Address, Device, Memory, SiteId, Stream};

/// Returns JSON: null, or why the loaded torch cannot run on the pool.
#[unsafe(no_mangle)]
pub extern "C" fn caulk_private_check_pooling() -> *mut c_char {
    json(|| pluggable::check().err().map(|reason| reason.to_string()))
}

/// Wires torch's current allocator if it calls `caulk_malloc`, and says whether it is now ours.
#[unsafe(no_mangle)]
pub extern "C" fn caulk_private_attach() -> bool {
    guarded(false, || pluggable::attach_if_ours().unwrap_or(false))
}

/// Leaves each device that has no pool yet to PyTorch's allocator, and says why.
///
/// # Safety
/// `reason` is a terminated string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn caulk_private_pass_through(reason: *const c_char) {
    // SAFETY: as the caller promises.
    let reason = unsafe { CStr::from_ptr(reason) };
    guarded((), || devices::pass_through(&reason.to_string_lossy()));
}

/// Returns JSON: the pool's segments by device.
#[unsafe(no_mangle)]
pub extern "C" fn caulk_private_segments() -> *mut c_char {
    json(|| Device::all().map(|device| (device, usage::segments(device))).collect::<BTreeMap<_, _>>())
}

/// Returns JSON: a device's free and total bytes, or null. It gives the process a context there, if it has none.
#[unsafe(no_mangle)]
pub extern "C" fn caulk_private_device_memory(device: c_int) -> *mut c_char {
    json(|| {
        let memory = Context::of(Device::new(device)?).and_then(Context::memory).ok()?;
        Some([memory.free, memory.total])
    })
}

/// Returns JSON: the recorded events by device, and their limit.
#[unsafe(no_mangle)]
pub extern "C" fn caulk_private_history() -> *mut c_char {
    json(pluggable::history::events)
}

/// Starts watch mode. Returns JSON: null, or why it cannot start.
#[unsafe(no_mangle)]
pub extern "C" fn caulk_private_watch() -> *mut c_char {
    json(|| watch::start().err().map(|reason| reason.to_string()))
}

/// Enters what PyTorch's allocator held on a device before watching began.
///
/// # Safety
/// `blocks` points at `count` pairs of an address and a size.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn caulk_private_adopt(
    device: c_int,
    reserved: u64,
    blocks: *const [u64; 2],
    count: usize,
) {
    guarded((), || {
        let Some(device) = Device::new(device) else { return };
        watch::set_reserved(device, reserved);
        for index in 0..count {
            // SAFETY: the caller vouches for the array.
            let [address, bytes] = unsafe { *blocks.add(index) };
            accounts::enter(Memory::Cuda(device), Address(address), bytes, bytes, SiteId::UNKNOWN);
            record::allocated(Memory::Cuda(device), Address(address), bytes, || Stream::DEFAULT);
        }
    });
}
