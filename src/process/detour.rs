//! Redirects a function at its first instruction, for one that callers do not reach through a GOT slot.
//!
//! Only the few instructions that begin NVIDIA's entry points and glibc's `sigaction` and `kill` are known here.
//! The `retour` crate misplaces the offset in the comparison with which those of driver 595 begin.

use std::ffi::c_void;
use std::mem::transmute_copy;
use std::ptr::{self, NonNull};
use std::{io, iter};

use super::hooks::{Permit, Unhooked};
use super::linker::{self, Original};

const NEAR_JUMP: u8 = 0xe9;
const NEAR_JUMP_BYTES: usize = 5;
/// `jmp [rip]`, which the target's address follows.
const FAR_JUMP: [u8; 6] = [0xff, 0x25, 0, 0, 0, 0];
const PAGE: usize = 4096;

/// Sends every call of `function` to `hook`, and makes `original` lead to the function as it was.
///
/// # Safety
/// `function` has type `F` and stays loaded, and no jump lands inside its first five bytes. Nor is a thread stopped
/// there, which cannot be checked: redirect only what is seldom called, or before it is in use.
pub unsafe fn detour<F: Copy>(
    permit: &Permit,
    function: NonNull<c_void>,
    original: &Original<F>,
    hook: F,
) -> Result<(), Unhooked> {
    let start = function.as_ptr() as usize;
    // Threads may be calling it, so the jump goes in as one aligned word.
    if !start.is_multiple_of(size_of::<usize>()) {
        return Err(Unhooked::UnknownCode);
    }
    // SAFETY: the known instructions end within these bytes, and a library's code is followed by more of it.
    let code: [u8; 16] = unsafe { function.cast().read() };
    let page = page_near(start)?;
    // SAFETY: `F` is a pointer.
    let to_hook = far_jump(unsafe { transmute_copy(&hook) });
    let resume_at = page + to_hook.len();
    let contents = [to_hook, relocated(&code, start, resume_at).ok_or(Unhooked::UnknownCode)?].concat();
    let distance = i32::try_from(page.wrapping_sub(start + NEAR_JUMP_BYTES).cast_signed());
    let mut word = [NEAR_JUMP, 0, 0, 0, 0, code[5], code[6], code[7]];
    word[1..NEAR_JUMP_BYTES].copy_from_slice(&distance.map_err(io::Error::other)?.to_le_bytes());
    // SAFETY: the page is ours and is never unmapped. It is complete and executable before anything leads to it.
    unsafe {
        ptr::copy_nonoverlapping(contents.as_ptr(), page as *mut u8, contents.len());
        if libc::mprotect(page as *mut c_void, PAGE, libc::PROT_READ | libc::PROT_EXEC) != 0 {
            return Err(io::Error::last_os_error().into());
        }
        original.fill(resume_at);
        Ok(linker::overwrite(permit, function.cast().as_ptr(), usize::from_le_bytes(word))?)
    }
}

fn far_jump(target: usize) -> Vec<u8> {
    [&FAR_JUMP[..], &target.to_le_bytes()].concat()
}

/// The instructions that a jump at `from` displaces, fit to run at `to`, and then a jump to the rest.
fn relocated(code: &[u8], from: usize, to: usize) -> Option<Vec<u8>> {
    let mut moved = Vec::new();
    while moved.len() < NEAR_JUMP_BYTES {
        let rest = &code[moved.len()..];
        let (length, offset_at) = decode(rest)?;
        let mut instruction = rest.get(..length)?.to_vec();
        if let Some(at) = offset_at {
            let offset = instruction[at..].first_chunk_mut()?;
            let shifted = i32::from_le_bytes(*offset) as isize + from.wrapping_sub(to).cast_signed();
            *offset = i32::try_from(shifted).ok()?.to_le_bytes();
        }
        moved.extend(instruction);
    }
    moved.extend(far_jump(from + moved.len()));
    Some(moved)
}

/// The first instruction's length, and where it has an offset from its own address, if it has one.
fn decode(code: &[u8]) -> Option<(usize, Option<usize>)> {
    Some(match code {
        [0xf3, 0x0f, 0x1e, 0xfa, ..] => (4, None),         // endbr64
        [0x50..=0x57, ..] => (1, None),                    // push
        [0x41, 0x50..=0x57, ..] => (2, None),              // push, from r8 on
        [0x89, 0xc0..=0xff, ..] => (2, None),              // mov between registers
        [0x40..=0x4f, 0x89, 0xc0..=0xff, ..] => (3, None), // the same, with a prefix
        [0x48, 0x83, 0xec, ..] => (4, None),               // sub rsp, a byte
        [0x48, 0x81, 0xec, ..] => (7, None),               // sub rsp, a word
        [0x48, 0x8d, 0x3d, ..] => (7, Some(3)),            // lea rdi, [rip + offset]
        [0x8d, 0x47, ..] => (3, None),                     // lea eax, [rdi + a byte]
        [0xb8, ..] => (5, None),                           // mov eax, a word
        [0x83, 0xf8, ..] => (3, None),                     // cmp eax, a byte
        [0x81, 0x3d, ..] => (10, Some(2)),                 // cmp [rip + offset], a word
        [NEAR_JUMP, ..] => (NEAR_JUMP_BYTES, Some(1)),     // another tool's detour
        _ => return None,
    })
}

/// Maps a page in the nearest gap that takes one. Offsets reach only 2 GiB.
fn page_near(address: usize) -> io::Result<usize> {
    let mapped = linker::protections()?;
    let gaps = iter::zip(&mapped, mapped.iter().skip(1)).map(|(low, high)| low.0.end..high.0.start);
    let nearest_end =
        |gap: std::ops::Range<usize>| if gap.start > address { gap.start } else { gap.end - PAGE };
    let mut places: Vec<usize> = gaps.filter(|gap| !gap.is_empty()).map(nearest_end).collect();
    places.sort_unstable_by_key(|place| place.abs_diff(address));
    let take = |place: usize| {
        let (rights, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: the place is only a hint, so nothing is replaced, and a page that lands elsewhere goes back.
        unsafe {
            let page = libc::mmap(place as *mut c_void, PAGE, rights, flags, -1, 0);
            if page != libc::MAP_FAILED && page as usize != place {
                libc::munmap(page, PAGE);
            }
            page as usize == place
        }
    };
    places.into_iter().find(|&place| take(place)).ok_or_else(|| io::ErrorKind::OutOfMemory.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    const FROM: usize = 0x7f00_0000_1000;
    /// How `cuStreamBeginCapture_v2` begins in two of NVIDIA's drivers.
    const DRIVER_575: [u8; 12] = [0x55, 0x48, 0x89, 0xe5, 0x41, 0x54, 0x48, 0x83, 0xec, 0x08, 0x81, 0x3d];
    const DRIVER_595: [u8; 12] = [0x81, 0x3d, 0xae, 0x40, 0x3b, 0x05, 0x00, 0xba, 0x1c, 0x32, 0x74, 0x34];

    #[test]
    fn whole_instructions_move_and_then_lead_back() {
        let moved = relocated(&DRIVER_575, FROM, FROM + PAGE).unwrap();
        assert_eq!(moved, [&DRIVER_575[..6], &far_jump(FROM + 6)].concat());
    }

    #[test]
    fn an_offset_keeps_its_target_and_the_number_after_it_is_untouched() {
        let mut expected = [&DRIVER_595[..10], &far_jump(FROM + 10)].concat();
        expected[3] -= 0x10;
        assert_eq!(relocated(&DRIVER_595, FROM, FROM + PAGE), Some(expected));
    }

    #[test]
    fn an_unknown_instruction_or_a_target_out_of_reach_is_refused() {
        let branch = [0x55, 0x74, 0x02, 0x55, 0x55, 0x55];
        assert_eq!(relocated(&branch, FROM, FROM + PAGE), None);
        assert_eq!(relocated(&DRIVER_595, FROM, FROM - (1 << 31)), None);
    }
}
