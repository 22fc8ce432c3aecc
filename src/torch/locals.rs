//! Does for the analysis, before it has the GIL, whatever in torch would wait for the dynamic loader.

use std::ffi::CStr;
use std::mem::transmute;
use std::num::NonZeroUsize;

use once_cell::race::OnceBox;

use super::progress::TRACING_STATE;
use super::sparse;
use crate::process::linker;

/// These read all the thread-local state that an analysis uses. Each takes nothing, and returns in a register.
const READERS: [&CStr; 2] = [TRACING_STATE, c"_ZN2at4impl22PythonTorchFunctionTLS18get_disabled_stateEv"];

/// A thread's first use of such state registers destructors, which takes the loader's lock.
pub fn prepare_thread() {
    static FOUND: OnceBox<[Option<NonZeroUsize>; 2]> = OnceBox::new();
    sparse::classes();
    let find = |symbol| Some(linker::find(c"libtorch_cpu.so", symbol)?.addr());
    for &reader in FOUND.get_or_init(|| Box::new(READERS.map(find))).iter().flatten() {
        // SAFETY: each can be called so, and torch is never unloaded.
        unsafe { transmute::<NonZeroUsize, extern "C" fn()>(reader)() };
    }
}
