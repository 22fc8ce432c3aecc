//! The words that every layer shares.
//!
//! A *block* is one allocation. It is *live* from its allocation to its free, and then *pending* for as
//! long as another stream may still use it. Memory is *reserved* while the process holds it from the
//! driver, whether or not a block is in it. Byte counts are `u64`.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};

use serde::{Deserialize, Serialize, Serializer};

pub const KIB: u64 = 1 << 10;
pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;

/// Device blocks start at, and are rounded up to, multiples of this, as in PyTorch.
pub const BLOCK_ALIGNMENT: u64 = 512;

/// A virtual address, on a device or on the host. It is never dereferenced.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct Address(pub u64);

/// A `CUstream` handle.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct Stream(pub u64);

impl Stream {
    pub const DEFAULT: Self = Self(0);
    /// `CU_STREAM_LEGACY`, another name for [`Stream::DEFAULT`].
    pub const LEGACY: Self = Self(1);
    /// `CU_STREAM_PER_THREAD`, which is a different stream on each thread.
    pub const PER_THREAD: Self = Self(2);

    /// No handle has this bit, as handles are user-space pointers.
    const THREAD_BIT: u64 = 1 << 63;

    /// Names the per-thread default stream of one thread, given a number that no other thread ever has.
    pub fn of_thread(thread: u64) -> Self {
        Self(Self::THREAD_BIT | thread)
    }

    /// Gives each stream exactly one name, given what the calling thread calls it.
    #[inline]
    pub fn canonical(self) -> Self {
        static THREADS: AtomicU64 = AtomicU64::new(0);
        thread_local!(static THREAD: u64 = THREADS.fetch_add(1, Ordering::Relaxed));
        match self {
            Self::LEGACY => Self::DEFAULT,
            Self::PER_THREAD => Self::of_thread(THREAD.with(|&thread| thread)),
            stream => stream,
        }
    }

    /// Whether the calling thread has a handle for it, as it has for all but another thread's default stream.
    pub fn is_within_reach(self) -> bool {
        self.handle().canonical() == self
    }

    /// What the driver calls this stream, on the thread that uses it.
    pub fn handle(self) -> Self {
        if self.0 & Self::THREAD_BIT == 0 { self } else { Self::PER_THREAD }
    }

    /// Whether the program made this stream, as opposed to the default ones.
    pub fn is_created(self) -> bool {
        self.handle() > Self::PER_THREAD
    }
}

/// A CUDA device ordinal, below [`Device::LIMIT`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct Device(u8);

impl Device {
    pub const LIMIT: usize = 64;
    pub const FIRST: Self = Self(0);
    /// Equal to no real device, and not an index.
    pub const UNKNOWN: Self = Self(u8::MAX);

    pub fn new(ordinal: i32) -> Option<Self> {
        u8::try_from(ordinal).ok().filter(|&ordinal| usize::from(ordinal) < Self::LIMIT).map(Self)
    }

    pub fn index(self) -> usize {
        self.0.into()
    }

    pub fn ordinal(self) -> i32 {
        self.0.into()
    }

    pub fn all() -> impl Iterator<Item = Self> {
        (0..Self::LIMIT as u8).map(Self)
    }
}

/// An interned stack. Ids are small and dense, so they can index a vector.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct SiteId(pub u32);

impl SiteId {
    /// Stands for every allocation whose stack was not captured.
    pub const UNKNOWN: Self = Self(0);
}

/// The sites that share their innermost line of the user's code. Ids are small and dense.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct LineId(pub u32);

/// An epoch's number, from 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Epoch(pub u32);

/// A kind of memory whose blocks are seen one by one. It displays as its name in reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Memory {
    Cuda(Device),
    /// CPU tensors.
    Host,
    Pinned,
    Shared,
    /// NumPy buffers.
    Python,
}

impl Memory {
    pub fn index(self) -> usize {
        match self {
            Self::Cuda(device) => device.index(),
            Self::Host => Device::LIMIT,
            Self::Pinned => Device::LIMIT + 1,
            Self::Shared => Device::LIMIT + 2,
            Self::Python => Device::LIMIT + 3,
        }
    }

    /// Every memory, in the order of [`Memory::index`].
    pub fn all() -> impl Iterator<Item = Self> {
        Device::all().map(Self::Cuda).chain([Self::Host, Self::Pinned, Self::Shared, Self::Python])
    }
}

impl fmt::Display for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cuda(device) => write!(f, "cuda:{}", device.0),
            Self::Host => f.write_str("host"),
            Self::Pinned => f.write_str("pinned"),
            Self::Shared => f.write_str("shared"),
            Self::Python => f.write_str("python"),
        }
    }
}

impl Serialize for Memory {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// A number of blocks or pages, and their bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub count: u64,
    pub bytes: u64,
}

impl Tally {
    pub fn add(&mut self, bytes: u64) {
        self.count += 1;
        self.bytes += bytes;
    }

    pub fn remove(&mut self, bytes: u64) {
        self.count -= 1;
        self.bytes -= bytes;
    }
}

/// Displays a byte count as PyTorch's messages do: `512 bytes`, `16.00 MiB`.
#[derive(Clone, Copy, Debug)]
pub struct Size(pub u64);

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match [(GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")].into_iter().find(|&(unit, _)| self.0 > unit) {
            Some((unit, name)) => write!(f, "{:.2} {name}", self.0 as f64 / unit as f64),
            None => write!(f, "{} bytes", self.0),
        }
    }
}
