//! Addresses of functions, for the Python package.

use std::ffi::{CStr, c_char, c_void};
use std::ptr::{self, NonNull};

use super::guard::guarded;
use crate::process::elf;

/// Unlike `dlsym`, it is safe to call with the GIL. Null if no loaded file has the symbol.
///
/// # Safety
/// It is a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn caulk_private_find(symbol: *const c_char) -> *mut c_void {
    // SAFETY: as the caller promises.
    let symbol = unsafe { CStr::from_ptr(symbol) };
    guarded(None, || elf::own(symbol).or_else(|| elf::address_of(symbol)))
        .map_or(ptr::null_mut(), NonNull::as_ptr)
}
