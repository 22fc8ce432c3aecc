//! Answers `torch.cuda.memory_stats()` and its relatives for both caches together.
//!
//! The native allocator builds the result, so that it has every field of this release, and our figures
//! replace those that we keep. As with `expandable_segments`, the pool adds nothing to `segment` and
//! `inactive_split`: it has no fixed segments, and its holes hold no memory.

use super::torch;
use crate::allocator::statistics::{Gauge, Gauges, Statistics};
use crate::allocator::usage;
use crate::say_once;
use crate::torch::c10::device_stats::{Head, Stat, StatArray, Tail};
use crate::torch::c10::errors::contained;
use crate::torch::c10::{DeviceIndex, Object, checked_device};

/// `stats` is where the result goes.
pub unsafe extern "C-unwind" fn device_stats(
    stats: *mut i64,
    _: *mut Object,
    index: DeviceIndex,
) -> *mut i64 {
    let (native, device) = (torch().native, checked_device(index));
    let tail_offset = native.tail_offset(device);
    let ours = contained(|| usage::statistics(device));
    // SAFETY: torch has made room for the struct, which starts with a `Head` and has its `Tail` there.
    unsafe {
        native.write_stats(device, stats);
        let head = &mut *stats.cast::<Head>();
        match tail_offset {
            Some(offset) => fill_tail(&mut *stats.add(offset).cast(), head, &ours),
            None => say_once!(
                "in this torch, active_bytes, requested_bytes and the num_ counters omit caulk's pool"
            ),
        }
        fill_head(head, &ours);
    }
    stats
}

fn fill_head(head: &mut Head, ours: &Statistics) {
    head.active = with_native_pending(ours.active_blocks, &head.active, &head.allocation);
    head.allocation = convert(ours.live_blocks);
    head.allocated_bytes = convert(ours.live_bytes);
    head.reserved_bytes = with_native_small(ours.reserved_bytes, head.reserved_bytes.small);
}

/// `head` still holds the native allocator's own figures.
fn fill_tail(tail: &mut Tail, head: &Head, ours: &Statistics) {
    tail.active_bytes = with_native_pending(ours.active_bytes, &tail.active_bytes, &head.allocated_bytes);
    tail.requested_bytes = convert(ours.requested_bytes);
    tail.num_ooms = ours.out_of_memory.cast_signed();
    tail.num_alloc_retries += ours.retries.cast_signed();
    tail.num_sync_all_streams += ours.waits.cast_signed();
    tail.num_device_alloc += ours.pages.all.allocated.cast_signed();
    tail.num_device_free += ours.pages.all.freed.cast_signed();
}

fn convert(gauges: Gauges) -> StatArray {
    let stat = |gauge: Gauge| Stat {
        current: gauge.current.cast_signed(),
        peak: gauge.peak.cast_signed(),
        allocated: gauge.allocated.cast_signed(),
        freed: gauge.freed.cast_signed(),
    };
    StatArray { all: stat(gauges.all), small: stat(gauges.small), large: stat(gauges.large) }
}

/// We hear of a delegated block's free at once, even if another stream keeps it active for longer.
fn with_native_pending(ours: Gauges, active: &StatArray, live: &StatArray) -> StatArray {
    let add = |mut stat: Stat, active: Stat, live: Stat| {
        let pending = active.current - live.current;
        stat.current += pending;
        stat.peak = stat.peak.max(stat.current);
        stat.freed = (stat.freed - pending).max(0);
        stat
    };
    let ours = convert(ours);
    StatArray {
        all: add(ours.all, active.all, live.all),
        small: add(ours.small, active.small, live.small),
        large: add(ours.large, active.large, live.large),
    }
}

/// The accounts know only the sum that the native allocator holds, and count all of it as large.
fn with_native_small(ours: Gauges, native_small: Stat) -> StatArray {
    let StatArray { all, mut small, mut large } = convert(ours);
    for (stat, sign) in [(&mut small, 1), (&mut large, -1)] {
        stat.current = (stat.current + sign * native_small.current).max(0);
        stat.allocated = (stat.allocated + sign * native_small.allocated).max(0);
        stat.freed = (stat.freed + sign * native_small.freed).max(0);
        stat.peak = (stat.peak + sign * native_small.current).clamp(stat.current, all.peak.max(stat.current));
    }
    StatArray { all, small, large }
}

pub unsafe extern "C-unwind" fn reset_peaks(_: *mut Object, index: DeviceIndex) {
    reset_native("resetPeakStats", index);
    let device = checked_device(index);
    contained(|| usage::reset_peaks(device));
}

pub unsafe extern "C-unwind" fn reset_totals(_: *mut Object, index: DeviceIndex) {
    reset_native("resetAccumulatedStats", index);
    let device = checked_device(index);
    contained(|| usage::reset_totals(device));
}

fn reset_native(method: &str, index: DeviceIndex) {
    type Reset = unsafe extern "C-unwind" fn(*mut Object, DeviceIndex);
    let native = torch().native;
    // SAFETY: both methods have this signature, and check the index.
    unsafe { native.method::<Reset>(method)(native.object, index) }
}
