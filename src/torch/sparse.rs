//! Finds the data of a sparse tensor. torch's own accessors make new tensors, and release the GIL to do so.
//!
//! The kernel does all the reading, so another layout, or a race with an operation, only gives no address.

use std::ffi::CStr;
use std::sync::OnceLock;

use crate::cpython::layout::{Careful, Memory};
use crate::process::linker;

/// A `TensorImpl` has its storage here, and a `StorageImpl` its data: after a virtual table and the counts.
const FIRST_FIELD: usize = 16;
/// The members of a subclass begin in this range of offsets, which depends on the release.
const MEMBERS: std::ops::Range<usize> = 160..256;

/// Where the indices and the values of this `TensorImpl` begin. Nothing, unless it is sparse.
pub fn parts(tensor: usize) -> Vec<usize> {
    let data = |part: usize| word(word(part + FIRST_FIELD)?.checked_add(FIRST_FIELD)?);
    let (_, found) = members(tensor).unwrap_or_default();
    found.into_iter().filter_map(data).filter(|&address| address != 0).collect()
}

/// Only the layout by coordinates has the flag. It follows the two members.
pub fn is_uncoalesced(tensor: usize) -> bool {
    members(tensor)
        .is_some_and(|(offset, found)| found.len() == 2 && Careful.read(tensor + offset + 16) == Some([0]))
}

/// The virtual tables of a dense tensor, and of the two layouts.
pub(super) fn classes() -> [Option<usize>; 3] {
    static CLASSES: OnceLock<[Option<usize>; 3]> = OnceLock::new();
    *CLASSES.get_or_init(|| {
        [c"_ZTVN3c1010TensorImplE", c"_ZTVN2at16SparseTensorImplE", c"_ZTVN2at19SparseCsrTensorImplE"]
            .map(virtual_table)
    })
}

/// The dense tensors that a sparse one consists of, and the offset of the first.
fn members(tensor: usize) -> Option<(usize, Vec<usize>)> {
    let [dense, coordinates, compressed] = classes();
    let count = match Some(word(tensor)?) {
        class if class == coordinates => 2,
        class if class == compressed => 3,
        _ => return None,
    };
    MEMBERS.step_by(8).find_map(|offset| {
        let member = |index: usize| word(tensor + offset + 8 * index).filter(|&part| word(part) == dense);
        Some((offset, (0..count).map(member).collect::<Option<_>>()?))
    })
}

fn word(address: usize) -> Option<usize> {
    Careful.read(address).map(usize::from_ne_bytes)
}

/// As objects point at it: past the offset to the top, and the type's description.
fn virtual_table(symbol: &CStr) -> Option<usize> {
    linker::find(c"libtorch_cpu.so", symbol).map(|table| table.addr().get() + 16)
}
