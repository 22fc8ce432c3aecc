//! A device's primary context, and the calls in it that need no state of ours. These may block.

use std::ffi::{c_int, c_uint};

use cudarc::driver::sys::{CUdevice_attribute, CUstreamCaptureMode};
use once_cell::sync::OnceCell;

use super::api::{Api, Word, api};
use crate::driver::{DeviceMemory, Event, Result};
use crate::types::{Address, Device, Stream};

/// Retained once and never released, since blocks are freed until the process is gone.
pub struct Context {
    pub(super) api: &'static Api,
    pub(super) handle: Word,
    driver_device: c_int,
    device_count: c_int,
}

impl Context {
    pub fn of(device: Device) -> Result<&'static Self> {
        static CONTEXTS: [OnceCell<Context>; Device::LIMIT] = [const { OnceCell::new() }; Device::LIMIT];
        CONTEXTS[device.index()].get_or_try_init(|| {
            let api = api()?;
            // SAFETY: `get` passes a valid output pointer, and the driver checks the ordinal.
            unsafe {
                let device_count = api.get("cuDeviceGetCount", |out| (api.device_count)(out))?;
                let driver_device = api.get("cuDeviceGet", |out| (api.device_get)(out, device.ordinal()))?;
                let retain = |out| (api.primary_context_retain)(out, driver_device);
                let handle = api.get("cuDevicePrimaryCtxRetain", retain)?;
                Ok(Self { api, handle, driver_device, device_count })
            }
        })
    }

    /// Runs driver calls with this context current, as threads arrive with none or with another.
    ///
    /// They run in relaxed capture mode, or they would break a capture on any other thread.
    pub(super) fn enter<T>(&self, calls: impl FnOnce(&Api) -> Result<T>) -> Result<T> {
        let api = self.api;
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED as c_uint;
        // SAFETY: the pointers are to locals, the context is retained, and both changes are undone below.
        let pushed = unsafe {
            let pushed = api.get("cuCtxGetCurrent", |out| (api.context_current)(out))? != self.handle;
            if pushed {
                api.check("cuCtxPushCurrent", (api.context_push)(self.handle))?;
            }
            (api.exchange_capture_mode)(&raw mut mode);
            pushed
        };
        let result = calls(api);
        // SAFETY: as above. Neither call can fail on a working driver, and `result` must not be lost.
        unsafe {
            (api.exchange_capture_mode)(&raw mut mode);
            if pushed {
                (api.context_pop)(&mut 0);
            }
        }
        result
    }

    pub(super) fn supports(&self, feature: CUdevice_attribute) -> Result<bool> {
        // SAFETY: `get` passes a valid output pointer.
        let query = |out| unsafe { (self.api.device_attribute)(out, feature as c_uint, self.driver_device) };
        Ok(self.api.get("cuDeviceGetAttribute", query)? != 0)
    }

    pub fn memory(&self) -> Result<DeviceMemory> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: the pointers are to locals.
        self.enter(|api| api.check("cuMemGetInfo", unsafe { (api.memory_info)(&mut free, &mut total) }))?;
        Ok(DeviceMemory { free, total })
    }

    /// The device that a stream belongs to, where that can differ from this one and the driver can tell.
    pub fn device_of(&self, stream: Stream) -> Option<Device> {
        if self.device_count == 1 || !stream.is_created() {
            return None;
        }
        // SAFETY: the caller's stream is alive, and the pushed context is popped again.
        let ordinal = self.enter(|api| unsafe {
            let context = api.get("cuStreamGetCtx", |out| (api.stream_context)(stream.0, out))?;
            api.check("cuCtxPushCurrent", (api.context_push)(context))?;
            let ordinal = api.get("cuCtxGetDevice", |out| (api.context_device)(out));
            (api.context_pop)(&mut 0);
            ordinal
        });
        Device::new(ordinal.ok()?)
    }

    /// Waits for all work on the device. No stream may be capturing.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: takes no arguments.
        self.enter(|api| api.check("cuCtxSynchronize", unsafe { (api.context_synchronize)() }))
    }

    pub fn wait_for(event: Event) -> Result<()> {
        // SAFETY: our events are never destroyed.
        let wait = |api: &Api| api.check("cuEventSynchronize", unsafe { (api.event_synchronize)(event.id) });
        Self::of(event.device)?.enter(wait)
    }

    /// `cuMemAlloc`, for a device that cannot map memory.
    pub fn allocate(&self, bytes: u64) -> Result<Address> {
        // SAFETY: `get` passes a valid output pointer.
        self.enter(|api| api.get("cuMemAlloc", |out| unsafe { (api.allocate)(out, bytes) })).map(Address)
    }

    /// `cuMemFree`, which first waits for the device.
    pub fn free(&self, address: Address) -> Result<()> {
        // SAFETY: the driver checks the address, and host memory is not involved.
        self.enter(|api| api.check("cuMemFree", unsafe { (api.free)(address.0) }))
    }
}
