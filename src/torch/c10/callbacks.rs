//! Our own copies of the `std::function`s that torch passes to its allocator.

use std::ffi::c_void;

use crate::types::{Device, Stream};

unsafe extern "C-unwind" {
    fn caulk_shim_filter_copy(filter: *const c_void) -> *mut c_void;
    fn caulk_shim_filter_call(filter: *const c_void, stream: u64) -> bool;
    fn caulk_shim_filter_delete(filter: *mut c_void);
    fn caulk_shim_observer_copy(observer: *const c_void) -> *mut c_void;
    fn caulk_shim_observer_call(observer: *const c_void, device: i64, requested: u64, limit: u64, free: u64);
}

/// Says whether an allocation on a stream, by the calling thread, belongs in a private pool.
pub struct StreamFilter(*mut c_void);

// SAFETY: PyTorch's allocator too calls and destroys filters on any thread, and they only read.
unsafe impl Send for StreamFilter {}
// SAFETY: as for `Send`.
unsafe impl Sync for StreamFilter {}

impl StreamFilter {
    /// # Safety
    /// `filter` points at a `std::function<bool(cudaStream_t)>`.
    pub unsafe fn copy(filter: *const c_void) -> Self {
        // SAFETY: the caller vouches for the type.
        Self(unsafe { caulk_shim_filter_copy(filter) })
    }

    pub fn accepts(&self, stream: Stream) -> bool {
        // SAFETY: the copy lives as long as `self`.
        unsafe { caulk_shim_filter_call(self.0, stream.0) }
    }
}

impl Drop for StreamFilter {
    fn drop(&mut self) {
        // SAFETY: `copy` made it, and nothing else frees it.
        unsafe { caulk_shim_filter_delete(self.0) }
    }
}

/// Wants to hear when a device runs out of memory. torch cannot detach one, so it is never freed.
#[derive(Clone, Copy)]
pub struct OutOfMemoryObserver(*mut c_void);

// SAFETY: PyTorch's allocator too calls observers on whichever thread runs out.
unsafe impl Send for OutOfMemoryObserver {}

impl OutOfMemoryObserver {
    /// # Safety
    /// `observer` points at a `std::function<void(int64_t, size_t, size_t, size_t)>`.
    pub unsafe fn copy(observer: *const c_void) -> Self {
        // SAFETY: the caller vouches for the type.
        Self(unsafe { caulk_shim_observer_copy(observer) })
    }

    /// Runs the user's code, which may take the GIL and allocate: hold no lock.
    pub fn notify(self, device: Device, requested: u64, limit: u64, free: u64) {
        // SAFETY: the copy is never freed.
        unsafe { caulk_shim_observer_call(self.0, device.ordinal().into(), requested, limit, free) }
    }
}
