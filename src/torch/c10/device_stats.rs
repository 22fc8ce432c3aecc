//! `c10::CachingDeviceAllocator::DeviceStats`, whose middle has changed between releases.
//!
//! ```text
//! | Head | a hash map (from 2.13) | Tail | one or two counters that we leave alone |
//! ```

use std::ffi::c_void;

use super::standard::caulk_shim_delete;

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Stat {
    pub current: i64,
    pub peak: i64,
    pub allocated: i64,
    pub freed: i64,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct StatArray {
    pub all: Stat,
    pub small: Stat,
    pub large: Stat,
}

/// The fields that every release starts with.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Head {
    pub allocation: StatArray,
    pub segment: StatArray,
    pub active: StatArray,
    pub inactive_split: StatArray,
    pub allocated_bytes: StatArray,
    pub reserved_bytes: StatArray,
}

#[repr(C)]
pub struct Tail {
    pub active_bytes: StatArray,
    pub inactive_split_bytes: StatArray,
    pub requested_bytes: StatArray,
    pub num_alloc_retries: i64,
    pub num_ooms: i64,
    pub oversize_allocations: Stat,
    pub oversize_segments: Stat,
    pub num_sync_all_streams: i64,
    pub num_device_alloc: i64,
    pub num_device_free: i64,
}

const HEAD_WORDS: usize = size_of::<Head>() / 8;
const TAIL_WORDS: usize = size_of::<Tail>() / 8;
const MAP_WORDS: usize = 4;

/// What we keep of a reading of PyTorch's allocator.
pub struct DeviceStats {
    pub head: Head,
    /// The word at which the [`Tail`] starts, unless the struct has a size that no known release has.
    pub tail_offset: Option<usize>,
}

impl DeviceStats {
    /// # Safety
    /// `write` constructs torch's `DeviceStats` at the pointer that it is given.
    pub unsafe fn read(write: impl FnOnce(*mut i64)) -> Self {
        // The struct's size shows in how much of a roomy buffer is overwritten.
        const UNWRITTEN: i64 = 0x5a5a_5a5a_5a5a_5a5a;
        let mut words = [UNWRITTEN; 1024];
        write(words.as_mut_ptr());
        let size = words.iter().rposition(|&word| word != UNWRITTEN).map_or(0, |last| last + 1);
        let tail_offset = match size.checked_sub(HEAD_WORDS + TAIL_WORDS) {
            Some(1 | 2) => Some(HEAD_WORDS),
            Some(extra) if extra == MAP_WORDS + 2 => {
                // SAFETY: the map's first word owns its table, whose entries need no destructor.
                unsafe { caulk_shim_delete(words[HEAD_WORDS] as *mut c_void) };
                Some(HEAD_WORDS + MAP_WORDS)
            }
            _ => None,
        };
        // SAFETY: the buffer is larger than a `Head`, which is all integers.
        Self { head: unsafe { words.as_ptr().cast::<Head>().read() }, tail_offset }
    }
}
