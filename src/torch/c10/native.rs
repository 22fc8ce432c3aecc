//! PyTorch's own caching allocator, which stays alive behind caulk and serves the private pools.

use std::ffi::{CStr, c_int, c_void};
use std::ops::Range;
use std::slice;

use once_cell::sync::OnceCell;

use super::device_stats::DeviceStats;
use super::slots::{ClassTable, Slots};
use super::{CppString, LIBC10_CUDA, Object, Unsupported, index_of, pointer};
use crate::types::Device;

const TYPE_NAME: &CStr = c"N3c104cuda20CUDACachingAllocator6Native22NativeCachingAllocatorE";

pub struct Native {
    pub object: *mut Object,
    pub slots: Slots,
}

// SAFETY: the allocator is a static object with locks of its own.
unsafe impl Send for Native {}
// SAFETY: as for `Send`.
unsafe impl Sync for Native {}

impl Native {
    /// Fails until torch is loaded, and for ever if its interface is unknown.
    pub fn get() -> Result<&'static Self, Unsupported> {
        static NATIVE: OnceCell<Native> = OnceCell::new();
        NATIVE.get_or_try_init(|| Self::find(Slots::identify(&ClassTable::find()?)?))
    }

    /// Finds the object by its type among its library's static variables. It is not exported, and
    /// torch forgets its address at the swap, which may come before this library is asked anything.
    fn find(slots: Slots) -> Result<Self, Unsupported> {
        let image = Image::of_libc10_cuda();
        let words = image.variables.iter().flat_map(|range| {
            (range.start.next_multiple_of(size_of::<usize>())..range.end).step_by(size_of::<usize>())
        });
        let mut objects = words.filter(|&address| image.has_type(address, TYPE_NAME));
        match (objects.next(), objects.next()) {
            (Some(object), None) => Ok(Self { object: object as *mut Object, slots }),
            _ => Err(Unsupported::Missing("caching allocator where caulk expects it".into())),
        }
    }

    /// The slot that holds one of the allocator's methods, which this release must have.
    pub fn slot(&self, name: &str) -> *const usize {
        let slot = self.slots.of(name).expect("only methods that this release has are called");
        // SAFETY: the object is alive, and shares the pluggable class's base and so its slots.
        unsafe { (*self.object).methods.add(slot) }
    }

    /// Looks a method up by name, which is too slow for the allocation path.
    ///
    /// # Safety
    /// `F` is a function pointer with the method's signature, whose first parameter is the object.
    pub unsafe fn method<F: Copy>(&self, name: &str) -> F {
        // SAFETY: the slot is readable, and the caller vouches for the type.
        unsafe { pointer(*self.slot(name)) }
    }

    /// Fills `stats`, which the caller owns from then on. Throws if CUDA has no such device.
    ///
    /// # Safety
    /// `stats` has room for torch's `DeviceStats`.
    pub unsafe fn write_stats(&self, device: Device, stats: *mut i64) {
        type GetDeviceStats = unsafe extern "C-unwind" fn(*mut i64, *mut Object, i8);
        // SAFETY: a result this large comes back through a pointer that precedes the object.
        unsafe { self.method::<GetDeviceStats>("getDeviceStats")(stats, self.object, index_of(device)) }
    }

    /// What the calling thread has asked to have attached to its history events.
    pub fn user_metadata(&self) -> String {
        type GetUserMetadata = unsafe extern "C-unwind" fn(*mut CppString, *mut Object);
        if !self.slots.is_at_least(10) {
            return String::new();
        }
        // SAFETY: the method constructs a string at the pointer that precedes the object.
        unsafe {
            CppString::take(|string| self.method::<GetUserMetadata>("getUserMetadata")(string, self.object))
        }
    }

    /// Where this release's `DeviceStats` has its `Tail`.
    pub fn tail_offset(&self, device: Device) -> Option<usize> {
        static OFFSET: OnceCell<Option<usize>> = OnceCell::new();
        // Reading may throw, so it stays outside the cell's initialiser.
        *OFFSET.get().unwrap_or_else(|| {
            let offset = self.stats(device).tail_offset;
            OFFSET.get_or_init(|| offset)
        })
    }

    pub fn stats(&self, device: Device) -> DeviceStats {
        // SAFETY: `write_stats` is the call that `read` asks for.
        unsafe { DeviceStats::read(|stats| self.write_stats(device, stats)) }
    }
}

/// Where a library lies in memory.
#[derive(Default)]
struct Image {
    readable: Vec<Range<usize>>,
    /// The parts that start as zeros, which is where objects with constructors are.
    variables: Vec<Range<usize>>,
}

impl Image {
    fn of_libc10_cuda() -> Self {
        unsafe extern "C" fn visit(object: *mut libc::dl_phdr_info, _: usize, image: *mut c_void) -> c_int {
            // SAFETY: the loader describes a loaded object, and hands back our own `Image`.
            let (object, image) = unsafe { (&*object, &mut *image.cast::<Image>()) };
            // SAFETY: its name and program headers stay mapped.
            let (path, headers) = unsafe {
                (
                    CStr::from_ptr(object.dlpi_name),
                    slice::from_raw_parts(object.dlpi_phdr, object.dlpi_phnum.into()),
                )
            };
            if !path.to_bytes().ends_with(LIBC10_CUDA.to_bytes()) {
                return 0;
            }
            let loaded = headers.iter().filter(|header| header.p_type == libc::PT_LOAD);
            for header in loaded.filter(|header| header.p_flags & libc::PF_R != 0) {
                let start = (object.dlpi_addr + header.p_vaddr) as usize;
                let end = start + header.p_memsz as usize;
                image.readable.push(start..end);
                image.variables.push(start + header.p_filesz as usize..end);
            }
            1
        }

        let mut image = Self::default();
        // SAFETY: `image` outlives the call, and `visit` expects its type.
        unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut image).cast()) };
        image
    }

    fn holds(&self, address: usize, bytes: usize) -> bool {
        self.readable.iter().any(|range| range.contains(&address) && bytes <= range.end - address)
    }

    fn word(&self, address: usize) -> Option<usize> {
        let valid = address.is_multiple_of(size_of::<usize>()) && self.holds(address, size_of::<usize>());
        // SAFETY: the word is aligned and mapped. Another thread may change it, hence volatile.
        valid.then(|| unsafe { (address as *const usize).read_volatile() })
    }

    /// Whether a C++ object of the named type starts at `address`.
    fn has_type(&self, address: usize, expected: &CStr) -> bool {
        let name = || {
            let methods = self.word(address)?;
            let type_info = self.word(methods.checked_sub(size_of::<usize>())?)?;
            self.word(type_info.checked_add(size_of::<usize>())?)
        };
        let expected = expected.to_bytes_with_nul();
        name().is_some_and(|name| {
            // SAFETY: `holds` found these bytes mapped.
            self.holds(name, expected.len())
                && unsafe { slice::from_raw_parts(name as *const u8, expected.len()) } == expected
        })
    }
}
