//! The virtual methods of PyTorch's CUDA allocators in each release, and which release this is.
//!
//! Slot numbers move in most releases, so the rest of caulk names a method and asks [`Slots`]. A torch
//! is known when its pluggable allocator's virtual table has one release's length, and each method
//! that the class exports stands in that release's place with that release's signature.

use std::ffi::{CStr, CString, c_int, c_void};
use std::mem::MaybeUninit;
use std::ops::RangeInclusive;
use std::{ptr, slice};

use super::{LIBTORCH_CUDA, Unsupported, symbol};

const CLASS: &str = "5torch4cuda22CUDAPluggableAllocator22CUDAPluggableAllocator";
const TABLE: &CStr = c"_ZTVN5torch4cuda22CUDAPluggableAllocator22CUDAPluggableAllocatorE";

/// The words before a virtual table's first method: the offset to the top, and the type.
pub const HEADER_WORDS: usize = 2;

/// Minor versions of torch 2.
const ALL: RangeInclusive<u8> = 8..=NEWEST;
const NEWEST: u8 = 16;

struct Method {
    name: &'static str,
    releases: RangeInclusive<u8>,
    /// How the mangled name ends, if the pluggable class exports the method.
    signature: Option<&'static str>,
}

const fn exported(name: &'static str, releases: RangeInclusive<u8>, signature: &'static str) -> Method {
    Method { name, releases, signature: Some(signature) }
}

/// A method that is inline, inherited or hooked by caulk, so that only its place identifies it.
const fn unnamed(name: &'static str, releases: RangeInclusive<u8>) -> Method {
    Method { name, releases, signature: None }
}

/// In the order of declaration in `Allocator`, `DeviceAllocator` and `CUDAAllocator`.
#[rustfmt::skip]
const METHODS: &[Method] = &[
    unnamed("destructor", ALL),
    unnamed("deleting destructor", ALL),
    exported("allocate", ALL, "Em"),
    unnamed("is_simple_data_ptr", ALL),
    exported("raw_deleter", ALL, "Ev"),
    exported("copy_data", ALL, "EPvPKvm"),
    unnamed("allocation_stream_info", 16..=NEWEST),
    unnamed("initialized", 9..=NEWEST),
    exported("emptyCache", 9..=NEWEST, "ESt4pairIyyE"),
    unnamed("generic recordStream", 9..=NEWEST),
    exported("getDeviceStats", 9..=NEWEST, "Ea"),
    exported("resetAccumulatedStats", 9..=NEWEST, "Ea"),
    exported("resetPeakStats", 9..=NEWEST, "Ea"),
    unnamed("getMemoryInfo", 10..=NEWEST),
    exported("raw_alloc", ALL, "Em"),
    exported("raw_alloc_with_stream", ALL, "EmP11CUstream_st"),
    exported("raw_delete", ALL, "EPv"),
    unnamed("init", ALL),
    unnamed("initialized", 8..=8),
    exported("getMemoryFraction", ALL, "Ea"),
    exported("setMemoryFraction", ALL, "Eda"),
    exported("emptyCache", 8..=8, "ESt4pairIyyE"),
    exported("getExpandableSegmentSizes", 10..=NEWEST, "Ea"),
    unnamed("enable", ALL),
    unnamed("isEnabled", ALL),
    exported("cacheInfo", ALL, "EaPm"),
    exported("getBaseAllocation", ALL, "EPvPm"),
    exported("recordStream", ALL, "ERKN3c107DataPtrENS3_4cuda10CUDAStreamE"),
    exported("getDeviceStats", 8..=8, "Ea"),
    exported("resetAccumulatedStats", 8..=8, "Ea"),
    exported("resetPeakStats", 8..=8, "Ea"),
    exported("snapshot", 8..=10, "ESt4pairIyyE"),
    exported("snapshot", 11..=NEWEST, "ESt4pairIyyEb"),
    exported("beginAllocateToPool", ALL, "EaSt4pairIyyESt8functionIFbP11CUstream_stEE"),
    exported("endAllocateToPool", ALL, "EaSt4pairIyyE"),
    unnamed("markCaptureBegin", 13..=NEWEST),
    unnamed("markCaptureEnd", 13..=NEWEST),
    unnamed("isCaptureContext", 16..=NEWEST),
    exported("releasePool", ALL, "EaSt4pairIyyE"),
    unnamed("getPoolUseCount", ALL),
    unnamed("createOrIncrefPool", ALL),
    unnamed("setUseOnOOM", ALL),
    unnamed("setNoSplit", 10..=NEWEST),
    unnamed("checkPoolLiveAllocations", ALL),
    exported("shareIpcHandle", ALL, "EPv"),
    exported("getIpcDevPtr", ALL, "ENSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE"),
    unnamed("isHistoryEnabled", ALL),
    unnamed("getContextForPointer", 12..=NEWEST),
    exported("recordHistory", 8..=10,
        "EbPFSt10shared_ptrIN3c1015GatheredContextEEvEmNS4_4cuda20CUDACachingAllocator13RecordContextEb"),
    exported("recordHistory", 11..=NEWEST,
        "EbPFSt10shared_ptrIN3c1015GatheredContextEEvEmNS4_22CachingDeviceAllocator13RecordContextEb\
         RKSt6vectorINSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEESaISH_EE"),
    unnamed("recordAnnotation", ALL),
    unnamed("pushCompileContext", ALL),
    unnamed("popCompileContext", ALL),
    unnamed("supportsUserMetadata", 14..=NEWEST),
    unnamed("setUserMetadata", 10..=NEWEST),
    unnamed("getUserMetadata", 10..=NEWEST),
    unnamed("annotateMemory", 14..=NEWEST),
    exported("attachOutOfMemoryObserver", ALL, "ESt8functionIFvlmmmEE"),
    exported("attachOomRejectionObserver", 12..=NEWEST, "ESt8functionIFvlmmmEE"),
    exported("attachAllocatorTraceTracker", 8..=10,
        "ESt8functionIFvRKN3c104cuda20CUDACachingAllocator10TraceEntryEEE"),
    exported("attachAllocatorTraceTracker", 11..=NEWEST,
        "ESt8functionIFvRKN3c1022CachingDeviceAllocator10TraceEntryEEE"),
    exported("enablePeerAccess", ALL, "Eaa"),
    exported("memcpyAsync", ALL, "EPviPKvimP11CUstream_stb"),
    exported("getCheckpointState", ALL, "EaSt4pairIyyE"),
    exported("setCheckpointPoolState", ALL,
        "EaSt10shared_ptrIN3c104cuda20CUDACachingAllocator14AllocatorStateEE"),
    unnamed("restoreExpandableSegment", 16..=NEWEST),
    unnamed("allocateWithAddress", 13..=NEWEST),
    exported("name", ALL, "B5cxx11Ev"),
];

/// The order of the virtual methods in the loaded torch.
pub struct Slots {
    release: u8,
}

impl Slots {
    pub fn identify(table: &ClassTable) -> Result<Self, Unsupported> {
        Self::matching(table.methods(), exported_address)
    }

    fn matching(
        table: &[usize],
        address_of: impl Fn(&str, &str) -> Option<usize>,
    ) -> Result<Self, Unsupported> {
        let mut complaint = format!("it has {} methods", table.len());
        for slots in
            ALL.map(|release| Self { release }).filter(|slots| slots.methods().count() == table.len())
        {
            let misplaced = slots.methods().zip(table).find(|&(method, &actual)| {
                method.signature.is_some_and(|signature| address_of(method.name, signature) != Some(actual))
            });
            match misplaced {
                Some((method, _)) => complaint = format!("{} has moved or changed", method.name),
                None => return Ok(slots),
            }
        }
        Err(Unsupported::Interface(complaint))
    }

    fn methods(&self) -> impl Iterator<Item = &'static Method> {
        METHODS.iter().filter(|method| method.releases.contains(&self.release))
    }

    /// Whether this is torch 2.`minor` or later. Releases with the same slots count as the oldest of them.
    pub fn is_at_least(&self, minor: u8) -> bool {
        self.release >= minor
    }

    /// The methods' names, in the order of their slots.
    pub fn names(&self) -> impl Iterator<Item = &'static str> {
        self.methods().map(|method| method.name)
    }

    /// A method's slot, if this release has the method.
    pub fn of(&self, name: &str) -> Option<usize> {
        self.names().position(|candidate| candidate == name)
    }
}

/// The address of a method that the pluggable class exports, whether it is `const` or not.
fn exported_address(name: &str, signature: &str) -> Option<usize> {
    ["_ZN", "_ZNK"].into_iter().find_map(|start| {
        let mangled = CString::new(format!("{start}{CLASS}{}{name}{signature}", name.len())).ok()?;
        super::address_of(LIBTORCH_CUDA, &mangled)
    })
}

/// The virtual table that torch's own `CUDAPluggableAllocator` objects share.
pub struct ClassTable {
    start: *mut usize,
    words: usize,
}

impl ClassTable {
    pub fn find() -> Result<Self, Unsupported> {
        const RTLD_DL_SYMENT: c_int = 1;
        // SAFETY: a virtual table is an array of words.
        let start: *mut usize = unsafe { symbol(LIBTORCH_CUDA, TABLE)? };
        let (mut info, mut entry) = (MaybeUninit::uninit(), ptr::null_mut::<c_void>());
        // SAFETY: with this flag, `entry` receives null or the loaded library's record of the symbol.
        let entry = unsafe {
            libc::dladdr1(start.cast(), info.as_mut_ptr(), &mut entry, RTLD_DL_SYMENT);
            entry.cast::<libc::Elf64_Sym>().as_ref()
        };
        let words = entry.map_or(0, |entry| entry.st_size as usize / size_of::<usize>());
        if words <= HEADER_WORDS {
            return Err(Unsupported::Interface("its virtual table has no size".into()));
        }
        Ok(Self { start, words })
    }

    pub fn words(&self) -> &[usize] {
        // SAFETY: the symbol has this size, and torch is never unloaded.
        unsafe { slice::from_raw_parts(self.start, self.words) }
    }

    pub fn methods(&self) -> &[usize] {
        &self.words()[HEADER_WORDS..]
    }

    /// The slot of a method that caulk hooks: by its symbol, which an unknown torch may have too, or
    /// by its place if another copy of caulk has hooked it.
    pub fn slot_to_hook(&self, name: &str, signature: &str) -> Option<*mut usize> {
        let address = exported_address(name, signature)?;
        let slot = self.methods().iter().position(|&method| method == address);
        let slot = slot.or_else(|| Slots::identify(self).ok()?.of(name))?;
        Some(self.start.wrapping_add(HEADER_WORDS + slot))
    }
}

#[cfg(test)]
mod tests {
    use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

    use super::*;

    fn address_of(name: &str, signature: &str) -> Option<usize> {
        Some(BuildHasherDefault::<DefaultHasher>::new().hash_one((name, signature)) as usize)
    }

    fn table_of(release: u8) -> Vec<usize> {
        let address =
            |method: &Method| method.signature.and_then(|signature| address_of(method.name, signature));
        Slots { release }.methods().map(|method| address(method).unwrap_or(0)).collect()
    }

    fn complaint(table: &[usize]) -> String {
        Slots::matching(table, address_of).err().expect("the table is refused").to_string()
    }

    #[test]
    fn each_release_has_as_many_slots_as_its_headers_declare() {
        let counts: Vec<_> = ALL.map(|release| table_of(release).len()).collect();
        assert_eq!(counts, [44, 45, 50, 50, 52, 55, 57, 57, 60]);
    }

    #[test]
    fn each_release_is_recognised_with_its_own_order() {
        for release in ALL {
            let found = Slots::matching(&table_of(release), address_of).unwrap();
            assert!(found.names().eq(Slots { release }.names()), "2.{release}");
        }
    }

    #[test]
    fn an_added_method_is_refused() {
        let mut table = table_of(NEWEST);
        table.push(0);
        assert!(complaint(&table).contains("it has 61 methods"));
    }

    #[test]
    fn a_moved_method_is_refused_by_name() {
        let (mut table, slot) = (table_of(NEWEST), Slots { release: NEWEST }.of("cacheInfo").unwrap());
        table.swap(slot, slot + 1);
        assert!(complaint(&table).contains("cacheInfo has moved or changed"));
    }
}
