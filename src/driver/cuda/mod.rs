//! [`Driver`] on CUDA's virtual memory calls.

mod api;
mod context;
mod directory;
mod exports;
mod grants;
mod host;

use std::ffi::c_uint;
use std::mem;

use cudarc::driver::sys::CUdevice_attribute::{
    CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED as RDMA,
    CU_DEVICE_ATTRIBUTE_INTEGRATED as INTEGRATED,
    CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED as MAPPED_MEMORY,
};
use cudarc::driver::sys::{
    CUevent_flags, CUmemAccess_flags, CUmemAccessDesc, CUmemAllocationGranularity_flags, CUmemAllocationProp,
    CUmemAllocationType, CUmemLocation, CUmemLocationType,
};
use hashbrown::HashMap;

pub use self::api::LIBRARY;
use self::api::{Api, NOT_READY, Status, Word};
pub use self::context::{Context, device_of, has_started, is_capturing, visible_devices};
use self::directory::ZONE;
pub use self::directory::owner_of;
pub use self::grants::Grant;
pub use self::host::spare_host_memory;
use super::{DeviceMemory, DeviceStream, Driver, DriverError, Event, Handle, Result};
use crate::types::{Address, Device, Stream};

pub struct Cuda {
    context: &'static Context,
    device: Device,
    granularity: u64,
    rdma: bool,
    is_exportable: bool,
    is_integrated: bool,
    may_fence: bool,
    /// This device, then each peer that may use its memory.
    access: Vec<CUmemAccessDesc>,
    spare_events: Vec<Event>,
    /// The driver's base for each reservation's aligned start.
    reservations: HashMap<Address, Word>,
    /// With their sizes.
    host_pages: HashMap<Handle, u64>,
}

impl Cuda {
    /// Opens a device, and proves that it can create, map, open and (if asked) alias a page.
    ///
    /// What the driver then refuses to take back is added to `unreturned`.
    pub fn open(device: Device, aliases: bool, unreturned: &mut Vec<Grant>) -> Result<Self> {
        let context = Context::of(device)?;
        if !context.supports(MAPPED_MEMORY)? {
            return Err(DriverError::Unavailable("the device does not support mapped memory"));
        }
        let rdma = context.supports(RDMA).unwrap_or(false);
        let access = vec![read_write(device)];
        let mut cuda = Self {
            context,
            device,
            granularity: 0,
            rdma,
            is_exportable: exports::is_wanted(context),
            is_integrated: context.supports(INTEGRATED).unwrap_or(false),
            may_fence: true,
            access,
            spare_events: Vec::new(),
            reservations: HashMap::new(),
            host_pages: HashMap::new(),
        };
        let mappings = 1 + u64::from(aliases);
        let mut probe = |cuda: &mut Self| {
            let outcome = cuda.probe(mappings, unreturned);
            outcome.and(Grant::give_all_back(unreturned, context))
        };
        let mut has_second_chance = true;
        loop {
            match probe(&mut cuda) {
                // WSL2 advertises RDMA and then refuses such pages. Pooling can do without exports too.
                Err(DriverError::Failed { .. }) if mem::take(&mut cuda.rdma) => {}
                Err(DriverError::Failed { call: "cuMemCreate", .. }) if cuda.is_exportable => {
                    cuda.is_exportable = mem::take(&mut has_second_chance);
                }
                outcome => return outcome.map(|()| cuda),
            }
        }
    }

    /// Includes `peer` in every later grant of access. Returns whether it is new.
    pub fn add_peer(&mut self, peer: Device) -> bool {
        let new = self.access.iter().all(|access| access.location.id != peer.ordinal());
        if new {
            self.access.push(read_write(peer));
        }
        new
    }

    /// Undoes the last [`Cuda::add_peer`], so that a peer which the driver refuses spoils no later mapping.
    pub fn remove_last_peer(&mut self) {
        self.access.truncate(self.access.len().max(2) - 1);
    }

    /// For a process in which a capture could be open unnoticed.
    pub fn forgo_fences(&mut self) {
        self.may_fence = false;
    }

    pub fn spare_events(&self) -> usize {
        self.spare_events.len()
    }

    fn probe(&mut self, mappings: u64, taken: &mut Vec<Grant>) -> Result<()> {
        let minimum = CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM as c_uint;
        let properties = self.properties();
        // SAFETY: both pointers are valid for the call.
        let page: u64 = self.get("cuMemGetAllocationGranularity", |api, out| unsafe {
            (api.granularity)(out, &properties, minimum)
        })?;
        if !page.is_power_of_two() {
            return Err(DriverError::Unavailable("the device's page size is not a power of two"));
        }
        self.granularity = page;
        let base = self.reserve_anywhere(mappings * page)?;
        taken.push(Grant::Addresses(base, mappings * page));
        let handle = self.create(page)?;
        taken.push(Grant::Page(handle.0));
        for address in (0..mappings).map(|index| base + index * page) {
            self.map(Address(address), page, handle)?;
            taken.push(Grant::Mapping(address, page));
        }
        self.grant_access(Address(base), mappings * page)
    }

    fn reserve_anywhere(&self, bytes: u64) -> Result<Word> {
        // SAFETY: `get` passes a valid output pointer.
        self.get("cuMemAddressReserve", |api, out| unsafe { (api.address_reserve)(out, bytes, 0, 0, 0) })
    }

    fn properties(&self) -> CUmemAllocationProp {
        // SAFETY: all zeros is the C default, and each enum in the struct has a variant 0.
        let mut properties: CUmemAllocationProp = unsafe { mem::zeroed() };
        properties.type_ = CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
        properties.location = location(self.device);
        properties.allocFlags.gpuDirectRDMACapable = self.rdma.into();
        if self.is_exportable {
            properties.requestedHandleTypes = exports::DESCRIPTOR;
        }
        properties
    }

    fn create_with(&self, bytes: u64, properties: &CUmemAllocationProp) -> Result<Handle> {
        // SAFETY: both pointers are valid for the call.
        self.get("cuMemCreate", |api, out| unsafe { (api.create)(out, bytes, properties, 0) }).map(Handle)
    }

    fn call(&self, name: &'static str, call: impl FnOnce(&Api) -> Status) -> Result<()> {
        self.context.enter(|api| api.check(name, call(api)))
    }

    fn get<T: Default>(&self, name: &'static str, call: impl FnOnce(&Api, *mut T) -> Status) -> Result<T> {
        self.context.enter(|api| api.get(name, |out| call(api, out)))
    }

    /// Lets `record` fill an event of `at`'s device, unless that stream is capturing.
    fn record_with(
        &mut self,
        at: DeviceStream,
        record: impl FnOnce(&Api, Word) -> Result<()>,
    ) -> Result<Event> {
        Context::of(at.device)?.enter(|api| {
            // SAFETY: `get` passes a valid output pointer, and the stream is one that our caller is using.
            let query = |out| unsafe { (api.stream_is_capturing)(at.stream.0, out) };
            if api.get("cuStreamIsCapturing", query)? != 0 {
                return Err(DriverError::Unavailable("the stream is capturing a graph"));
            }
            let event = match self.spare_events.iter().rposition(|event| event.device == at.device) {
                Some(index) => self.spare_events.swap_remove(index),
                None => {
                    let flags = CUevent_flags::CU_EVENT_DISABLE_TIMING as c_uint;
                    // SAFETY: `get` passes a valid output pointer.
                    let id = api.get("cuEventCreate", |out| unsafe { (api.event_create)(out, flags) })?;
                    Event { id, device: at.device }
                }
            };
            record(api, event.id).map(|()| event).inspect_err(|_| self.spare_events.push(event))
        })
    }
}

/// WSL2 can say "device not ready" where Linux says that the device is full.
fn full_if_not_ready(error: DriverError) -> DriverError {
    if matches!(error, DriverError::Failed { code: NOT_READY, .. }) {
        DriverError::OutOfMemory
    } else {
        error
    }
}

fn padded(bytes: u64) -> u64 {
    bytes.next_multiple_of(ZONE) + ZONE
}

fn location(device: Device) -> CUmemLocation {
    CUmemLocation { type_: CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE, id: device.ordinal() }
}

fn read_write(device: Device) -> CUmemAccessDesc {
    CUmemAccessDesc {
        location: location(device),
        flags: CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
    }
}

impl Driver for Cuda {
    fn device(&self) -> Device {
        self.device
    }

    fn granularity(&self) -> u64 {
        self.granularity
    }

    fn memory(&mut self) -> Result<DeviceMemory> {
        let memory = self.context.memory()?;
        // A GPU that shares the host's memory does not count the page cache as free, though it can have it.
        Ok(if self.is_integrated { DeviceMemory { free: memory.total, ..memory } } else { memory })
    }

    /// Takes a zone more than it needs, since the driver's own alignment is not promised to be that large.
    fn reserve(&mut self, bytes: u64) -> Result<Address> {
        let base = self.reserve_anywhere(padded(bytes))?;
        let start = Address(base.next_multiple_of(ZONE));
        self.reservations.insert(start, base);
        if !directory::assign(start, bytes, Some(self.device)) {
            self.unreserve(start, bytes)?;
            return Err(DriverError::Unavailable("the driver's addresses are wider than 48 bits"));
        }
        Ok(start)
    }

    fn unreserve(&mut self, start: Address, bytes: u64) -> Result<()> {
        let base = self.reservations[&start];
        // The driver may hand these addresses to another allocator as soon as it has them.
        directory::assign(start, bytes, None);
        let outcome = Grant::Addresses(base, padded(bytes)).give_back(self.context);
        match outcome {
            Ok(()) => _ = self.reservations.remove(&start),
            Err(_) => _ = directory::assign(start, bytes, Some(self.device)),
        }
        outcome
    }

    fn create(&mut self, bytes: u64) -> Result<Handle> {
        self.create_with(bytes, &self.properties()).map_err(full_if_not_ready)
    }

    fn check_host_room(&mut self, bytes: u64) -> Result<()> {
        host::check_room(bytes)
    }

    fn create_on_host(&mut self, bytes: u64) -> Result<Handle> {
        host::charge(bytes)?;
        let page = self.create_host_page(bytes).inspect_err(|_| host::refund(bytes))?;
        self.host_pages.insert(page, bytes);
        Ok(page)
    }

    fn release(&mut self, handle: Handle) -> Result<()> {
        Grant::Page(handle.0).give_back(self.context)?;
        self.host_pages.remove(&handle).into_iter().for_each(host::refund);
        Ok(())
    }

    fn map(&mut self, address: Address, bytes: u64, handle: Handle) -> Result<()> {
        // SAFETY: the handle came from `create`, and the driver checks the range.
        self.call("cuMemMap", |api| unsafe { (api.map)(address.0, bytes, 0, handle.0, 0) })
            .map_err(full_if_not_ready)
    }

    fn grant_access(&mut self, address: Address, bytes: u64) -> Result<()> {
        let access = &self.access;
        // SAFETY: the pointer and count describe one vector, and the driver checks the range.
        self.call("cuMemSetAccess", |api| unsafe {
            (api.set_access)(address.0, bytes, access.as_ptr(), access.len())
        })
        .map_err(full_if_not_ready)
    }

    fn unmap(&mut self, address: Address, bytes: u64) -> Result<()> {
        Grant::Mapping(address.0, bytes).give_back(self.context)
    }

    fn record(&mut self, mut at: DeviceStream) -> Result<Event> {
        if at.device == Device::UNKNOWN {
            at.device = self.context.device_of(at.stream)?;
        }
        at.stream = at.stream.handle();
        self.record_with(at, |api, event| {
            // SAFETY: the event is ours. The user keeps a recorded stream alive until the free, as PyTorch asks.
            api.check("cuEventRecord", unsafe { (api.event_record)(event, at.stream.0) })
        })
    }

    fn has_fences(&self) -> bool {
        self.may_fence && self.context.api.context_record_event.is_some()
    }

    fn fence(&mut self, requester: Stream) -> Result<Event> {
        let context = self.context;
        let record = context
            .api
            .context_record_event
            .filter(|_| self.may_fence)
            .ok_or(DriverError::Unavailable("no fences"))?;
        let at = DeviceStream { device: self.device, stream: requester.handle() };
        self.record_with(at, |api, event| {
            // SAFETY: the context is retained and the event is ours.
            api.check("cuCtxRecordEvent", unsafe { record(context.handle, event) })
        })
    }

    fn has_passed(&mut self, event: Event) -> Result<bool> {
        // SAFETY: our events are never destroyed.
        Context::of(event.device)?.enter(|api| match unsafe { (api.event_query)(event.id) } {
            NOT_READY => Ok(false),
            status => api.check("cuEventQuery", status).map(|()| true),
        })
    }

    fn recycle(&mut self, event: Event) {
        self.spare_events.push(event);
    }
}
