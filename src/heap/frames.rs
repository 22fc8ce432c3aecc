//! Reads a frame's variables. Before 3.13, `f_locals` copies them into a dictionary that keeps them alive.

use super::Object;

/// The frame's first `count` slots, or `None` on a version whose layout is not known.
///
/// # Safety
/// `frame` is a frame object of CPython 3.`minor`, whose code has `count` local, cell and free variables.
pub unsafe fn slots<'py>(frame: Object<'py>, minor: u32, count: usize) -> Option<Vec<Option<Object<'py>>>> {
    let first = match minor {
        10 => frame.address() + 352,
        // SAFETY: the object points at the interpreter's frame, and takes a copy when that one ends.
        11 | 12 => 72 + unsafe { frame.field::<usize>(24) },
        _ => return None,
    };
    // SAFETY: each slot is null or owns a reference.
    Some((0..count).map(|index| unsafe { Object::at(*(first as *const usize).add(index)) }).collect())
}
