//! What the Python package adds to an out-of-memory error, before it and after.

use std::ffi::{CStr, c_char};

use serde::Deserialize;

use super::guard::{Question, guarded};
use crate::allocator::out_of_memory::{self, Notes, Suspect};
use crate::report;

#[unsafe(no_mangle)]
pub extern "C" fn caulk_private_publish_notes(notes: Question) -> *mut c_char {
    #[derive(Deserialize)]
    struct Published {
        mode: String,
        #[serde(flatten)]
        notes: Notes,
    }
    let publish = |published: Published| {
        report::set_mode(published.mode);
        out_of_memory::publish(published.notes);
    };
    notes.answer(publish)
}

/// Cheap, and takes any bytes, since it is asked of every `OutOfMemoryError` on the job's own thread.
///
/// # Safety
/// `message` is a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn caulk_private_is_first_raised(message: *const c_char) -> bool {
    // SAFETY: as the caller promises.
    let message = unsafe { CStr::from_ptr(message) };
    guarded(false, || out_of_memory::is_first_raised(&message.to_string_lossy()))
}

#[unsafe(no_mangle)]
pub extern "C" fn caulk_private_refusal(message: Question) -> *mut c_char {
    message.answer(|message: String| out_of_memory::refusal(&message))
}

#[unsafe(no_mangle)]
pub extern "C" fn caulk_private_blame(question: Question) -> *mut c_char {
    question.answer(|(message, suspects): (String, Vec<Suspect>)| out_of_memory::blame(&message, &suspects))
}
