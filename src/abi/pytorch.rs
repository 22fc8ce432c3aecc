//! What the Python package asks of the library to switch it on beneath PyTorch.

use std::ffi::{c_char, c_int};

use super::guard::{guarded, json};
use crate::allocator::accounts;
use crate::torch::watch;
use crate::types::{Address, Device, Memory};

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
            accounts::allocated(Memory::Cuda(device), Address(address), bytes);
        }
    });
}
