//! Catches the next store into a container in the act, with its stack.
//!
//! A native trace function looks at each container between any two lines, on every thread. It runs no
//! Python code and keeps nothing alive: each look follows a [`route`] from a weak reference or a running
//! frame, so no address is read that the job's own references have not just led to.
//!
//! Tracing slows Python, so it goes in bursts. Between them the watch looks once in each optimizer step,
//! and so learns which step is worth tracing.
//!
//! Everything here needs the GIL, and so is never used on a free-threaded build.

mod route;
mod slot;
mod target;
mod watch;

use std::ffi::c_int;
use std::panic::catch_unwind;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

pub use watch::{Outcome, Plan};

use self::slot::{HAS_SPARED, Slots};
use self::watch::{Event, Watch};
use super::api::{Api, Raw};
use super::gil::Switches;
use super::heap::{Heap, Object};
use super::threads::is_analysing;

/// It is locked only with the GIL, and nothing under it releases that. So a fork finds it open.
static WATCH: Mutex<Option<Watch>> = Mutex::new(None);
static IS_ON: AtomicBool = AtomicBool::new(false);

/// Replaces any watch that is on. False if this interpreter cannot be watched.
///
/// # Safety
/// This thread has the GIL, and the plan's anchors are weak references.
pub unsafe fn begin(plan: Plan, switches: Switches) -> bool {
    // SAFETY: as the caller promises.
    unsafe {
        end(None);
        let (Some(slots), Some(python)) = (Slots::get(), Heap::get()) else { return false };
        let watch = Watch::new(&python, slots, plan, switches);
        let Ok(mut place) = WATCH.try_lock() else { return false };
        *place = Some(watch);
        drop(place);
        IS_ON.store(true, Ordering::Relaxed);
        advance(|_, _| true, |_| false);
    }
    true
}

/// Ends the watch, and gives what it saw. The new entries that are still there go into the list `kept`.
///
/// # Safety
/// This thread has the GIL.
pub unsafe fn end(kept: Option<Object<'_>>) -> Option<Outcome> {
    if !IS_ON.swap(false, Ordering::Relaxed) {
        return None;
    }
    HAS_SPARED.store(false, Ordering::Relaxed);
    let watch = WATCH.try_lock().ok()?.take()?;
    // SAFETY: as the caller promises.
    unsafe {
        Slots::get()?.leave_all();
        Some(watch.finish(&Heap::get()?, kept))
    }
}

/// An optimizer has stepped.
///
/// # Safety
/// This thread has the GIL.
#[inline]
pub unsafe fn stepped() {
    if IS_ON.load(Ordering::Relaxed) {
        // SAFETY: as the caller promises.
        unsafe { advance(Watch::stepped, |_| false) };
    }
}

/// A model is called, so a thread that was spared while it loaded the batch may be traced again.
///
/// # Safety
/// This thread has the GIL.
#[inline]
pub unsafe fn called() {
    if HAS_SPARED.load(Ordering::Relaxed) {
        // SAFETY: as the caller promises.
        unsafe { advance(|_, _| true, |_| false) };
    }
}

/// Runs `step`, and if that says so, takes or leaves the threads' slots as the watch now needs, unless
/// `is_interrupted`. Returns whether it is tracing.
///
/// # Safety
/// This thread has the GIL.
unsafe fn advance(
    step: impl FnOnce(&mut Watch, &Heap<'_>) -> bool,
    is_interrupted: impl FnOnce(&Slots) -> bool,
) -> bool {
    // SAFETY: as the caller promises. Nothing that the watch does can start the collector.
    let Some((slots, python)) = (unsafe { Slots::get().zip(Heap::get()) }) else { return false };
    let with_watch = |body: &mut dyn FnMut(&mut Watch)| WATCH.try_lock().ok()?.as_mut().map(body);
    let (mut step, mut news, mut is_tracing) = (Some(step), None, false);
    with_watch(&mut |watch| {
        news = step.take().is_some_and(|step| step(watch, &python)).then(|| watch.switches());
        is_tracing = watch.is_tracing();
    });
    // From 3.12 these call the job's audit hooks, so the lock is not held.
    let Some(switches) = news.filter(|_| !is_interrupted(slots)) else { return is_tracing };
    slots.undisturbed(switches, || {
        if HAS_SPARED.swap(false, Ordering::Relaxed) {
            with_watch(&mut Watch::forget_gap);
        }
        let has_taken = is_tracing && slots.take_all();
        if !has_taken {
            with_watch(&mut Watch::rest);
            slots.leave_all();
        }
        has_taken
    })
}

/// An exception from one of the job's signal handlers goes on to the job.
extern "C" fn trace(_: Raw, _: Raw, what: c_int, _: Raw) -> c_int {
    let has_raised = catch_unwind(|| {
        // Not where an extension runs a state other than its thread's first, whose frames would be read.
        if is_analysing() || !Api::get().is_some_and(Api::has_gil) {
            return false;
        }
        let mut has_raised = false;
        let mut is_interrupted = |slots: &Slots| {
            has_raised = has_raised || slots.is_interrupted();
            has_raised
        };
        // SAFETY: the interpreter calls this with the GIL, on the thread that the event is of.
        unsafe {
            if !advance(|watch, python| watch.traced(python, Event::of(what)), &mut is_interrupted) {
                Slots::get().filter(|slots| !is_interrupted(slots)).inspect(|slots| slots.leave_own());
            } else {
                Slots::get().inspect(|slots| slots.spare_if_fragile());
            }
        }
        has_raised
    });
    -c_int::from(has_raised.unwrap_or(false))
}
