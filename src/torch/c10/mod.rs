//! PyTorch's C++ types and functions, declared without its headers, for Linux x86-64.
//!
//! Anything in torch may throw, so its functions are `extern "C-unwind"`. A C++ exception that meets
//! `catch_unwind` aborts the process: call torch outside [`errors::contained`], never inside.

pub mod callbacks;
pub mod device_stats;
pub mod errors;
mod functions;
pub mod native;
pub mod slots;
mod standard;

use std::ffi::{CStr, c_void};
use std::mem;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

pub use functions::{Functions, MemoryInfo, checked_device};
pub use standard::{CppString, Vector};

use crate::process::hooks::Unhooked;
use crate::process::linker;
use crate::types::Device;

pub const LIBC10: &CStr = c"libc10.so";
pub const LIBC10_CUDA: &CStr = c"libc10_cuda.so";
pub const LIBTORCH_CUDA: &CStr = c"libtorch_cuda.so";

/// Why this build of torch cannot be pooled or watched.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Unsupported {
    #[error("this torch has no {0}")]
    Missing(String),
    #[error("this torch's allocator interface is not one that caulk knows ({0})")]
    Interface(String),
    #[error("{0}")]
    Hook(String),
}

impl From<Unhooked> for Unsupported {
    fn from(why: Unhooked) -> Self {
        Self::Hook(why.to_string())
    }
}

static WAS_FOUND: AtomicBool = AtomicBool::new(false);

/// Spares a process with no torch a search by the loader, in which a fork leaves the child a dangling cache.
pub fn may_be_loaded() -> bool {
    WAS_FOUND.load(Relaxed) || linker::may_be_mapped("libc10")
}

/// Finds a symbol of a loaded library, as that library's own references to it do.
///
/// The global scope wins: a C++ program holds its own copy of each variable that it uses, and a
/// preloaded library may stand in for a function.
fn address_of(library: &CStr, name: &CStr) -> Option<usize> {
    let own = linker::find(library, name)?;
    WAS_FOUND.store(true, Relaxed);
    Some(linker::find_global(name).unwrap_or(own).as_ptr() as usize)
}

/// Finds a symbol of a loaded library, as a pointer of type `T`.
///
/// # Safety
/// `T` is a pointer that matches the symbol's C++ declaration.
pub unsafe fn symbol<T: Copy>(library: &CStr, name: &CStr) -> Result<T, Unsupported> {
    let missing = || Unsupported::Missing(name.to_string_lossy().into_owned());
    let address = address_of(library, name).ok_or_else(missing)?;
    // SAFETY: the caller vouches for the type.
    Ok(unsafe { pointer(address) })
}

/// # Safety
/// `address` is valid as a pointer of type `T`.
pub unsafe fn pointer<T: Copy>(address: usize) -> T {
    const { assert!(size_of::<T>() == size_of::<usize>()) };
    // SAFETY: the sizes match, and the caller vouches for the value.
    unsafe { mem::transmute_copy(&address) }
}

/// A C++ object with virtual methods, of which only the first word is declared.
#[repr(C)]
pub struct Object {
    pub methods: *const usize,
}

/// `c10::DeviceIndex`.
pub type DeviceIndex = i8;

/// `c10::Device`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct TorchDevice {
    kind: i8,
    index: DeviceIndex,
}

impl TorchDevice {
    pub const CUDA: i8 = 1;

    #[inline]
    pub fn cuda(device: Device) -> Self {
        Self { kind: Self::CUDA, index: index_of(device) }
    }

    #[inline]
    pub fn as_cuda(self) -> Option<Device> {
        Device::new(self.index.into()).filter(|_| self.kind == Self::CUDA)
    }
}

#[inline]
pub fn index_of(device: Device) -> DeviceIndex {
    const { assert!(Device::LIMIT <= DeviceIndex::MAX as usize) };
    device.index() as DeviceIndex
}

/// `c10::cuda::CUDAStream`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct TorchStream {
    device: TorchDevice,
    id: i64,
}

impl TorchStream {
    pub fn device(self) -> Option<Device> {
        self.device.as_cuda()
    }
}

/// `c10::MempoolId_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct PoolId(u64, u64);

impl PoolId {
    /// The ordinary cache, as against the private pool of a graph or a `MemPool`.
    pub const DEFAULT: Self = Self(0, 0);
}

pub type Deleter = unsafe extern "C-unwind" fn(*mut c_void);

/// `c10::DataPtr`. C++ returns it through a hidden pointer, as C does any struct of this size.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct DataPtr {
    pub data: *mut c_void,
    pub deleter: Option<Deleter>,
    pub context: *mut c_void,
    pub device: TorchDevice,
}
