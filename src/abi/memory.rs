//! The allocator's public functions, as `include/caulk.h` declares them.

use std::arch::naked_asm;
use std::ffi::{c_int, c_void};
use std::fmt::Arguments;
use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering};

use super::guard::guarded;
use crate::allocator::devices::{self, AllocError};
use crate::allocator::{accounts, direct, spilling, usage};
use crate::process::stderr::{self, say};
use crate::torch::c10::errors::ErrorClass;
use crate::torch::c10::{self, Unsupported};
use crate::torch::pluggable::{self, source};
use crate::types::{Address, Device, Stream};

/// Runs when the library is loaded, which is before torch can be told to use it.
#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = {
    extern "C" fn on_load() {
        guarded((), stderr::prepare);
        guarded((), accounts::prepare);
        guarded((), || pluggable::on_load(caulk_malloc as *const () as usize));
    }
    on_load
};

/// Passes the return address along, by which [`pluggable::wire_for_caller`] knows a caller again.
#[unsafe(no_mangle)]
#[unsafe(naked)]
pub extern "C-unwind" fn caulk_malloc(size: usize, device: c_int, stream: *mut c_void) -> *mut c_void {
    naked_asm!("mov rcx, [rsp]", "jmp {}", sym malloc_for)
}

extern "C-unwind" fn malloc_for(size: u64, device: c_int, stream: u64, caller: usize) -> *mut c_void {
    let stream = Stream(stream);
    pluggable::wire_for_caller(caller, stream);
    let Some(device) = checked_device("caulk_malloc", device).filter(|_| size > 0) else {
        return ptr::null_mut();
    };
    if size.cast_signed() < 0 {
        let text = format!("caulk_malloc got a negative size: {} bytes", size.cast_signed());
        return fail(ErrorClass::general, &text);
    }
    if source::is_asking() {
        let segment = guarded(None, || source::allocate(device, size));
        return segment.map_or(ptr::null_mut(), |segment| segment.0 as *mut c_void);
    }
    let place = || match devices::allocate(device, size, stream) {
        Err(AllocError::Unpoolable) => Some(direct::allocate(device, size)),
        Err(AllocError::OutOfMemory(shortage)) => {
            Some(spilling::overflow(*shortage, stream).map_err(AllocError::OutOfMemory))
        }
        placed => Some(placed),
    };
    match guarded(None, place) {
        Some(Ok(address)) => address.0 as *mut c_void,
        Some(Err(AllocError::OutOfMemory(shortage))) => {
            fail(ErrorClass::out_of_memory, &pluggable::explain_shortage(*shortage))
        }
        Some(Err(error)) => fail(ErrorClass::general, &error.to_string()),
        None => fail(ErrorClass::general, "caulk_malloc failed internally"),
    }
}

/// torch would take a null pointer for success, so where it is loaded a failure is thrown.
#[cold]
fn fail(class: fn() -> Result<&'static ErrorClass, Unsupported>, text: &str) -> *mut c_void {
    if guarded(true, c10::may_be_loaded)
        && let Ok(class) = class()
    {
        class.throw(text);
    }
    say(text);
    ptr::null_mut()
}

#[unsafe(no_mangle)]
pub extern "C" fn caulk_free(block: *mut c_void, size: usize, device: c_int, _stream: *mut c_void) {
    guarded((), || {
        let address = Address(block as u64);
        // After a first free, the address may belong to a new block. Most often that has another size.
        if let Some((owner, requested)) =
            devices::request_at_once(address).or_else(|| direct::request_at(address))
            && size != 0
            && (owner.ordinal(), requested) != (device, size as u64)
        {
            return complain(format_args!(
                "caulk_free({block:p}) of {size} bytes on device {device} is ignored: the live block there \
                 has {requested} bytes on device {}. Was this one freed before?",
                owner.ordinal()
            ));
        }
        let is_freed = block.is_null()
            || devices::free(address).is_some()
            || direct::free(address)
            || source::free(address);
        if !is_freed {
            let why = if devices::owns(address) {
                "It was freed before, or it points into the middle of a block"
            } else {
                "It was freed before, or caulk_malloc did not return it"
            };
            complain(format_args!(
                "caulk_free({block:p}) is ignored: no live block starts at that address. {why}."
            ));
        }
    });
}

#[unsafe(no_mangle)]
pub extern "C" fn caulk_record_stream(block: *mut c_void, stream: *mut c_void) {
    guarded((), || {
        let (address, stream) = (Address(block as u64), Stream(stream as u64));
        let is_noted = block.is_null()
            || devices::record_stream(address, stream, None)
            || direct::record_stream(address, stream);
        if !is_noted {
            complain(format_args!(
                "caulk_record_stream({block:p}) is ignored: no live block from caulk_malloc holds that address"
            ));
        }
    });
}

#[unsafe(no_mangle)]
pub extern "C" fn caulk_empty_cache() {
    guarded((), devices::empty_cache);
}

/// `caulk_stats`. Fields are only ever added at the end.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Stats {
    pub size: u64,
    pub live_bytes: u64,
    pub peak_live_bytes: u64,
    pub reserved_bytes: u64,
    pub peak_reserved_bytes: u64,
    pub live_blocks: u64,
    pub allocations: u64,
    pub out_of_memory: u64,
}

/// # Safety
/// `stats` is null, or points at as many writable bytes as its first field says.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn caulk_get_stats(device: c_int, stats: *mut Stats) -> c_int {
    guarded(-1, || {
        let Some(device) = checked_device("caulk_get_stats", device) else { return -1 };
        // SAFETY: a struct that is not null starts with its size.
        let room = if stats.is_null() { 0 } else { unsafe { stats.cast::<u64>().read_unaligned() } };
        if room < size_of::<u64>() as u64 {
            complain(format_args!(
                "caulk_get_stats needs a caulk_stats whose size is set to sizeof(caulk_stats)"
            ));
            return -1;
        }
        let now = usage::statistics(device);
        let filled = Stats {
            size: room.min(size_of::<Stats>() as u64),
            live_bytes: now.live_bytes.all.current,
            peak_live_bytes: now.live_bytes.all.peak,
            reserved_bytes: now.reserved_bytes.all.current,
            peak_reserved_bytes: now.reserved_bytes.all.peak,
            live_blocks: now.live_blocks.all.current,
            allocations: now.live_blocks.all.allocated,
            out_of_memory: now.out_of_memory,
        };
        // SAFETY: both structs have at least `filled.size` bytes.
        unsafe {
            ptr::copy_nonoverlapping((&raw const filled).cast::<u8>(), stats.cast(), filled.size as usize)
        };
        0
    })
}

fn checked_device(function: &str, ordinal: c_int) -> Option<Device> {
    let device = Device::new(ordinal);
    if device.is_none() {
        complain(format_args!(
            "{function} got device {ordinal}, but devices are numbered 0 to {}",
            Device::LIMIT - 1
        ));
    }
    device
}

/// Tells of a misuse. One in a loop must not fill the disk with the job's log.
#[cold]
fn complain(text: Arguments<'_>) {
    const MOST_COMPLAINTS: u64 = 100;
    static COMPLAINTS: AtomicU64 = AtomicU64::new(0);
    match COMPLAINTS.fetch_add(1, Ordering::Relaxed) {
        ..MOST_COMPLAINTS => say(text),
        MOST_COMPLAINTS => {
            say(format_args!("over {MOST_COMPLAINTS} calls were wrong; the rest are not shown"))
        }
        _ => {}
    }
}
