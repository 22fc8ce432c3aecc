//! Harmless writes, for the Python package, and the wait for them at exit.

use std::ffi::{CStr, OsStr, c_char};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::slice;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use super::guard::{guarded, json};
use crate::process::{files, stderr, termination};
use crate::report::file;
use crate::report::text::printable;

/// Runs after every `atexit` handler, since those may write too.
#[used]
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = {
    extern "C" fn at_exit() {
        guarded(false, || files::settle(Duration::from_secs(5)));
        guarded(false, || stderr::QUEUE.settle(Duration::from_millis(500)));
    }
    at_exit
};

/// # Safety
/// `text` points to `length` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn caulk_private_say(text: *const u8, length: usize) {
    // SAFETY: as the caller promises.
    let text = unsafe { slice::from_raw_parts(text, length) };
    guarded((), || stderr::send(text.to_vec()));
}

#[unsafe(no_mangle)]
pub extern "C" fn caulk_private_disown_stderr() {
    stderr::disown();
}

#[unsafe(no_mangle)]
pub extern "C" fn caulk_private_settle() -> bool {
    guarded(false, || files::settle(files::PATIENCE))
}

#[unsafe(no_mangle)]
pub extern "C" fn caulk_private_expect_termination() {
    guarded((), file::expect_termination);
    guarded((), termination::prepare);
}

/// The caller keeps the GIL, so that Python code cannot be setting a handler meanwhile.
#[unsafe(no_mangle)]
pub extern "C" fn caulk_private_hear_sigterm() {
    guarded((), termination::listen);
}

/// Replaces the Prometheus file. Answers with the words for the first failure, or null.
///
/// # Safety
/// Both are C strings.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn caulk_private_write_metrics(
    path: *const c_char,
    text: *const c_char,
) -> *mut c_char {
    static HAS_FAILED: AtomicBool = AtomicBool::new(false);
    // SAFETY: as the caller promises.
    let (path, text) = unsafe { (CStr::from_ptr(path).to_bytes(), CStr::from_ptr(text).to_bytes().to_vec()) };
    let (path, bytes) = (PathBuf::from(OsStr::from_bytes(path)), text.len());
    let write = move || {
        file::make_folder_of(&path);
        let error = files::replace(&path, |mut new| new.write_all(&text)).err()?;
        let words = format!("cannot write {} (CAULK_PROMETHEUS): {error}. The job goes on.", path.display());
        (!HAS_FAILED.swap(true, Ordering::Relaxed)).then(|| printable(&words))
    };
    // Figures that find the queue full are no loss, since newer ones follow.
    json(|| files::write(bytes, None, write).unwrap_or(None))
}
