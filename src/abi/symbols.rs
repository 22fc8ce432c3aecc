//! The addresses of the exports, for the Python package.

use std::ffi::{CStr, c_char, c_void};
use std::ptr;

use once_cell::race::OnceBox;

use super::guard::guarded;
use crate::process::elf::Lasting;

/// Null if this library has no such export. Unlike `dlsym`, it takes a lock only the first time.
///
/// # Safety
/// It is a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn caulk_private_find(symbol: *const c_char) -> *mut c_void {
    static OWN: OnceBox<Lasting> = OnceBox::new();
    // SAFETY: this library is mapped for as long as its code runs.
    let own = || Box::new(unsafe { Lasting::of(|file| file.addresses.contains(&(&raw const OWN).addr())) });
    // SAFETY: as the caller promises.
    let symbol = unsafe { CStr::from_ptr(symbol) };
    guarded(None, || OWN.get_or_init(own).definition(symbol))
        .map_or(ptr::null_mut(), |found| found.0.as_ptr())
}
