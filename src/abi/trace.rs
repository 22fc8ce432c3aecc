//! `caulk replay`.

use std::ffi::{c_char, c_int};
use std::fs::File;
use std::os::fd::BorrowedFd;

use serde_json::json;

use super::guard::json;
use crate::trace::parse::{self, ParseError};
use crate::trace::replay;

/// Replays the trace in an open file. The answer has `trace` and `needs`, or `error`.
///
/// # Safety
/// `descriptor` stays open during the call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn caulk_private_replay(descriptor: c_int) -> *mut c_char {
    json(|| {
        // SAFETY: as the caller promises.
        let file = unsafe { BorrowedFd::borrow_raw(descriptor) }.try_clone_to_owned();
        match file.map_err(ParseError::from).and_then(|file| parse::read(File::from(file))) {
            Ok(trace) => json!({"needs": replay::needs(&trace), "trace": trace}),
            Err(error) => json!({"error": error.to_string()}),
        }
    })
}
