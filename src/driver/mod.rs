//! The calls that the pool needs from a GPU, with CUDA and a model behind them.

pub mod cuda;
pub mod model;

use crate::types::{Address, Device, Size, Stream};

/// A piece of physical memory. It cannot be split, and may be mapped at several addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Handle(pub u64);

/// A point in a device's work, which has *passed* once all work before it has finished.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Event {
    pub id: u64,
    pub device: Device,
}

/// A stream together with its device, which its handle alone does not tell.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DeviceStream {
    /// [`Device::UNKNOWN`] if the driver failed to say. No fence then stands in for the stream's own event.
    pub device: Device,
    pub stream: Stream,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeviceMemory {
    pub free: u64,
    pub total: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DriverError {
    #[error("the driver is out of memory or addresses")]
    OutOfMemory,
    #[error("{0}")]
    Unavailable(&'static str),
    #[error("there is no device {ordinal}; the driver sees {count}, numbered from 0")]
    NoSuchDevice { ordinal: i32, count: i32 },
    #[error("{call} failed with {name} ({code})")]
    Failed { call: &'static str, code: u32, name: &'static str },
    #[error("its cap of {} is reached, with {} more needed", Size(*cap), Size(*lacking))]
    SpillCapReached { cap: u64, lacking: u64 },
    #[error("the host's memory, or the job's limit on it, leaves only {} to spare", Size(*spare))]
    HostIsFull { spare: u64 },
    #[error("the driver refused host pages ({name}). They need CUDA 12.2, and in Docker --cap-add=SYS_NICE")]
    NoHostPages { name: &'static str },
}

pub type Result<T> = std::result::Result<T, DriverError>;

/// One device's memory and events. No call waits for the device, and one that fails changes nothing.
pub trait Driver {
    fn device(&self) -> Device;

    /// The power of two of which all sizes and addresses below are multiples.
    fn granularity(&self) -> u64;

    fn memory(&mut self) -> Result<DeviceMemory>;

    fn reserve(&mut self, bytes: u64) -> Result<Address>;

    /// Returns a whole reservation, in which nothing is mapped.
    fn unreserve(&mut self, address: Address, bytes: u64) -> Result<()>;

    fn create(&mut self, bytes: u64) -> Result<Handle>;

    /// Fails unless this many more bytes of host pages may be made. It spares making some of them in vain.
    fn check_host_room(&mut self, bytes: u64) -> Result<()>;

    /// Makes a page of pinned host memory, which is mapped and released like any other.
    fn create_on_host(&mut self, bytes: u64) -> Result<Handle>;

    fn release(&mut self, handle: Handle) -> Result<()>;

    /// Maps all of `handle`. The mapping is unusable until [`Driver::grant_access`] covers it.
    fn map(&mut self, address: Address, bytes: u64, handle: Handle) -> Result<()>;

    /// Opens one or more adjacent mappings to this device and its peers.
    fn grant_access(&mut self, address: Address, bytes: u64) -> Result<()>;

    /// Removes one mapping, whether or not kernels still use it.
    fn unmap(&mut self, address: Address, bytes: u64) -> Result<()>;

    /// Records an event after the work now on one stream, which is within the calling thread's reach.
    fn record(&mut self, stream: DeviceStream) -> Result<Event>;

    /// False if [`Driver::fence`] is always refused, as before CUDA 12.5.
    fn has_fences(&self) -> bool;

    /// Records an event after the work now on every stream of the device.
    ///
    /// That would break an open capture, so it is refused if `requester` is capturing.
    fn fence(&mut self, requester: Stream) -> Result<Event>;

    fn has_passed(&mut self, event: Event) -> Result<bool>;

    /// Takes an event back. It stays valid to wait on, as another thread may be doing.
    fn recycle(&mut self, event: Event);
}
