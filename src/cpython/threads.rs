//! Takes and gives up the GIL: for the analysis's thread, and for a thread of the job's that waits.

use std::cell::Cell;
use std::ffi::c_long;
use std::mem::{self, ManuallyDrop};
use std::sync::atomic::{AtomicI64, Ordering};
use std::{ptr, thread};

use super::api::{Api, Gil, Raw};

/// A Python function with no arguments, as ctypes wraps it.
pub type Callback = extern "C-unwind" fn();

/// What the Python package lends for an analysis.
pub struct Analyser {
    pub analyse: Callback,
    /// What must be done on the analysis's thread while it lacks the GIL.
    pub prepare: fn(),
    /// The addresses of the functions in `gc`, which are never freed.
    pub get_threshold: usize,
    pub set_threshold: usize,
}

/// A threshold that the collector never reaches, and that no job would choose.
const NEVER: c_long = (1 << 31) - 2;

/// The job's own. It is never [`NEVER`], although the job may read that during an analysis and set it later.
static THRESHOLD: AtomicI64 = AtomicI64::new(700);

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
            self.pause_collector(gil);
            (self.analyse)();
            self.resume_collector(gil);
            IS_ANALYSING.set(false);
        });
    }

    /// Within [`Self::run`]: gives the job its interpreter back while `wait` runs.
    pub fn rest<T>(&self, wait: impl FnOnce() -> T) -> T {
        let Some(api) = Api::get().filter(|_| is_analysing()) else { return wait() };
        // SAFETY: the interpreter is running, as in `run`.
        let gil = unsafe { Gil::take(api) };
        self.resume_collector(&gil);
        let result = without_gil(wait);
        self.pause_collector(&gil);
        result
    }

    /// The switch, `gc.disable()`, is left to the job, whose other threads may read and set it meanwhile.
    fn pause_collector(&self, gil: &Gil) {
        let before = self.replace_threshold(gil, |_| Some(NEVER));
        if before != NEVER {
            THRESHOLD.store(before, Ordering::Relaxed);
        }
    }

    /// A threshold that the job has set meanwhile stands.
    fn resume_collector(&self, gil: &Gil) {
        self.replace_threshold(gil, |now| (now == NEVER).then(|| THRESHOLD.load(Ordering::Relaxed)));
    }

    /// No Python code runs in here, so no other thread sees the collector switched off.
    fn replace_threshold(&self, gil: &Gil, new: impl FnOnce(c_long) -> Option<c_long>) -> c_long {
        let (api, mut thresholds) = (gil.api, [NEVER; 3]);
        let [young, middle, old] = &mut thresholds;
        // SAFETY: the GIL is held, the functions are alive, and each format names the arguments that follow.
        unsafe {
            let was_on = (api.disable_collector)() != 0;
            // In 3.12, any thread runs a collection that another has asked for. This drops the request.
            (api.check_signals)();
            if let Some(read) = gil.own((api.call_with)(self.get_threshold as Raw, ptr::null())) {
                (api.parse_tuple)(read.address() as Raw, c"lll".as_ptr(), &raw mut *young, middle, old);
            }
            if let Some(threshold) = new(*young) {
                gil.own((api.call_with)(self.set_threshold as Raw, c"l".as_ptr(), threshold));
            }
            if was_on {
                (api.enable_collector)();
            }
        }
        *young
    }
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
