//! Checks that this interpreter is laid out as expected.

use std::iter::successors;
use std::ptr;

use super::api::{Api, Arguments, Gil, Method, Owned, Raw};
use super::layout::{Careful, Direct, Layout, Memory, Place};
use super::{INTERPRETER, Interpreter, exit};
use crate::process::{hooks, sync};

/// Frames compared.
const CHECKED_FRAMES: usize = 256;

/// Why Python stacks are not captured.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Refusal {
    #[error("switched off")]
    SwitchedOff,
    #[error("this Python is not CPython")]
    NotCPython,
    #[error("the frames of Python {0}.{1} are unknown to this release, which reads 3.10 to 3.14")]
    UnknownVersion(u32, u32),
    #[error("the frames of this Python are not laid out as in CPython {0}.{1}")]
    Mismatch(u32, u32),
    #[error("{0}")]
    Unhooked(String),
}

/// Calling it again is harmless.
pub fn start(gil: &Gil) -> Result<&'static Interpreter, Refusal> {
    if let Some(interpreter) = INTERPRETER.get() {
        return Ok(interpreter);
    }
    let sys = gil.import(c"sys").ok_or(Refusal::NotCPython)?;
    let version = sys.attribute(c"hexversion").and_then(|version| version.number()).unwrap_or(0);
    let (major, minor) = (version >> 24, version >> 16 & 0xff);
    let is_free_threaded = sys.attribute(c"abiflags").is_some_and(|flags| flags.text().contains('t'));
    let layout =
        Layout::of_version(major, minor, is_free_threaded).ok_or(Refusal::UnknownVersion(major, minor))?;
    gil.api.files(); // Listed now, since later that could wait for a thread that wants the GIL.
    let interpreter = Interpreter { api: gil.api, layout };
    check_layout(&interpreter, &sys).ok_or(Refusal::Mismatch(major, minor))?;
    stop_at_exit(gil)?;
    follow_main_thread();
    Ok(INTERPRETER.get_or_init(|| interpreter))
}

/// Compares a walk of this thread with `sys._getframe()`, frame by frame.
fn check_layout(interpreter: &Interpreter, sys: &Owned<'_>) -> Option<()> {
    let innermost = sys.attribute(c"_getframe")?.call(None)?;
    // The chain ends in `None`, which has no code.
    let expected: Vec<_> = successors(Some(innermost), |frame| frame.attribute(c"f_back"))
        .map_while(|frame| {
            let number = |name| frame.attribute(name).map(|value| value.number());
            Some((frame.attribute(c"f_code")?, number(c"f_lineno")?, number(c"f_lasti")?))
        })
        .take(CHECKED_FRAMES)
        .collect();

    let (layout, memory) = (&interpreter.layout, Careful);
    let frames = layout.frames(memory, interpreter.api.this_thread()).take(2 * CHECKED_FRAMES + 2);
    let places = frames.filter_map(|frame| layout.place(memory, frame)).filter(|place| place.has_started);
    let places: Vec<Place> = places.take(CHECKED_FRAMES).collect();
    if places.len() != expected.len() {
        return None;
    }
    for (place, (code, line, offset)) in places.into_iter().zip(expected) {
        let holds = |offset, name| Some(memory.word(place.code + offset)? == code.attribute(name)?.address());
        let fits = place.code == code.address()
            && offset.is_none_or(|offset| i64::from(offset) == 2 * i64::from(place.instruction))
            && holds(layout.file, c"co_filename")?
            && holds(layout.function, c"co_name")?
            && holds(layout.line_table, c"co_linetable")?
            && layout.finds_copies(place.code);
        // SAFETY: the code object is alive, and the one pointer that is followed has just been checked.
        let read_line = || interpreter.line(unsafe { Direct::new() }, place);
        if !fits || line.is_some_and(|line| line != read_line()) {
            return None;
        }
    }
    Some(())
}

fn stop_at_exit(gil: &Gil) -> Result<(), Refusal> {
    extern "C" fn stop(_: Raw, _: Raw) -> Raw {
        exit::stop();
        // SAFETY: the interpreter calls this with the GIL held.
        Api::get().map_or(ptr::null_mut(), |api| unsafe { (api.new_bool)(1) })
    }
    const STOP: &Method = &Method::new(c"caulk_stop", stop, Arguments::None);
    // An import can let go of the GIL, which a thread that waits for its turn to install would keep.
    let register = gil.import(c"atexit").and_then(|module| module.attribute(c"register"));
    let call = || register?.call(Some(&gil.function(STOP)?)).map(drop);
    hooks::STACKS_AT_EXIT.install(|_| call().ok_or(Refusal::NotCPython))
}

fn follow_main_thread() {
    extern "C" fn note_main_thread() {
        // SAFETY: neither call has preconditions.
        let is_main = unsafe { libc::syscall(libc::SYS_gettid) == i64::from(libc::getpid()) };
        exit::set_main_thread(Api::get().filter(|_| is_main).map_or(0, Api::this_thread));
    }
    extern "C" fn in_child() {
        exit::forget_other_threads();
        note_main_thread();
    }
    note_main_thread();
    sync::in_forked_child(&hooks::STACKS_AT_FORK, in_child);
}
