//! Knows which allocations belong in a private pool: a CUDA graph's, or a `MemPool`'s.
//!
//! While torch has a *route* open to such a pool, a filter says which allocations go there. We keep a
//! copy of the filter and delegate what it accepts; the native allocator then picks the pool.

use std::ffi::c_void;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::captures::{self, Cause};
use super::{lock, torch};
use crate::torch::c10::callbacks::StreamFilter;
use crate::torch::c10::{DeviceIndex, Object, PoolId, checked_device};
use crate::types::{Device, Stream};

struct Route {
    device: Device,
    pool: PoolId,
    filter: StreamFilter,
    is_capture: bool,
}

static ROUTES: Mutex<Vec<Route>> = Mutex::new(Vec::new());
static OPEN: AtomicUsize = AtomicUsize::new(0);

#[inline(always)]
pub fn any_open() -> bool {
    OPEN.load(Ordering::Acquire) != 0
}

/// Whether an open route wants this thread's allocation on `stream`.
#[cold]
pub fn claim(device: Device, stream: Stream) -> bool {
    captures::review(device);
    lock(&ROUTES).iter().any(|route| route.device == device && route.filter.accepts(stream))
}

pub unsafe extern "C-unwind" fn begin(_: *mut Object, index: DeviceIndex, pool: PoolId, theirs: *mut c_void) {
    type Begin = unsafe extern "C-unwind" fn(*mut Object, DeviceIndex, PoolId, *mut c_void);
    let (torch, device) = (torch(), checked_device(index));
    // SAFETY: a `std::function` passed by value arrives as a pointer. The native call moves from it.
    let filter = unsafe { StreamFilter::copy(theirs) };
    // A graph opens its route just before its capture starts, when its filter still refuses every
    // stream. A `MemPool`'s filter accepts the caller at once, and the pool need not stand still.
    let stream = torch.functions.current_stream(device);
    let is_capture = !filter.accepts(stream) || torch.functions.is_capturing(stream);

    // SAFETY: the arguments are torch's own.
    unsafe { torch.native.method::<Begin>("beginAllocateToPool")(torch.native.object, index, pool, theirs) };
    tracing::debug!(device = device.ordinal(), ?pool, is_capture, "delegating to a private pool");
    if is_capture {
        captures::begin(device, stream, Cause::Route(pool));
    }
    let mut routes = lock(&ROUTES);
    routes.push(Route { device, pool, filter, is_capture });
    OPEN.store(routes.len(), Ordering::Release);
}

pub unsafe extern "C-unwind" fn end(_: *mut Object, index: DeviceIndex, pool: PoolId) {
    type End = unsafe extern "C-unwind" fn(*mut Object, DeviceIndex, PoolId);
    let (native, device) = (torch().native, checked_device(index));
    // SAFETY: the arguments are torch's own. It throws if no such route is open.
    unsafe { native.method::<End>("endAllocateToPool")(native.object, index, pool) };

    let mut routes = lock(&ROUTES);
    let Some(position) = routes.iter().position(|route| route.device == device && route.pool == pool) else {
        return;
    };
    let route = routes.remove(position);
    OPEN.store(routes.len(), Ordering::Release);
    drop(routes);
    if route.is_capture {
        captures::end(device, Cause::Route(pool));
    }
}
