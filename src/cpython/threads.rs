//! Takes and gives up the GIL: for the analysis's thread, and for a thread of the job's that waits.

use std::cell::Cell;
use std::mem::{self, ManuallyDrop};
use std::thread;

use super::api::{Api, Gil, Raw};
use super::threshold;

/// A Python function with no arguments, as ctypes wraps it.
pub type Callback = extern "C-unwind" fn();

/// What the Python package lends for an analysis.
pub struct Analyser {
    pub analyse: Callback,
    /// What must be done on the analysis's thread while it lacks the GIL.
    pub prepare: fn(),
}

thread_local! {
    static IS_ANALYSING: Cell<bool> = const { Cell::new(false) };
}

pub fn is_analysing() -> bool {
    IS_ANALYSING.get()
}

impl Analyser {
    /// Analyses on this thread, which Python does not know.
    ///
    /// The collector is paused meanwhile, or the job's finalizers would run here.
    pub fn run(&self) {
        (self.prepare)();
        with_gil(|gil| {
            IS_ANALYSING.set(true);
            pause_collector(gil);
            (self.analyse)();
            resume_collector(gil);
            IS_ANALYSING.set(false);
        });
    }

    /// Within [`Self::run`]: gives the job its interpreter back while `wait` runs.
    pub fn rest<T>(&self, wait: impl FnOnce() -> T) -> T {
        let Some(api) = Api::get().filter(|_| is_analysing()) else { return wait() };
        // SAFETY: the interpreter is running, as in `run`.
        let gil = unsafe { Gil::take(api) };
        resume_collector(&gil);
        let result = without_gil(wait);
        pause_collector(&gil);
        result
    }
}

fn pause_collector(_: &Gil) {
    // SAFETY: the GIL is held.
    unsafe { threshold::pause_for_analysis() }
}

fn resume_collector(_: &Gil) {
    // SAFETY: the GIL is held.
    unsafe { threshold::resume() }
}

/// For the analysis's thread, and for one that it waits for.
pub fn with_gil(body: impl FnOnce(&Gil)) {
    let Some(api) = Api::get() else { return };
    outliving_python(|| {
        // SAFETY: exit waits for the analysis, and this thread holds no lock.
        let gil = ManuallyDrop::new(unsafe { Gil::take(api) });
        gil.hide_from_tracers();
        body(&gil);
        drop(ManuallyDrop::into_inner(gil));
    });
}

/// Runs `body` without the GIL, whether this thread had it or not.
pub fn without_gil<T>(body: impl FnOnce() -> T) -> T {
    let Some(api) = Api::get().filter(|api| api.has_gil()) else { return body() };
    struct Detached(&'static Api, Raw);
    impl Drop for Detached {
        fn drop(&mut self) {
            // SAFETY: this undoes the call below, on the same thread.
            outliving_python(|| unsafe { (self.0.attach_thread)(self.1) });
        }
    }
    // SAFETY: this thread has the GIL.
    let _detached = Detached(api, unsafe { (api.detach_thread)() });
    body()
}

/// Until 3.13.8, a thread that asks a finalised interpreter for the GIL is unwound by `pthread_exit`, which
/// aborts the process if it reaches a Rust frame that catches. This stops the thread instead, as later
/// versions do.
fn outliving_python(body: impl FnOnce()) {
    struct Stop;
    impl Drop for Stop {
        fn drop(&mut self) {
            loop {
                thread::park();
            }
        }
    }
    let stop = Stop;
    body();
    mem::forget(stop);
}
