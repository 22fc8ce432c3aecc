//! Checks that this interpreter's frames can be read, and then starts reading them.

use std::ffi::{CStr, c_int};
use std::iter::successors;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::{env, ptr};

use super::api::{Api, Gil, Method, Object, Raw};
use super::layout::{Careful, Direct, Layout, Memory, Place};
use super::{INTERPRETER, Interpreter, MAX_WALK, codes, exit};
use crate::linker;
use crate::message::say;
use crate::settings::settings;
use crate::sites::roles::{self, Roots};
use crate::sites::{NOWHERE, PYTHON, SOURCE, registry};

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
}

pub fn is_running() -> bool {
    Api::get().is_some_and(|api| (api.is_initialized)() != 0)
}

/// Has the main thread call [`start`] at its next instruction. An allocation may not take the GIL.
pub fn start_soon() {
    extern "C" fn pending(_: Raw) -> c_int {
        // SAFETY: the interpreter calls this between two instructions.
        match unsafe { start() } {
            Ok(()) => {}
            Err(refusal) => say(format_args!("{refusal}; allocations will have no lines")),
        }
        0
    }
    if let Some(api) = Api::get() {
        (api.add_pending_call)(pending, 0);
    }
}

/// Turns Python sites on. Calling it again is harmless.
///
/// # Safety
/// Python code is running on this thread, and called here without going through an allocator.
pub unsafe fn start() -> Result<(), Refusal> {
    let api = Api::get().ok_or(Refusal::NotCPython)?;
    // SAFETY: the interpreter is running, and outside an allocator none of our locks is held.
    let gil = unsafe { Gil::take(api) };
    if INTERPRETER.get().is_some() {
        return Ok(());
    }
    SOURCE.store(NOWHERE, Ordering::Release);
    let sys = gil.import(c"sys").ok_or(Refusal::NotCPython)?;
    roles::set_roots(find_roots(&sys));
    if !settings().sites {
        return Err(Refusal::SwitchedOff);
    }

    let version = sys.attribute(c"hexversion").and_then(|version| version.number()).unwrap_or(0);
    let (major, minor) = (version >> 24, version >> 16 & 0xff);
    let is_free_threaded = sys.attribute(c"abiflags").is_some_and(|flags| flags.text().contains('t'));
    let layout =
        Layout::of_version(major, minor, is_free_threaded).ok_or(Refusal::UnknownVersion(major, minor))?;
    let interpreter = Interpreter { api, layout };
    check_layout(&interpreter, &sys).ok_or(Refusal::Mismatch(major, minor))?;
    stop_at_exit(&gil).and_then(|()| watch_code_deaths(&gil, &layout)).ok_or(Refusal::NotCPython)?;
    follow_main_thread();
    let _ = INTERPRETER.set(interpreter);
    SOURCE.store(PYTHON, Ordering::Release);
    Ok(())
}

/// Compares a walk of this thread with `sys._getframe()`, frame by frame.
fn check_layout(interpreter: &Interpreter, sys: &Object<'_>) -> Option<()> {
    let innermost = sys.attribute(c"_getframe")?.call(None)?;
    // The chain ends in `None`, which has no code.
    let expected: Vec<_> = successors(Some(innermost), |frame| frame.attribute(c"f_back"))
        .map_while(|frame| Some((frame.attribute(c"f_code")?, frame.attribute(c"f_lineno")?.number())))
        .take(MAX_WALK / 2)
        .collect();

    let (layout, memory) = (&interpreter.layout, &Careful::new().ok()?);
    let frames = layout.frames(memory, interpreter.api.this_thread()).take(MAX_WALK);
    let places = frames.filter_map(|frame| layout.place(memory, frame)).filter(|place| place.has_started);
    let places: Vec<Place> = places.take(MAX_WALK / 2).collect();
    if places.len() != expected.len() {
        return None;
    }
    for (place, (code, line)) in places.into_iter().zip(expected) {
        let holds = |offset, name| Some(memory.word(place.code + offset)? == code.attribute(name)?.address());
        let fits = place.code == code.address()
            && holds(layout.file, c"co_filename")?
            && holds(layout.function, c"co_name")?
            && holds(layout.line_table, c"co_linetable")?
            && layout.finds_copies(place.code);
        // SAFETY: the code object is alive, and the one pointer that is followed has just been checked.
        let read_line = || codes::read_line(interpreter, unsafe { Direct::new() }, place);
        if !fits || line.is_some_and(|line| line != read_line()) {
            return None;
        }
    }
    Some(())
}

fn find_roots(sys: &Object<'_>) -> Roots {
    let folder_of = |module: &CStr| {
        let file = sys.attribute(c"modules")?.item(module)?.attribute(c"__file__")?.text();
        Some(file[..=file.rfind('/')?].to_owned())
    };
    let commands = sys.attribute(c"prefix").map(|prefix| format!("{}/bin/", prefix.text()));
    let framework = [c"os", c"torch", c"numpy", c"caulk"].into_iter().filter_map(folder_of).chain(commands);

    let arguments = env::args_os().skip(1).map(|argument| argument.to_string_lossy().into_owned());
    let is_other_option = |word: &String| word.starts_with('-') && word != "-m" && word != "-c";
    let (main_package, is_command) =
        match &arguments.skip_while(is_other_option).take(2).collect::<Vec<_>>()[..] {
            [option, module] if option == "-m" => (module.split('.').next().map(str::to_owned), false),
            [option, code] if option == "-c" => (None, !code.starts_with("from multiprocessing")),
            _ => (None, false),
        };
    Roots { framework: framework.collect(), main_package, is_command }
}

fn stop_at_exit(gil: &Gil) -> Option<()> {
    extern "C" fn stop(_: Raw, _: Raw) -> Raw {
        SOURCE.store(NOWHERE, Ordering::Release);
        exit::stop();
        // SAFETY: the interpreter calls this with the GIL held.
        Api::get().map_or(ptr::null_mut(), |api| unsafe { (api.new_bool)(1) })
    }
    const NO_ARGUMENTS: c_int = 4;
    const STOP: &Method = &Method {
        name: c"caulk_stop".as_ptr(),
        function: stop,
        flags: NO_ARGUMENTS,
        documentation: ptr::null(),
    };
    gil.import(c"atexit")?.attribute(c"register")?.call(Some(&gil.function(STOP)?)).map(drop)
}

/// Wraps `PyCode_Type.tp_dealloc`, which unlike a code watcher exists on every version.
fn watch_code_deaths(_: &Gil, layout: &Layout) -> Option<()> {
    type Destructor = unsafe extern "C" fn(Raw);
    static ORIGINAL: OnceLock<Destructor> = OnceLock::new();

    unsafe extern "C" fn destroy(code: Raw) {
        registry::lock().forget_code(code.addr());
        if let Some(original) = ORIGINAL.get() {
            // SAFETY: the interpreter's call is passed on unchanged.
            unsafe { original(code) }
        }
    }

    // SAFETY: the type object is writable, and its layout up to this field depends only on the size of
    // an object's header, which the check has shown. With no GIL, other threads may be reading the word.
    unsafe {
        let slot = linker::find_global(c"PyCode_Type")?.byte_add(layout.destructor).cast::<Destructor>();
        if ORIGINAL.set(slot.read()).is_ok() {
            AtomicPtr::from_ptr(slot.cast().as_ptr()).store(destroy as *mut (), Ordering::Release);
        }
    }
    Some(())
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
    // SAFETY: the handler only reads a thread-local value and stores to atomics.
    unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
}
