//! Hears of the job's steps, top-level module calls and loop over epochs, and parks its thread when an analysis is due.

use std::ffi::CStr;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::c10::errors::quietly;
use super::{autograd, shapes};
use crate::allocator::rounds;
use crate::analysis::parking::{self, Arrival, Cause};
use crate::analysis::ticks::{CALLS, ITERATIONS, STEPS, Ticks};
use crate::cpython::api::Raw;
use crate::cpython::layout::Direct;
use crate::cpython::loops::EPOCH_LOOP;
use crate::cpython::{self, exit, stores};
use crate::process::hooks::{self, Unhooked};
use crate::process::linker::{self, Original};
use crate::sites::{backward, modules};

/// `Module._call_impl` begins by asking whether `torch.jit` is tracing, and nothing else calls into C++
/// on the way to `forward`. A module hook would tell as much, but Dynamo and export act on its presence.
pub(super) const TRACING_STATE: &CStr = c"_ZN5torch3jit6tracer15getTracingStateEv";

struct ModuleCall {
    /// The code of `_call_impl`, and the last instruction of its first statement.
    code: usize,
    last_instruction: i32,
}

/// Gives a reference to a `shared_ptr`, which is null unless this thread is tracing.
static ORIGINAL: Original<unsafe extern "C-unwind" fn() -> *const usize> = Original::new();
static MODULE_CALL: OnceLock<ModuleCall> = OnceLock::new();

pub fn park(cause: Cause, optimizer: u64, is_patient: bool) {
    autograd::note_position();
    // SAFETY: the call has no preconditions.
    parking::park(Arrival { cause, thread: unsafe { libc::pthread_self() }, optimizer }, is_patient);
}

/// # Safety
/// This thread has the GIL.
pub unsafe fn stepped(optimizer: u64) {
    if rounds::are_followed() {
        if rounds::is_stranger(optimizer as usize) {
            park(Cause::Stranger, optimizer, false);
        }
        if rounds::stepped(autograd::nodes_made()) {
            park(Cause::NewHigh, 0, false);
        }
    }
    // SAFETY: as the caller promises.
    unsafe { tick(&STEPS, Cause::Step, optimizer) }
}

/// # Safety
/// This thread has the GIL.
unsafe fn tick(ticks: &Ticks, cause: Cause, optimizer: u64) {
    // SAFETY: as the caller promises. The package follows no variable on a build without one.
    if unsafe { EPOCH_LOOP.has_advanced() } && ITERATIONS.tick() {
        park(Cause::Iteration, 0, false);
    }
    if ticks.tick() {
        park(cause, optimizer, false);
    }
}

/// Any `range` in a generator that feeds the loop looks like the loop's own, and there may be millions.
/// So only a few ends are heard with no work between them.
fn may_be_news() -> bool {
    const MOST_IDLE_ENDS: u64 = 8;
    static WORK: AtomicU64 = AtomicU64::new(0);
    static IDLE_ENDS: AtomicU64 = AtomicU64::new(0);
    let work = STEPS.count() + CALLS.count() + ITERATIONS.count();
    if WORK.swap(work, Relaxed) != work {
        IDLE_ENDS.store(0, Relaxed);
    }
    IDLE_ENDS.fetch_add(1, Relaxed) < MOST_IDLE_ENDS
}

pub fn hear_loop_ends() -> Result<(), Unhooked> {
    static ORIGINAL: Original<unsafe extern "C" fn(Raw)> = Original::new();

    /// Parking gives up the GIL, as any object's finalizer may.
    unsafe extern "C" fn destroy(iterator: Raw) {
        // SAFETY: the interpreter's call is passed on unchanged.
        unsafe { ORIGINAL.get()(iterator) };
        quietly(|| (EPOCH_LOOP.is_ending() && may_be_news()).then(|| park(Cause::LoopEnd, 0, false)));
    }

    hooks::LOOP_ENDS.install(|permit| {
        let cpython::Interpreter { api, layout } = cpython::interpreter().ok_or(Unhooked::NotLoaded)?;
        let class = api.address_of(c"PyRangeIter_Type").ok_or(Unhooked::NotLoaded)?;
        // SAFETY: the layout was checked, and so this is the type's `tp_dealloc`.
        unsafe { linker::wrap(permit, class.byte_add(layout.destructor).cast().as_ptr(), &ORIGINAL, destroy) }
    })
}

/// `code` must never be freed.
pub fn count_calls(code: usize, last_instruction: i32) -> Result<(), Unhooked> {
    hooks::MODULE_CALLS.install(|permit| {
        MODULE_CALL.get_or_init(|| ModuleCall { code, last_instruction });
        // SAFETY: the mangled name has no arguments, and torch's header gives the result.
        unsafe { linker::redirect(permit, "libtorch_python", TRACING_STATE, &ORIGINAL, tracing_state) }
    })
}

unsafe extern "C-unwind" fn tracing_state() -> *const usize {
    // SAFETY: torch's call is passed on unchanged.
    let state = unsafe { ORIGINAL.get()() };
    // SAFETY: it refers to a value of this thread's.
    let is_tracing = unsafe { *state } != 0;
    let is_counted = CALLS.are_wanted() || EPOCH_LOOP.has_variable();
    if (is_counted || rounds::are_followed()) && !is_tracing {
        quietly(|| {
            if MODULE_CALL.get().and_then(ModuleCall::is_beginning_at_top_level) == Some(true) {
                if is_counted {
                    // SAFETY: that statement's only call into torch keeps the GIL.
                    unsafe { tick(&CALLS, Cause::Call, 0) }
                }
                // SAFETY: as above.
                unsafe {
                    stores::called();
                    follow_call();
                }
            }
        });
    }
    state
}

/// # Safety
/// This thread has the GIL.
unsafe fn follow_call() -> Option<()> {
    // A checkpoint calls modules again in backward, with no other around them.
    let is_forward = rounds::are_followed() && backward::running_node().is_none();
    let [module, arguments, keywords] = modules::innermost_call().filter(|_| is_forward)?;
    if rounds::is_stranger(module) {
        park(Cause::Stranger, module as u64, false);
    }
    // SAFETY: as the caller promises. The frame keeps both alive.
    let inputs = || unsafe { shapes::inputs(&[arguments, keywords]) };
    let is_news = rounds::is_model(module) && rounds::called(module, autograd::nodes_made(), inputs);
    is_news.then(|| park(Cause::NewHigh, 0, false))
}

impl ModuleCall {
    fn is_beginning_at_top_level(&self) -> Option<bool> {
        let interpreter = cpython::interpreter()?;
        let (layout, thread) = (&interpreter.layout, exit::enter(interpreter.api.this_thread())?);
        // SAFETY: the layout was checked, and this thread's own state stays alive while `thread` does.
        let memory = unsafe { Direct::new() };
        let is_call = |frame| layout.code(memory, frame) == Some(self.code);
        let mut frames = layout.frames(memory, thread.state());
        let top = frames.next().filter(|&top| is_call(top))?;
        Some(!frames.any(is_call) && layout.place(memory, top)?.instruction <= self.last_instruction)
    }
}
