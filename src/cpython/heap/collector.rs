//! Lists the objects that the cycle collector tracks.
//!
//! `gc.get_objects()` cannot be interrupted and writes to every object, so the collector's own rings are read.

use std::ffi::c_int;

use super::{Heap, Object};
use crate::cpython::threshold;

/// Precedes each tracked object. The low bits of both words are flags.
#[repr(C)]
struct Header {
    next: usize,
    previous: usize,
}

/// The interpreter keeps three of these side by side, youngest first.
#[repr(C)]
struct Generation {
    ring: Header,
    threshold: c_int,
    count: c_int,
}

const FLAGS: usize = 0b11;

/// # Safety
/// `header` is the address of a header in a ring.
unsafe fn neighbours(header: usize) -> Header {
    // SAFETY: the caller vouches for the address.
    let Header { next, previous } = unsafe { (header as *const Header).read() };
    Header { next: next & !FLAGS, previous: previous & !FLAGS }
}

/// Youngest first. `None` unless the collector's thresholds are found where the generations should be.
pub fn tracked<'py>(python: &Heap<'py>) -> Option<impl Iterator<Item = Object<'py>> + use<'py>> {
    // SAFETY: the GIL is held for `'py`.
    let thresholds = unsafe { threshold::in_force() }?;
    // SAFETY: a list has a header. The youngest object is last in its ring, so the ring's head comes next.
    let youngest = python.with_youngest(|list| unsafe { neighbours(list - size_of::<Header>()).next })?;
    let heads = [0, 1, 2].map(|age| youngest + age * size_of::<Generation>());
    let as_expected = heads.into_iter().zip(thresholds).all(|(head, threshold)| {
        // SAFETY: whatever its layout, the interpreter's state goes on well past the youngest generation.
        let generation = unsafe { &*(head as *const Generation) };
        generation.threshold == threshold && generation.ring.next != 0 && generation.ring.previous != 0
    });
    as_expected.then(|| {
        heads.into_iter().flat_map(|head| {
            let mut header = head;
            // SAFETY: a ring leads back to its head, and each other header is followed by its object.
            std::iter::from_fn(move || unsafe {
                header = neighbours(header).previous;
                if header == head { None } else { Object::at(header + size_of::<Header>()) }
            })
        })
    })
}
