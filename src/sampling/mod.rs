//! Samples what native libraries allocate, by Python stack, while memory rises that nothing accounts for.
//!
//! [`calls`] stands in for `malloc` and its kin, [`table`] keeps the sampled blocks that are still live,
//! and this file puts the hooks in and takes them out. A slot is only ever changed between the function
//! that the process uses and its hook, so a library that has an allocator of its own is left alone.

mod calls;
mod table;

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;

use serde::Serialize;

use self::calls::{FUNCTIONS, IS_ON, Kind, REAL};
use crate::process::elf;
use crate::process::hooks::{self, Permit, Unhooked};
use crate::process::linker::{self, Import};
use crate::process::sync::in_forked_child;
use crate::types::SiteId;

/// The ledger has the blocks of the first two. The last allocates while it swaps Python's stacks.
const UNSAMPLED: [&str; 3] = ["libc10.so", "_multiarray_umath", "_greenlet"];

/// What one stack has allocated through one library since the sampling began, and has not freed.
#[derive(Serialize)]
pub struct Survivors {
    pub site: SiteId,
    pub library: String,
    /// An estimate.
    pub bytes: u64,
}

#[derive(Serialize)]
pub struct Reading {
    /// Whether the sampling began with this reading, so that no earlier one compares with it.
    pub is_first: bool,
    pub survivors: Vec<Survivors>,
}

/// Begins to sample, or goes on. Only one thread at a time may call this or [`stop`].
pub fn read(files: &[elf::File]) -> Result<Reading, Unhooked> {
    extern "C" fn switch_off() {
        IS_ON.store(false, Ordering::Relaxed);
    }
    in_forked_child(&hooks::SAMPLING_AT_FORK, switch_off);
    let could_miss_frees = hooks::NATIVE_ALLOCATIONS.apply(hook).inspect_err(|_| stop())?;
    // A library has been loaded or bound since the last reading, and may have freed any of the blocks.
    let is_first = could_miss_frees || !IS_ON.load(Ordering::Relaxed);
    if is_first {
        table::clear();
        IS_ON.store(true, Ordering::Release);
    }
    let mut totals = BTreeMap::new();
    for sample in table::samples() {
        if let Some(file) = files.iter().position(|file| file.addresses.contains(&sample.caller)) {
            *totals.entry((sample.site.0, file)).or_default() += sample.weight();
        }
    }
    let survivors = |((site, file), bytes): ((u32, usize), u64)| Survivors {
        site: SiteId(site),
        library: files[file].path.to_string_lossy().into_owned(),
        bytes,
    };
    Ok(Reading { is_first, survivors: totals.into_iter().map(survivors).collect() })
}

/// Takes the hooks out. A library that has kept a hook's address can go on calling it.
pub fn stop() {
    IS_ON.store(false, Ordering::Relaxed);
    if !elf::can_be_listed() {
        return;
    }
    let _ = hooks::NATIVE_ALLOCATIONS.apply(|permit| {
        linker::exchange_imports(permit, &FUNCTIONS.map(|function| function.symbol), |imports| {
            let published = FUNCTIONS.map(|function| published(function.symbol));
            let original = |import: &Import| {
                let index = index_of(import);
                let is_hooked = FUNCTIONS[index].hooks().contains(&import.target());
                let is_stub = import.file.contains(&published[index]);
                is_hooked
                    .then(|| if is_stub { REAL[index].load(Ordering::Relaxed) } else { published[index] })
            };
            imports.iter().map(original).collect()
        })
    });
    hooks::NATIVE_ALLOCATIONS.removed();
}

/// The ledger has this block, so it must not be counted here too.
#[inline]
pub fn disown(address: usize) {
    if IS_ON.load(Ordering::Relaxed) {
        table::remove(address);
    }
}

/// Hooks every slot that is not hooked yet. Returns whether one of those frees.
fn hook(permit: &Permit) -> Result<bool, Unhooked> {
    let mut frees = false;
    linker::exchange_imports(permit, &FUNCTIONS.map(|function| function.symbol), |imports| {
        let published = FUNCTIONS.map(|function| published(function.symbol));
        for (index, &address) in published.iter().enumerate() {
            let real = behind_stub(address, imports.iter().filter(|import| index_of(import) == index));
            let _ = REAL[index].compare_exchange(0, real, Ordering::Release, Ordering::Relaxed);
        }
        let interpreter = linker::find_global(c"Py_IsInitialized").map_or(0, |found| found.addr().get());
        let mut replacement = |import: &Import| {
            let (index, target) = (index_of(import), import.target());
            let (function, real) = (&FUNCTIONS[index], REAL[index].load(Ordering::Relaxed));
            // A slot that is still to be bound is left for a later reading. Nothing has been called through it.
            if real == 0
                || ![real, published[index]].contains(&target)
                || import.file.contains(&(hook as *const ()).addr())
            {
                return None;
            }
            // The C++ library's `new` calls `malloc`, and that would be a second sample of one block.
            let is_allocator = REAL.iter().any(|real| import.file.contains(&real.load(Ordering::Relaxed)));
            let is_sampled = (!is_allocator || function.kind == Kind::New)
                && !import.file.contains(&interpreter)
                && !UNSAMPLED.iter().any(|name| import.file_name().starts_with(name.as_bytes()));
            let [sampling, following] = function.hooks();
            let can_free = matches!(function.kind, Kind::Free | Kind::Resize);
            frees |= can_free;
            if is_sampled { Some(sampling) } else { can_free.then_some(following) }
        };
        imports.iter().map(&mut replacement).collect()
    })?;
    Ok(frees)
}

fn published(symbol: &std::ffi::CStr) -> usize {
    linker::find_global(symbol).map_or(0, |found| found.addr().get())
}

/// A program that is not position-independent publishes a stub of its own as a function's address.
fn behind_stub<'a>(address: usize, imports: impl Iterator<Item = &'a Import>) -> usize {
    let mut own = imports.filter(|import| import.file_name().is_empty() && import.file.contains(&address));
    own.find(|import| !import.file.contains(&import.target())).map_or(address, Import::target)
}

fn index_of(import: &Import) -> usize {
    FUNCTIONS.iter().position(|function| function.symbol == import.symbol).expect("only these are asked for")
}
