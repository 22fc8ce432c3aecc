//! Starting attribution, and asking about hooks and sites.

use std::collections::BTreeMap;
use std::ffi::c_char;

use super::guard::{Question, guarded, json};
use crate::cpython::heap::extensions;
use crate::process::{elf, hooks};
use crate::report;
use crate::sampling;
use crate::sites::{self, backward};
use crate::torch::{autograd, host, sparse};
use crate::types::SiteId;

/// Maps each part's name to why it is off, or to null.
///
/// # Safety
/// Python code calls this, through ctypes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn caulk_private_start_attribution() -> *mut c_char {
    json(|| {
        // Fixes the report folder before the job can change directory.
        report::identity();
        // SAFETY: as the caller promises.
        let stacks = unsafe { sites::python::start() };
        let parts = [
            ("backward", autograd::install()),
            ("host", host::watch_tensors()),
            ("shared", host::watch_shared_memory()),
            ("pinned", host::watch_pinned_memory()),
            ("numpy", host::watch_numpy()),
        ];
        let mut reasons =
            BTreeMap::from(parts.map(|(part, result)| (part, result.err().map(|why| why.to_string()))));
        reasons.insert("sites", stacks.err().map(|why| why.to_string()));
        reasons
    })
}

/// Returns JSON: every patch that the library can make, with its state.
#[unsafe(no_mangle)]
pub extern "C" fn caulk_private_hooks() -> *mut c_char {
    json(hooks::declared)
}

#[unsafe(no_mangle)]
pub extern "C" fn caulk_private_current_site() -> u32 {
    guarded(SiteId::UNKNOWN, sites::current).0
}

#[unsafe(no_mangle)]
pub extern "C" fn caulk_private_sites(ids: Question) -> *mut c_char {
    let describe = |ids: Vec<u32>| ids.into_iter().map(SiteId).map(sites::describe).collect::<Vec<_>>();
    ids.answer(describe)
}

#[unsafe(no_mangle)]
pub extern "C" fn caulk_private_node_lines(numbers: Question) -> *mut c_char {
    let thread = autograd::position().thread;
    let line = |number| Some(sites::describe(backward::site_of(backward::Node { thread, number })?).line);
    numbers.answer(|numbers: Vec<u64>| numbers.into_iter().map(line).collect::<Vec<_>>())
}

/// Begins to sample native allocations, or goes on. Returns JSON: the survivors, or null if it cannot.
#[unsafe(no_mangle)]
pub extern "C" fn caulk_private_sampling_read() -> *mut c_char {
    json(|| {
        let files = elf::can_be_listed().then(elf::files)?;
        let reading = sampling::read(&files).ok();
        // A walk follows, which cannot list them with the GIL.
        extensions::note_libraries(files);
        reading
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn caulk_private_sampling_stop() {
    guarded((), sampling::stop);
}

/// Whether the tensor with this `_cdata` is sparse, and may have an index many times.
#[unsafe(no_mangle)]
pub extern "C" fn caulk_private_is_uncoalesced(tensor: usize) -> bool {
    guarded(false, || sparse::is_uncoalesced(tensor))
}

/// Returns JSON: where the indices and values of a sparse tensor begin, given its `_cdata`.
#[unsafe(no_mangle)]
pub extern "C" fn caulk_private_sparse_parts(tensor: usize) -> *mut c_char {
    json(|| sparse::parts(tensor))
}
