//! Feeds the memory columns of PyTorch's profiler.

use std::ffi::CStr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::c10::errors::quietly;
use super::c10::{LIBC10, TorchDevice, Unsupported, symbol};
use crate::allocator::usage;
use crate::types::{Address, Device};

pub const USAGE: &CStr = c"_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE";
pub const OUT_OF_MEMORY: &CStr = c"_ZN3c1027reportOutOfMemoryToProfilerElmmNS_6DeviceE";

static POOLING: AtomicBool = AtomicBool::new(false);

/// From now on PyTorch's allocator knows only its own share of a device's totals.
pub fn set_pooling() {
    POOLING.store(true, Relaxed);
}

pub fn is_pooling() -> bool {
    POOLING.load(Relaxed)
}

pub struct Profiler {
    enabled: unsafe extern "C-unwind" fn() -> bool,
    usage: unsafe extern "C-unwind" fn(u64, i64, u64, u64, TorchDevice),
    out_of_memory: unsafe extern "C-unwind" fn(i64, u64, u64, TorchDevice),
}

impl Profiler {
    pub fn find() -> Result<Self, Unsupported> {
        // SAFETY: each field's type follows the mangled name.
        unsafe {
            Ok(Self {
                enabled: symbol(LIBC10, c"_ZN3c1022memoryProfilingEnabledEv")?,
                usage: symbol(LIBC10, USAGE)?,
                out_of_memory: symbol(LIBC10, OUT_OF_MEMORY)?,
            })
        }
    }

    /// Whether the calling thread's memory is being profiled.
    #[inline]
    pub fn is_on(&self) -> bool {
        // SAFETY: it has no preconditions.
        unsafe { (self.enabled)() }
    }

    /// Reports that a device's live bytes have changed by `change`, with the totals of both caches.
    #[cold]
    pub fn report(&self, device: Device, block: Address, change: i64) {
        let (live, reserved) = totals(device);
        // SAFETY: the profiler only records the address.
        unsafe { (self.usage)(block.0, change, live, reserved, TorchDevice::cuda(device)) }
    }

    pub fn report_refusal(&self, device: Device, bytes: u64) {
        let (live, reserved) = totals(device);
        self.out_of_memory(
            i64::try_from(bytes).unwrap_or(i64::MAX),
            live,
            reserved,
            TorchDevice::cuda(device),
        );
    }

    /// Delivers a report that PyTorch's allocator has made.
    #[inline]
    pub fn pass_on(&self, block: Address, change: i64, live: u64, reserved: u64, device: TorchDevice) {
        match device.as_cuda() {
            Some(device) if is_pooling() && self.is_on() => self.report(device, block, change),
            // SAFETY: these are the allocator's own arguments.
            _ => unsafe { (self.usage)(block.0, change, live, reserved, device) },
        }
    }

    pub fn out_of_memory(&self, bytes: i64, live: u64, reserved: u64, device: TorchDevice) {
        // SAFETY: it takes only numbers.
        unsafe { (self.out_of_memory)(bytes, live, reserved, device) }
    }
}

fn totals(device: Device) -> (u64, u64) {
    let totals = quietly(|| usage::totals(device)).unwrap_or_default();
    (totals.live, totals.pool_reserved + totals.foreign_reserved)
}
