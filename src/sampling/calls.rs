//! What stands in for `malloc`, `free` and their kin.
//!
//! These run on any thread, at any time from a thread's start to the process's end, and inside handlers of
//! `fork`. So they use no thread-local storage, and never wait for a lock. A free is told before it happens,
//! so that no block is in the table once its address can be handed out again.

use std::arch::naked_asm;
use std::ffi::{CStr, c_int};
use std::mem::transmute;
use std::panic::catch_unwind;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use super::table::{self, Sample};
use crate::sites;
use crate::types::SiteId;

/// Each of these functions takes up to three words in registers, and returns at most one. `new` may throw.
type Call = unsafe extern "C-unwind" fn(usize, usize, usize) -> usize;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Plain,
    Zeroed,
    Aligned,
    /// The address comes back through the first argument.
    Indirect,
    New,
    /// It calls the plain `new`, which may have sampled the block already.
    NewArray,
    Resize,
    Free,
}

#[derive(Clone, Copy)]
pub struct Function {
    pub symbol: &'static CStr,
    pub kind: Kind,
    hooks: [Call; 2],
}

impl Function {
    const fn new<const INDEX: usize>() -> Self {
        Self { symbol: KINDS[INDEX].0, kind: KINDS[INDEX].1, hooks: [with_caller::<INDEX>, follow::<INDEX>] }
    }

    /// For a library whose allocations are sampled, and for one of which only the frees are followed.
    pub fn hooks(&self) -> [usize; 2] {
        self.hooks.map(|hook| hook as usize)
    }
}

const KINDS: [(&CStr, Kind); 13] = [
    (c"malloc", Kind::Plain),
    (c"calloc", Kind::Zeroed),
    (c"aligned_alloc", Kind::Aligned),
    (c"memalign", Kind::Aligned),
    (c"posix_memalign", Kind::Indirect),
    (c"_Znwm", Kind::New),
    (c"_Znam", Kind::NewArray),
    (c"realloc", Kind::Resize),
    (c"free", Kind::Free),
    (c"_ZdlPv", Kind::Free),
    (c"_ZdlPvm", Kind::Free),
    (c"_ZdaPv", Kind::Free),
    (c"_ZdaPvm", Kind::Free),
];

macro_rules! functions {
    ($($index:literal)*) => { [$(Function::new::<$index>()),*] };
}

pub static FUNCTIONS: [Function; KINDS.len()] = functions!(0 1 2 3 4 5 6 7 8 9 10 11 12);
/// Where each call goes on to. It is set before the function's hook goes in, and never changes.
pub static REAL: [AtomicUsize; KINDS.len()] = [const { AtomicUsize::new(0) }; KINDS.len()];
pub static IS_ON: AtomicBool = AtomicBool::new(false);

/// Adds the return address as a fourth argument, since it tells which library is calling.
#[unsafe(naked)]
unsafe extern "C-unwind" fn with_caller<const INDEX: usize>(_: usize, _: usize, _: usize) -> usize {
    naked_asm!("mov rcx, [rsp]", "jmp {}", sym sample::<INDEX>)
}

/// # Safety
/// The arguments are those of the function at `INDEX`.
#[inline(always)]
unsafe extern "C-unwind" fn follow<const INDEX: usize>(first: usize, second: usize, third: usize) -> usize {
    if matches!(KINDS[INDEX].1, Kind::Free | Kind::Resize) && IS_ON.load(Ordering::Relaxed) {
        table::remove(first);
    }
    // SAFETY: the call is passed on unchanged. A function ignores the registers that are not its arguments.
    unsafe { transmute::<usize, Call>(REAL[INDEX].load(Ordering::Acquire))(first, second, third) }
}

/// # Safety
/// As for [`follow`].
unsafe extern "C-unwind" fn sample<const INDEX: usize>(
    first: usize,
    second: usize,
    third: usize,
    caller: usize,
) -> usize {
    // SAFETY: as the caller promises.
    let result = unsafe { follow::<INDEX>(first, second, third) };
    let kind = KINDS[INDEX].1;
    let (address, bytes) = match kind {
        Kind::Plain | Kind::New | Kind::NewArray => (result, first),
        Kind::Zeroed => (result, first.wrapping_mul(second)),
        Kind::Aligned | Kind::Resize => (result, second),
        // SAFETY: the call has succeeded, and so has written there.
        Kind::Indirect if result as c_int == 0 => (unsafe { *(first as *const usize) }, third),
        Kind::Indirect | Kind::Free => return result,
    };
    if address != 0 && IS_ON.load(Ordering::Acquire) {
        if let Some(site) = table::remove(address).filter(|_| kind != Kind::NewArray) {
            table::distrust(site);
        }
        if table::is_chosen(address, bytes) {
            record(address, bytes as u64, caller);
        }
    }
    result
}

#[cold]
fn record(address: usize, bytes: u64, caller: usize) {
    // SAFETY: the address of this thread's `errno` is always valid.
    let (errno, before) = unsafe { (libc::__errno_location(), *libc::__errno_location()) };
    let site = catch_unwind(sites::current_without_waiting).unwrap_or(SiteId::UNKNOWN);
    table::insert(address, Sample { site, caller, bytes });
    // SAFETY: as above.
    unsafe { *errno = before };
}
