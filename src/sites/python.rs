//! Reads the calling thread's Python stack without the GIL.
//!
//! A thread that is inside an allocation cannot change its own frames, and those frames keep their code
//! objects alive. So they can be read, as long as no reference count is touched. No thread ever reads
//! another's frames.

use std::env;
use std::ffi::{CStr, c_int};
use std::panic::catch_unwind;
use std::sync::atomic::Ordering;

use super::cache::{Entry, Key};
use super::registry::{self, Registry};
use super::roles::{self, Roots};
use super::stack::{MAX_DEPTH, Origin, Stack};
use super::{NOWHERE, PYTHON, SOURCE};
use crate::cpython::api::{Api, Gil, Owned, Raw};
use crate::cpython::layout::Direct;
use crate::cpython::{self, Interpreter, Refusal, exit};
use crate::process::hooks::{self, Unhooked};
use crate::process::linker::{self, Original};
use crate::process::stderr::say;
use crate::settings::settings;

/// Frames hashed. Up to half can be the interpreter's own, which are not kept.
const MAX_WALK: usize = 2 * MAX_DEPTH + 2;
const BRIEF_WALK: usize = 8;

#[inline]
pub(super) fn current<const MAY_WAIT: bool>() -> Entry {
    let Some(thread) = Thread::this() else { return Entry::NO_FRAMES };
    let (key, _) = thread.hash(MAX_WALK);
    if key == Key::PYTHON {
        return Entry::NO_FRAMES;
    }
    let intern = |registry: &mut Registry| {
        let stack = thread.name(registry, key, MAX_WALK);
        enter(registry, stack)
    };
    if MAY_WAIT { registry::find(key, intern) } else { registry::find_without_waiting(key, intern) }
}

/// The innermost frames alone, if they are the whole stack or one of them is the user's.
#[inline]
pub(super) fn brief() -> Entry {
    let Some(thread) = Thread::this() else { return Entry::NO_FRAMES };
    let (key, truncated) = thread.hash(BRIEF_WALK);
    let key = if truncated { key.with(0) } else { key };
    registry::find(key, |registry| {
        let stack = Stack { truncated, ..thread.name(registry, key, BRIEF_WALK) };
        if truncated && !stack.has_user_frame() { Entry::NO_FRAMES } else { enter(registry, stack) }
    })
}

/// The calling thread.
struct Thread {
    interpreter: &'static Interpreter,
    memory: Direct,
    walk: exit::Walk,
}

impl Thread {
    #[inline(always)]
    fn this() -> Option<Self> {
        let interpreter = cpython::interpreter()?;
        let walk = exit::enter(interpreter.api.this_thread())?;
        // SAFETY: the layout was checked, and this thread's own state stays alive while `walk` does.
        Some(Self { interpreter, memory: unsafe { Direct::new() }, walk })
    }

    /// The hash of the innermost frames, and whether there are more.
    #[inline(always)]
    fn hash(&self, depth: usize) -> (Key, bool) {
        self.interpreter.layout.fold(self.memory, self.walk.state(), depth, Key::PYTHON, Key::with)
    }

    fn name(&self, registry: &mut Registry, key: Key, depth: usize) -> Stack {
        let Self { interpreter, memory, .. } = *self;
        let frames = interpreter.layout.frames(memory, self.walk.state()).take(depth);
        let mut named = Vec::new();
        for place in frames.filter_map(|frame| interpreter.layout.place(memory, frame)) {
            registry.depend(key, place.code);
            if place.has_started {
                named.push(registry.codes.frame(interpreter, memory, place));
            }
        }
        Stack::new(named)
    }
}

fn enter(registry: &mut Registry, stack: Stack) -> Entry {
    let has_user_frame = stack.has_user_frame();
    let may_be_backward = stack.origin == Origin::Backward || !has_user_frame;
    Entry::new(registry.intern(stack), may_be_backward, has_user_frame)
}

/// Has the main thread call [`start`] at its next instruction. An allocation may not take the GIL.
pub(super) fn start_soon() {
    extern "C" fn pending(_: Raw) -> c_int {
        hooks::LATE_START.removed();
        // SAFETY: the interpreter calls this between two instructions.
        match unsafe { start() } {
            Ok(()) => {}
            Err(refusal) => say(format_args!("{refusal}; allocations will have no lines")),
        }
        0
    }
    if let Some(api) = Api::get() {
        let is_queued = || (api.add_pending_call)(pending, 0) == 0;
        let _ =
            hooks::LATE_START.install(|_| is_queued().then_some(()).ok_or("Python's queue of calls is full"));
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
    if SOURCE.load(Ordering::Acquire) == PYTHON {
        return Ok(());
    }
    SOURCE.store(NOWHERE, Ordering::Release);
    roles::set_roots(find_roots(&gil.import(c"sys").ok_or(Refusal::NotCPython)?));
    let interpreter = cpython::start(&gil);
    if !settings().sites {
        return Err(Refusal::SwitchedOff);
    }
    watch_code_deaths(interpreter?).map_err(|why| Refusal::Unhooked(why.to_string()))?;
    SOURCE.store(PYTHON, Ordering::Release);
    Ok(())
}

fn find_roots(sys: &Owned<'_>) -> Roots {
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

/// Wraps `PyCode_Type.tp_dealloc`, which unlike a code watcher exists on every version.
fn watch_code_deaths(Interpreter { api, layout }: &Interpreter) -> Result<(), Unhooked> {
    static ORIGINAL: Original<unsafe extern "C" fn(Raw)> = Original::new();

    unsafe extern "C" fn destroy(code: Raw) {
        let _ = catch_unwind(|| registry::lock().forget_code(code.addr()));
        // SAFETY: the interpreter's call is passed on unchanged.
        unsafe { ORIGINAL.get()(code) }
    }

    hooks::CODE_DEATHS.install(|permit| {
        let class = api.address_of(c"PyCode_Type").ok_or(Unhooked::NotLoaded)?;
        // SAFETY: a type's layout up to this field depends only on the size of an object's header, which
        // the check has shown.
        unsafe { linker::wrap(permit, class.byte_add(layout.destructor).cast().as_ptr(), &ORIGINAL, destroy) }
    })
}
