//! Stack capture and interning.
//!
//! A *site* is one distinct stack. A *line* is all the sites that share their innermost frame of the
//! user's own code and their [`Origin`]. An allocation hashes its thread's frames and finds the site
//! in a lock-free cache. Names and line numbers are worked out once, at a miss.

pub mod backward;
mod cache;
mod codes;
pub mod modules;
mod native;
pub mod python;
mod registry;
mod roles;
mod stack;

use std::sync::atomic::{AtomicU8, Ordering};

pub use registry::{Line, MAX_SITES, Site};
pub use roles::is_user_file;
pub use stack::{Frame, MAX_DEPTH, Origin};

use crate::cpython;
use crate::settings::settings;
use crate::types::{LineId, SiteId};

/// Where stacks come from.
static SOURCE: AtomicU8 = AtomicU8::new(UNDECIDED);
const NOWHERE: u8 = 0;
const PYTHON: u8 = 1;
const NATIVE: u8 = 2;
const UNDECIDED: u8 = 3;

/// The site of an allocation that this thread is making now.
#[inline]
pub fn current() -> SiteId {
    match SOURCE.load(Ordering::Acquire) {
        NOWHERE => SiteId::UNKNOWN,
        PYTHON => backward::charge(python::current::<true>()),
        NATIVE => native::current(),
        _ => decide_and_find(),
    }
}

/// A site with the same line as [`current`] but perhaps only the innermost frames, at a cost that does not
/// grow with the stack. None if they do not settle the line.
#[inline]
pub fn brief() -> Option<SiteId> {
    let entry = (SOURCE.load(Ordering::Acquire) == PYTHON).then(python::brief)?;
    (!entry.may_be_backward()).then(|| entry.site())
}

/// This thread's own Python stack, even where an allocation would be charged to a forward line.
pub fn own() -> SiteId {
    match SOURCE.load(Ordering::Acquire) {
        PYTHON => python::current::<true>().site(),
        _ => SiteId::UNKNOWN,
    }
}

/// [`current`] from inside `malloc`, whose caller may hold any lock. It reads only Python's stack.
pub fn current_without_waiting() -> SiteId {
    match SOURCE.load(Ordering::Acquire) {
        PYTHON => python::current::<false>().site(),
        _ => SiteId::UNKNOWN,
    }
}

#[cold]
fn decide_and_find() -> SiteId {
    decide();
    current()
}

/// For when nothing has called [`python::start`]: in a C program, or under `CUDAPluggableAllocator`.
pub fn decide() {
    let wanted = settings().sites;
    let source = if wanted && !cpython::is_running() { NATIVE } else { NOWHERE };
    let is_first = SOURCE.compare_exchange(UNDECIDED, source, Ordering::AcqRel, Ordering::Acquire).is_ok();
    if is_first && wanted && source == NOWHERE {
        python::start_soon();
    }
}

/// A site's frames and line. An id that was never handed out gives the site with no frames.
pub fn describe(site: SiteId) -> Site {
    native::name_new_sites();
    registry::lock().site(site)
}

pub fn describe_line(line: LineId) -> Line {
    registry::lock().line(line)
}

/// The line of every site so far, indexed by site.
pub fn lines_by_site() -> Vec<LineId> {
    native::name_new_sites();
    registry::lock().lines_by_site()
}
