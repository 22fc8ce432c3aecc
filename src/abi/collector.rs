//! The collector's pause, for `caulk._native.collector`.

use super::guard::guarded;
use crate::cpython::api::Raw;
use crate::cpython::threshold;

/// # Safety
/// See [`threshold::take_over`].
#[unsafe(no_mangle)]
pub unsafe extern "C" fn caulk_private_collector_take_over(
    module: Raw,
    header_bytes: usize,
    is_free_threaded: bool,
) -> bool {
    // SAFETY: as the caller promises.
    guarded(None, || unsafe { threshold::take_over(module, header_bytes, is_free_threaded) }).is_some()
}

/// # Safety
/// This thread has the GIL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn caulk_private_collector_pause() -> bool {
    // SAFETY: as the caller promises.
    guarded(false, || unsafe { threshold::pause() })
}

/// # Safety
/// This thread has the GIL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn caulk_private_collector_resume() {
    // SAFETY: as the caller promises.
    guarded((), || unsafe { threshold::resume() });
}
