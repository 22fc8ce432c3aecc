//! torch's thread-local state, for a thread of caulk's own.

use std::ffi::CStr;
use std::mem::transmute;
use std::num::NonZeroUsize;

use once_cell::race::OnceBox;

use super::progress::TRACING_STATE;
use crate::process::elf;

/// These read all of that state that an analysis uses. Each takes nothing, and returns in a register.
const READERS: [&CStr; 2] = [TRACING_STATE, c"_ZN2at4impl22PythonTorchFunctionTLS18get_disabled_stateEv"];

/// Call it before taking the GIL. A first use registers destructors, and so waits for any library's constructor,
/// which may be waiting for the GIL.
pub fn prepare_thread() {
    static FOUND: OnceBox<[Option<NonZeroUsize>; 2]> = OnceBox::new();
    let find = |symbol| Some(elf::definition("libtorch_cpu", symbol)?.0.addr());
    for &reader in FOUND.get_or_init(|| Box::new(READERS.map(find))).iter().flatten() {
        // SAFETY: each can be called so, and torch is never unloaded.
        unsafe { transmute::<NonZeroUsize, extern "C" fn()>(reader)() };
    }
}
