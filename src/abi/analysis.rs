//! Parking and the analysis's thread, for `caulk._native.parking`.

use std::ffi::{c_char, c_int};
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use super::guard::{guarded, json};
use crate::allocator::epochs;
use crate::analysis::parking::{self, Arrival, Cause};
use crate::analysis::ticks::{CALLS, ITERATIONS, STEPS, Ticks};
use crate::analysis::{self, watcher};
use crate::cpython::api::{Api, Arguments, Method, Raw};
use crate::cpython::loops::{EPOCH_LOOP, Loop};
use crate::cpython::threads::{Analyser, Callback};
use crate::cpython::{self, stores, threads, threshold};
use crate::process::files;
use crate::report;
use crate::torch::locals;
use crate::torch::{autograd, progress};

static PACKAGE_REPORTS: AtomicBool = AtomicBool::new(false);

/// Ends an epoch: prints its line and findings on stderr, and appends its record.
///
/// Where the Python package reports, it does this, or the job would have two sets of epochs.
#[unsafe(no_mangle)]
pub extern "C" fn caulk_epoch() {
    guarded((), || {
        if !PACKAGE_REPORTS.load(Ordering::Relaxed) {
            epochs::close_and_report();
        } else if cpython::is_python_thread() {
            caulk_private_mark();
        } else {
            // The holder of the GIL may be waiting for this thread.
            parking::post(Cause::Mark);
        }
    });
}

/// # Safety
/// `analyse` lives for ever.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn caulk_private_open(analyse: Callback) {
    guarded((), || parking::open(Analyser { analyse, prepare: locals::prepare_thread }));
}

/// # Safety
/// This thread has the GIL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn caulk_private_close() {
    guarded((), analysis::close);
    // SAFETY: as the caller promises.
    guarded(None, || unsafe { stores::end(None) });
}

#[unsafe(no_mangle)]
pub extern "C" fn caulk_private_before_fork() {
    guarded((), analysis::before_fork);
}

#[unsafe(no_mangle)]
pub extern "C" fn caulk_private_after_fork_in_parent() {
    guarded((), analysis::after_fork_in_parent);
}

/// # Safety
/// This thread has the GIL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn caulk_private_after_fork_in_child() {
    // SAFETY: as the caller promises.
    guarded(None, || unsafe { stores::end(None) });
    // SAFETY: as the caller promises. The parent's analysis may have been stuck, with the collector paused.
    guarded((), || unsafe { threshold::resume() });
    guarded((), analysis::after_fork_in_child);
}

// For the job's threads.

#[unsafe(no_mangle)]
pub extern "C" fn caulk_private_park(is_patient: bool) {
    guarded((), || progress::park(Cause::Event, 0, is_patient));
}

#[unsafe(no_mangle)]
pub extern "C" fn caulk_private_mark() {
    guarded((), || progress::park(Cause::Mark, 0, true));
}

/// Makes the built-in function that is called with an optimizer after its step. Through ctypes, that took 5 µs.
///
/// # Safety
/// This thread has the GIL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn caulk_private_step_function() -> Raw {
    extern "C" fn stepped(_: Raw, optimizer: Raw) -> Raw {
        // SAFETY: the interpreter calls this with the GIL held.
        unsafe {
            guarded((), || stores::stepped());
            guarded((), || progress::stepped(optimizer.addr() as u64));
            Api::get().map_or(ptr::null_mut(), |api| (api.new_bool)(1))
        }
    }
    const STEPPED: &Method = &Method::new(c"caulk_stepped", stepped, Arguments::One);
    // SAFETY: as the caller promises, and the definition lives for ever. Not through `Gil`: in a second
    // interpreter, taking that again would never return.
    let make = |api: &Api| unsafe { (api.new_function)(STEPPED, ptr::null_mut(), ptr::null_mut()) };
    guarded(None, Api::get).map_or(ptr::null_mut(), make)
}

#[unsafe(no_mangle)]
pub extern "C" fn caulk_private_ticks() -> &'static [&'static Ticks; 3] {
    static ALL: [&Ticks; 3] = [&STEPS, &CALLS, &ITERATIONS];
    &ALL
}

/// Without the hook, an epoch that ends the loop is ended by exit.
#[unsafe(no_mangle)]
pub extern "C" fn caulk_private_epoch_loop() -> &'static Loop {
    guarded((), || _ = progress::hear_loop_ends());
    &EPOCH_LOOP
}

/// Answers with why calls cannot be counted, or null.
#[unsafe(no_mangle)]
pub extern "C" fn caulk_private_count_calls(code: usize, last_instruction: c_int) -> *mut c_char {
    json(|| progress::count_calls(code, last_instruction).err().map(|why| why.to_string()))
}

// For the analysis.

/// Call it with the GIL.
#[unsafe(no_mangle)]
pub extern "C" fn caulk_private_take_arrival(arrival: &mut Arrival) -> bool {
    guarded((), report::note_rank);
    guarded(None, parking::take_arrival).map(|taken| *arrival = taken).is_some()
}

#[unsafe(no_mangle)]
pub extern "C" fn caulk_private_take_time() {
    guarded((), parking::take_time);
}

#[unsafe(no_mangle)]
pub extern "C" fn caulk_private_rest(seconds: f64) -> bool {
    guarded(false, || parking::rest(Duration::try_from_secs_f64(seconds).unwrap_or_default()))
}

/// Takes over `caulk_epoch`, and has the limits watched. An infinite `clock` is never due.
#[unsafe(no_mangle)]
pub extern "C" fn caulk_private_report(has_worked: bool, clock: f64) {
    PACKAGE_REPORTS.store(true, Ordering::Relaxed);
    guarded((), || watcher::watch(has_worked, Duration::try_from_secs_f64(clock.max(0.0)).ok()));
}

#[unsafe(no_mangle)]
pub extern "C" fn caulk_private_stop_watching() {
    guarded((), watcher::stop);
}

/// Calls back on a thread with descriptors of its own. The caller must have released the GIL.
#[unsafe(no_mangle)]
pub extern "C" fn caulk_private_apart(callback: Callback) {
    guarded((), || files::apart(|| threads::with_gil(|_| callback())));
}

/// The number that autograd will give the next node of the thread that parked last.
#[unsafe(no_mangle)]
pub extern "C" fn caulk_private_sequence_number() -> u64 {
    autograd::position().number
}
