//! All that knows CPython's private parts: one binding, and one table of layouts.
//!
//! CPython does not promise its layouts, so [`start`] compares what is read with what the interpreter
//! says, and gives up on a mismatch.

mod activation;
pub mod api;
pub mod exit;
pub mod gil;
pub mod heap;
pub mod layout;
mod line_table;
pub mod loops;
pub mod stores;
pub mod threads;
pub mod threshold;

use std::sync::OnceLock;

pub use activation::{Refusal, start};

use self::api::Api;
use self::layout::{Direct, Layout, Memory, Place};
use self::line_table::{line_in_locations, line_in_pairs};

/// A layout that has been checked, and the functions that go with it.
pub struct Interpreter {
    pub api: &'static Api,
    pub layout: Layout,
}

static INTERPRETER: OnceLock<Interpreter> = OnceLock::new();

/// None until [`start`] has succeeded.
#[inline]
pub fn interpreter() -> Option<&'static Interpreter> {
    INTERPRETER.get()
}

pub fn is_running() -> bool {
    Api::get().is_some_and(|api| (api.is_initialized)() != 0)
}

/// Whether the calling thread is one that a running interpreter knows.
pub fn is_python_thread() -> bool {
    is_running() && Api::get().is_some_and(|api| api.this_thread() != 0)
}

impl Interpreter {
    /// An instruction that has no line is given the first of its function.
    pub fn line(&self, memory: Direct, place: Place) -> u32 {
        let layout = &self.layout;
        let first_line = memory.int(place.code + layout.first_line).unwrap_or(0);
        let decode = if layout.modern.is_some() { line_in_locations } else { line_in_pairs };
        let line = memory.word(place.code + layout.line_table).and_then(|table| {
            // SAFETY: the field is a bytes object, which a running frame's code object keeps alive.
            decode(unsafe { self.api.bytes(table as _) }, first_line, place.instruction)
        });
        line.unwrap_or(first_line).try_into().unwrap_or(0)
    }
}
