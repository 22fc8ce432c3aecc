//! Pauses the cycle collector, so that the job's finalizers never run on a thread of caulk's.
//!
//! The pause is a first threshold that is never reached. `gc.get_threshold` and `gc.set_threshold` are wrapped,
//! so the job reads and sets its own meanwhile. The switch, `gc.disable()`, is left to the job.

use std::ffi::{CStr, c_int};
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicI32, AtomicU32, Ordering};
use std::{process, thread};

use once_cell::race::OnceBox;

use super::api::{Api, Arguments, Method, Raw};
use super::threads::without_gil;
use crate::process::{hooks, linker};

/// A job that chooses it is given one more.
const NEVER: c_int = c_int::MAX - 1;

/// The job's first threshold, while the collector's is [`NEVER`].
static SAVED: AtomicI32 = AtomicI32::new(700);
/// The process in which a thread is changing it, or 0. A child so disregards a thread that it lacks.
static CHANGER: AtomicU32 = AtomicU32::new(0);
static COLLECTOR: OnceBox<Collector> = OnceBox::new();

/// What follows the object's header in a `PyModuleDef`.
#[repr(C)]
struct Definition {
    _unused: [usize; 6],
    methods: *mut Method,
}

/// The `gc` module, and its own two functions.
struct Collector {
    api: &'static Api,
    module: usize,
    get: extern "C" fn(Raw, Raw) -> Raw,
    set: extern "C" fn(Raw, Raw) -> Raw,
    is_free_threaded: bool,
}

/// Has the job's calls come here. None if the module is not as CPython makes it, and so cannot be paused.
///
/// # Safety
/// This thread has the GIL, `module` is `gc`, and an object's header has `header_bytes`.
pub unsafe fn take_over(module: Raw, header_bytes: usize, is_free_threaded: bool) -> Option<()> {
    let api = Api::get()?;
    // SAFETY: as the caller promises. The layouts belong to the stable ABI, and a null name ends the table.
    let find = |name: &CStr, arguments: Arguments| unsafe {
        let definition = NonNull::new((api.module_definition)(module));
        (api.clear_error)();
        let methods = definition?.byte_add(header_bytes).cast::<Definition>().as_ref().methods;
        let mut named = (0..).map(|at| methods.add(at)).take_while(|&method| !(*method).name.is_null());
        named.find(|&method| {
            CStr::from_ptr((*method).name) == name && (*method).arguments == arguments as c_int
        })
    };
    let (get, set) = (find(c"get_threshold", Arguments::None)?, find(c"set_threshold", Arguments::Tuple)?);
    // SAFETY: both are entries of the table. A wrapper is put in only after this, and takes what its original does.
    unsafe {
        (api.keep)(module);
        let module = module.expose_provenance();
        COLLECTOR.get_or_init(|| {
            Box::new(Collector { api, module, get: (*get).function, set: (*set).function, is_free_threaded })
        });
        // The pause works without them.
        _ = hooks::THRESHOLD.install(|permit| {
            linker::overwrite(permit, (&raw mut (*get).function).cast(), get_for_job as *const () as usize)?;
            linker::overwrite(permit, (&raw mut (*set).function).cast(), set_for_job as *const () as usize)
        });
    }
    Some(())
}

/// True unless it was paused already.
///
/// # Safety
/// This thread has the GIL.
pub unsafe fn pause() -> bool {
    let Some(collector) = COLLECTOR.get() else { return false };
    // SAFETY: as the caller promises.
    unsafe {
        collector.alone(|| {
            let Some([young, ..]) = collector.read().filter(|&[young, ..]| young != NEVER) else {
                return false;
            };
            SAVED.store(young, Ordering::SeqCst);
            collector.set_first(NEVER);
            true
        })
    }
}

/// As [`pause`], on a thread that has no signal handlers. A collection that is due is left for the job.
///
/// # Safety
/// This thread has the GIL.
pub unsafe fn pause_for_analysis() {
    let Some(collector) = COLLECTOR.get() else { return };
    // SAFETY: as the caller promises.
    unsafe {
        pause();
        // In 3.12, any thread runs a collection that another has asked for. This drops the request.
        collector.alone(|| (collector.api.check_signals)());
    }
}

/// # Safety
/// This thread has the GIL.
pub unsafe fn resume() {
    let Some(collector) = COLLECTOR.get() else { return };
    // SAFETY: as the caller promises.
    unsafe {
        collector.alone(|| {
            if let Some([NEVER, ..]) = collector.read() {
                collector.set_first(SAVED.load(Ordering::SeqCst));
            }
        });
    }
}

/// The collector's own thresholds, youngest first.
///
/// # Safety
/// This thread has the GIL.
pub unsafe fn in_force() -> Option<[c_int; 3]> {
    // SAFETY: as the caller promises.
    unsafe { COLLECTOR.get()?.read() }
}

extern "C" fn get_for_job(_: Raw, _: Raw) -> Raw {
    let Some(collector) = COLLECTOR.get() else { return ptr::null_mut() };
    // SAFETY: the interpreter calls this with the GIL held, and the format names the arguments that follow.
    unsafe {
        let Some([young, middle, old]) = collector.read() else { return (collector.api.no_memory)() };
        let young = if young == NEVER { SAVED.load(Ordering::SeqCst) } else { young };
        (collector.api.build)(c"(iii)".as_ptr(), young, middle, old)
    }
}

extern "C" fn set_for_job(_: Raw, arguments: Raw) -> Raw {
    let Some(collector) = COLLECTOR.get() else { return ptr::null_mut() };
    let (api, mut given) = (collector.api, [0; 3]);
    // SAFETY: the interpreter calls this with the GIL held and a tuple, and the format names what follows it.
    unsafe {
        // An argument's `__index__` may be Python code, so it runs first.
        let [young, middle, old] = given.each_mut();
        if (api.parse_tuple)(arguments, c"i|ii:set_threshold".as_ptr(), young, middle, old) == 0 {
            return ptr::null_mut();
        }
        collector.alone(|| {
            let Some([young, ..]) = collector.read() else { return (api.no_memory)() };
            if young == NEVER {
                SAVED.store(given[0], Ordering::SeqCst);
                given[0] = NEVER;
            } else if given[0] == NEVER {
                given[0] = c_int::MAX;
            }
            collector.write(given, (api.tuple_length)(arguments))
        })
    }
}

/// # Safety
/// Each of these needs the GIL.
impl Collector {
    /// Runs `change`, which calls no Python code, with no other change and no finalizer in between.
    unsafe fn alone<T>(&self, change: impl FnOnce() -> T) -> T {
        if self.is_free_threaded {
            // Here an allocation never collects. Setting a threshold waits for every attached thread.
            let this_process = process::id();
            // Python stops a daemon thread for good as it finalises.
            while CHANGER.swap(this_process, Ordering::SeqCst) == this_process && super::is_running() {
                without_gil(thread::yield_now);
            }
            let result = change();
            CHANGER.store(0, Ordering::SeqCst);
            return result;
        }
        // SAFETY: the GIL is held throughout, so no other thread sees the collector switched off.
        unsafe {
            let was_on = (self.api.disable_collector)() != 0;
            let result = change();
            if was_on {
                (self.api.enable_collector)();
            }
            result
        }
    }

    /// None if there is no memory for the answer.
    unsafe fn read(&self) -> Option<[c_int; 3]> {
        let mut thresholds = [0; 3];
        // SAFETY: the GIL is held, the answer is three integers, and its reference is released once.
        unsafe {
            let answer = (self.get)(self.module as Raw, ptr::null_mut());
            if answer.is_null() {
                (self.api.clear_error)();
                return None;
            }
            let [young, middle, old] = thresholds.each_mut();
            (self.api.parse_tuple)(answer, c"iii".as_ptr(), young, middle, old);
            (self.api.release)(answer);
        }
        Some(thresholds)
    }

    /// Sets the first `count` thresholds, and gives the function's result.
    unsafe fn write(&self, [young, middle, old]: [c_int; 3], count: isize) -> Raw {
        let format = match count {
            1 => c"(i)",
            2 => c"(ii)",
            _ => c"(iii)",
        };
        // SAFETY: the GIL is held, the format names no more than follows it, and the tuple is released once.
        unsafe {
            let arguments = (self.api.build)(format.as_ptr(), young, middle, old);
            if arguments.is_null() {
                return arguments;
            }
            let result = (self.set)(self.module as Raw, arguments);
            (self.api.release)(arguments);
            result
        }
    }

    unsafe fn set_first(&self, young: c_int) {
        // SAFETY: the GIL is held, and releasing null does nothing.
        unsafe {
            (self.api.release)(self.write([young, 0, 0], 1));
            (self.api.clear_error)();
        }
    }
}
