//! Holds, and the walk of the Python heap, for `caulk._native.heap`.
//!
//! Every function of the walk needs the GIL of a supported CPython, with its collector off.

use std::ffi::{CStr, c_char, c_int};
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use super::guard::guarded;
use crate::cpython::api::Raw;
use crate::cpython::gil::Switching;
use crate::cpython::heap::{self, Heap, Link, Object, Origin, Progress, Walk};
use crate::cpython::threshold;
use crate::process::hooks;
use crate::sites;

const FAILED: c_int = -1;

/// What the next two functions need, or null. `interval` is `sys.getswitchinterval()` in microseconds.
///
/// # Safety
/// See the module.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn caulk_private_gil_find(interval: u64) -> Option<Box<Switching>> {
    // SAFETY: the caller holds the GIL.
    let find = |_: &_| unsafe { Switching::find(interval) }.ok_or("the GIL's state was not found");
    guarded(None, || hooks::HOLD.apply(find).ok().map(Box::new))
}

/// # Safety
/// See [`threshold::take_over`].
#[unsafe(no_mangle)]
pub unsafe extern "C" fn caulk_private_collector_take_over(
    module: Raw,
    header_bytes: usize,
    is_free_threaded: bool,
) -> bool {
    // SAFETY: as the caller promises.
    guarded(None, || unsafe { threshold::take_over(module, header_bytes, is_free_threaded) }).is_some()
}

/// False in an analysis, where the collector is paused already.
static HOLD_HAS_PAUSED: AtomicBool = AtomicBool::new(false);

/// # Safety
/// This thread has the GIL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn caulk_private_gil_try_hold(switching: &mut Switching, longest_seconds: u32) -> bool {
    let has_begun = switching.try_hold(Duration::from_secs(longest_seconds.into()));
    // SAFETY: the caller holds the GIL.
    HOLD_HAS_PAUSED.store(has_begun && unsafe { threshold::pause() }, Ordering::Relaxed);
    has_begun
}

/// # Safety
/// This thread has the GIL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn caulk_private_gil_release(switching: &mut Switching) {
    if HOLD_HAS_PAUSED.swap(false, Ordering::Relaxed) {
        // SAFETY: the caller holds the GIL.
        unsafe { threshold::resume() };
    }
    switching.release();
}

/// # Safety
/// `file` is a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn caulk_private_is_user_file(file: *const c_char) -> bool {
    // SAFETY: as the caller promises.
    guarded(false, || sites::is_user_file(&unsafe { CStr::from_ptr(file) }.to_string_lossy()))
}

/// Begins a search that enters the objects in the list `fences` only as roots. Null if there is no Python.
///
/// # Safety
/// See the module.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn caulk_private_heap_open(fences: Object<'_>) -> *mut Progress {
    guarded(ptr::null_mut(), || {
        // SAFETY: the caller holds the GIL.
        let Some(python) = (unsafe { Heap::get() }) else { return ptr::null_mut() };
        let mut progress = Box::<Progress>::default();
        python.items(fences).into_iter().for_each(|fence| progress.fence(fence));
        Box::into_raw(progress)
    })
}

/// # Safety
/// `progress` came from [`caulk_private_heap_open`], and is not used again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn caulk_private_heap_close(progress: *mut Progress) {
    // SAFETY: the caller returns the box.
    drop(unsafe { Box::from_raw(progress) });
}

/// Walks from each list of roots in the list `tiers` in turn. The rest is as in [`run`].
///
/// # Safety
/// See the module.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn caulk_private_heap_walk<'py>(
    progress: &mut Progress,
    targets: Object<'py>,
    seconds: f64,
    found: Object<'py>,
    tiers: Object<'py>,
) -> c_int {
    let visit = |python: &Heap<'py>, walk: &mut Walk<'_, 'py>| walk.visit_tiers(&lists(python, tiers));
    // SAFETY: the caller holds the GIL.
    unsafe { run(progress, targets, seconds, found, visit) }
}

/// One slice of a survey, with the roots as they are now. Returns 1 if it was the last, and otherwise 0.
///
/// # Safety
/// See the module.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn caulk_private_heap_survey<'py>(
    progress: &mut Progress,
    targets: Object<'py>,
    seconds: f64,
    tiers: Object<'py>,
) -> c_int {
    let attempt = || {
        // SAFETY: the caller holds the GIL.
        let python = unsafe { Heap::get() }?;
        let walk = Walk::new(&python, progress, python.items(targets), budget(seconds));
        Some(walk.survey(&lists(&python, tiers)).into())
    };
    guarded(None, attempt).unwrap_or(FAILED)
}

/// This one needs no GIL.
#[unsafe(no_mangle)]
pub extern "C" fn caulk_private_heap_end_survey(progress: &mut Progress) {
    guarded((), || progress.end_survey());
}

fn lists<'py>(python: &Heap<'py>, lists: Object<'py>) -> Vec<Vec<Object<'py>>> {
    python.items(lists).into_iter().map(|list| python.items(list)).collect()
}

fn budget(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds.max(0.0)).unwrap_or(Duration::MAX)
}

/// Walks from what earlier walks did not reach.
///
/// # Safety
/// See the module.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn caulk_private_heap_orphans<'py>(
    progress: &mut Progress,
    targets: Object<'py>,
    seconds: f64,
    found: Object<'py>,
) -> c_int {
    // SAFETY: the caller holds the GIL.
    unsafe { run(progress, targets, seconds, found, |_, walk| walk.visit_orphans()) }
}

/// Appends each link's object to the list `found`, and then a `bytes` with a [`row`] for each.
/// Returns 1 if the walk was complete, and 0 if it was cut short.
///
/// # Safety
/// See the module.
unsafe fn run<'py>(
    progress: &mut Progress,
    targets: Object<'py>,
    seconds: f64,
    found: Object<'py>,
    visit: impl FnOnce(&Heap<'py>, &mut Walk<'_, 'py>),
) -> c_int {
    let attempt = || {
        // SAFETY: the caller holds the GIL.
        let python = unsafe { Heap::get() }?;
        let mut walk = Walk::new(&python, progress, python.items(targets), budget(seconds));
        visit(&python, &mut walk);
        let (links, complete) = walk.finish()?;
        for &(object, link) in &links {
            // An unfinished tuple has null slots, and `tuple(generator)` fails if anyone else refers to it.
            if matches!(link.origin, Origin::Unnamed) && object.is_lone_tuple() {
                python.append_empty_list(found)?;
            } else {
                python.append(found, object)?;
            }
        }
        python.append_words(found, &links.iter().flat_map(|(_, link)| row(link)).collect::<Vec<_>>())?;
        Some(complete.into())
    };
    guarded(None, attempt).unwrap_or(FAILED)
}

/// Parent, root, target, children, objects and bytes.
fn row(link: &Link) -> [i64; 6] {
    const NONE: i64 = -1;
    const UNNAMED: i64 = -2;
    const GARBAGE: i64 = -3;
    let (parent, root) = match link.origin {
        Origin::Parent(parent) => (parent.into(), NONE),
        Origin::Root(root) => (NONE, root.into()),
        Origin::Unnamed => (NONE, UNNAMED),
        Origin::Garbage => (NONE, GARBAGE),
    };
    let target = link.target.map_or(NONE, i64::from);
    [parent, root, target, link.children.into(), link.objects.into(), link.bytes as i64]
}

/// Appends the frame's `count` variables to the list `values`, with `unbound` for each that has no value.
///
/// # Safety
/// See the module, and [`heap::slots`].
#[unsafe(no_mangle)]
pub unsafe extern "C" fn caulk_private_frame_slots<'py>(
    frame: Object<'py>,
    minor_version: u32,
    count: usize,
    unbound: Object<'py>,
    values: Object<'py>,
) -> c_int {
    let attempt = || {
        // SAFETY: the caller holds the GIL, and vouches for the frame.
        let (python, slots) = unsafe { (Heap::get()?, heap::slots(frame, minor_version, count)?) };
        slots.into_iter().try_for_each(|slot| python.append(values, slot.unwrap_or(unbound)))
    };
    guarded(None, attempt).map_or(FAILED, |()| 0)
}
