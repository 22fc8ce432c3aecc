//! Reads the calling thread's Python stack without the GIL.
//!
//! A thread that is inside an allocation cannot change its own frames, and those frames keep their code
//! objects alive. So they can be read, as long as no reference count is touched. CPython does not promise
//! their layout, so [`start`] compares what is read with what the interpreter says, and gives up on a
//! mismatch. No thread ever reads another's frames.

mod activation;
mod api;
mod codes;
mod exit;
mod layout;
mod line_table;

use std::sync::OnceLock;

pub use activation::{Refusal, start};
pub(super) use activation::{is_running, start_soon};
pub(super) use codes::Codes;

use self::api::Api;
use self::layout::{Direct, Layout};
use super::cache::{Entry, Key};
use super::registry::{self, Registry};
use super::stack::{MAX_DEPTH, Origin, Stack};

/// A layout that has been checked, and the functions that go with it.
struct Interpreter {
    api: &'static Api,
    layout: Layout,
}

static INTERPRETER: OnceLock<Interpreter> = OnceLock::new();

/// Frames hashed. Up to half can be the interpreter's own, which are not kept.
const MAX_WALK: usize = 2 * MAX_DEPTH + 2;

/// Whether the calling thread is one that a running interpreter knows.
pub fn is_python_thread() -> bool {
    Api::get().is_some_and(|api| (api.is_initialized)() != 0 && api.this_thread() != 0)
}

#[inline]
pub(super) fn current() -> Entry {
    let Some(interpreter) = INTERPRETER.get() else { return Entry::NO_FRAMES };
    let Some(thread) = exit::enter(interpreter.api.this_thread()) else { return Entry::NO_FRAMES };
    // SAFETY: the layout was checked, and this thread's own state stays alive while `thread` does.
    let memory = unsafe { Direct::new() };
    let layout = &interpreter.layout;
    let frames = || layout.frames(memory, thread.state()).take(MAX_WALK);
    let key = layout.hash(memory, frames());
    if key == Key::PYTHON {
        return Entry::NO_FRAMES;
    }
    registry::find(key, |registry| intern(registry, interpreter, memory, key, frames()))
}

fn intern(
    registry: &mut Registry,
    interpreter: &Interpreter,
    memory: Direct,
    key: Key,
    frames: impl Iterator<Item = usize>,
) -> Entry {
    let mut named = Vec::new();
    for place in frames.filter_map(|frame| interpreter.layout.place(memory, frame)) {
        registry.depend(key, place.code);
        if place.has_started {
            named.push(registry.codes.frame(interpreter, memory, place));
        }
    }
    let stack = Stack::new(named);
    let has_user_frame = stack.has_user_frame();
    let may_be_backward = stack.origin == Origin::Backward || !has_user_frame;
    Entry::new(registry.intern(stack), may_be_backward, has_user_frame)
}
