//! Tells the classes that extensions define, whose instances may own memory that the walk cannot see.

use std::ffi::CStr;
use std::iter::successors;
use std::ops::Range;

use super::Object;
use crate::cpython::layout::object::{TYPE_BASE, TYPE_CALL, TYPE_DESTRUCTOR, TYPE_NAME};
use crate::process::elf;
use crate::process::fork::ForkLock;

/// What these define is small, or is counted otherwise, and a job has very many.
const KNOWN_FILES: [&str; 2] = ["/lib-dynload/", "/numpy/"];
/// The same. pybind11's classes share one destructor, so torch's cannot be told by their file.
const KNOWN_CLASSES: [&str; 3] = ["torch.", "pybind11_detail", "pybind11_builtins.pybind11_detail"];

static FILES: ForkLock<Vec<elf::File>> = ForkLock::new();

/// Call it before a walk that looks for extensions' objects.
pub fn note_libraries(files: Vec<elf::File>) {
    *FILES.lock() = files;
}

/// The addresses of the libraries, in order.
pub struct Extensions(Vec<Range<usize>>);

impl Extensions {
    /// `plain` is an instance of `object`.
    pub fn loaded(plain: Object<'_>) -> Self {
        // caulk wraps the destructor of code objects.
        let others = [destructor(plain.class()), (destructor as *const ()).addr()];
        let is_extension = |file: &&elf::File| {
            let path = file.path.to_string_lossy();
            !others.iter().any(|address| file.addresses.contains(address))
                && !KNOWN_FILES.iter().any(|part| path.contains(part))
        };
        let mut ranges: Vec<_> =
            FILES.lock().iter().filter(is_extension).map(|file| file.addresses.clone()).collect();
        ranges.sort_unstable_by_key(|range| range.start);
        Self(ranges)
    }

    /// Whether an extension's code frees the object. Its functions and classes are left out.
    pub fn own(&self, object: Object<'_>) -> bool {
        // SAFETY: every type has a base, which may be null, and which lives as long as it does.
        let classes = || successors(Some(object.class()), |class| unsafe { class.field(TYPE_BASE) });
        let is_known = |class: Object<'_>| {
            // SAFETY: every type has a name.
            let name = unsafe { CStr::from_ptr(class.field(TYPE_NAME)) }.to_bytes();
            KNOWN_CLASSES.iter().any(|start| name.starts_with(start.as_bytes()))
        };
        // SAFETY: every type has this slot.
        let is_callable = unsafe { object.class().field::<usize>(TYPE_CALL) } != 0;
        !is_callable && classes().any(|class| self.contain(destructor(class))) && !classes().any(is_known)
    }

    fn contain(&self, address: usize) -> bool {
        let next = self.0.partition_point(|range| range.end <= address);
        self.0.get(next).is_some_and(|range| range.contains(&address))
    }
}

fn destructor(class: Object<'_>) -> usize {
    // SAFETY: every type has this slot.
    unsafe { class.field(TYPE_DESTRUCTOR) }
}
