//! Tensors that go to another process, in the format of PyTorch's expandable segments.
//!
//! torch counts the receivers of a block, and does not free it until they have all let go. PyTorch's own
//! allocator does the receiving, so a receiver needs no caulk.

use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::{fs, process};

use super::{receipts, torch};
use crate::allocator::devices;
use crate::allocator::exports::{self, ExportError, Exported};
use crate::process::{files, lending};
use crate::torch::c10::errors::{contained, quietly, throw};
use crate::torch::c10::{CppString, LIBTORCH_CUDA, Object, symbol};
use crate::types::{Address, Device, MIB, Size};
use crate::{say_once, sites};

const EXPANDABLE: u8 = b'e';
/// The kind of handle that version 3 names.
const DESCRIPTORS: u64 = 1;
const NO_DESCRIPTOR: i32 = -1;

const KEEP_PYTORCHS: &str = "run the sender with CAULK=watch, which keeps PyTorch's allocator";
const YAMA: &str = "With kernel.yama.ptrace_scope above 0, a process can receive CUDA tensors from caulk's pool \
    only if it is an ancestor of the sender. Set that to 0, or have the sender call \
    ctypes.CDLL(None).prctl(0x59616d61, os.getpid(), 0, 0, 0) to admit its own children";

static HAS_SENT: AtomicBool = AtomicBool::new(false);

/// `ShareableHandle`. It holds a `std::string`, so it must be built in place.
#[repr(C)]
pub struct Shareable {
    offset: u64,
    handle: CppString,
}

pub unsafe extern "C-unwind" fn send(
    out: *mut Shareable,
    _: *mut Object,
    block: *mut c_void,
) -> *mut Shareable {
    type Share = unsafe extern "C-unwind" fn(*mut Shareable, *mut Object, *mut c_void) -> *mut Shareable;
    let (native, address) = (torch().native, Address(block as u64));
    if !devices::owns(address) {
        // SAFETY: the arguments are torch's own.
        return unsafe { native.method::<Share>("shareIpcHandle")(out, native.object, block) };
    }
    let (exported, excuse) = match contained(|| export(address)) {
        Ok(exported) => (exported, String::new()),
        Err(why) if contained(is_feeding_a_queue) => {
            // A receiver that has no caulk can only say that the descriptor is bad.
            say_once!("{why}");
            (Exported { descriptors: vec![NO_DESCRIPTOR], page_size: 2 * MIB, offset: 0, stamp: 0 }, why)
        }
        Err(why) => throw(&why),
    };
    let handle = contained(|| encode(&exported, &excuse));
    // SAFETY: `out` is where the caller wants the result, and holds nothing yet.
    unsafe {
        (&raw mut (*out).offset).write(exported.offset);
        CppString::construct(&raw mut (*out).handle, &handle);
    }
    out
}

fn export(address: Address) -> Result<Exported, String> {
    if !HAS_SENT.load(Relaxed) {
        // A receiver that has no caulk could only say "Operation not permitted".
        check_access_to(process::id())?;
        if is_under_yama() && !is_privileged() {
            say_once!("{YAMA}, or {KEEP_PYTORCHS}.");
        }
        HAS_SENT.store(true, Relaxed);
    }
    receipts::release_now_and_then();
    exports::export(address).map_err(|error| {
        let remedy = match error {
            ExportError::OutOfDescriptors => "Raise `ulimit -n`",
            _ => "Send tensor.cpu()",
        };
        format!("caulk cannot send this CUDA tensor, because {error}. {remedy}, or {KEEP_PYTORCHS}.")
    })
}

/// A queue's own thread drops an item that it cannot pickle, and the receiver then waits for ever. So there
/// the error travels in the handle. With no stack to tell by, it does too.
fn is_feeding_a_queue() -> bool {
    let frames = sites::describe(sites::current()).frames;
    frames.is_empty()
        || frames.iter().any(|frame| frame.function.ends_with("_feed") && frame.file.ends_with("/queues.py"))
}

fn is_version_3() -> bool {
    torch().native.slots.is_at_least(13)
}

/// A receiver reads as far as the descriptors, but caches its mappings by all the bytes. What follows them
/// keeps it from taking new pages, or a new process with an old pid, for ones that it has mapped.
fn encode(exported: &Exported, excuse: &str) -> Vec<u8> {
    let mut bytes = vec![2 + u8::from(is_version_3()), EXPANDABLE];
    let header = [process::id().into(), exported.page_size, exported.descriptors.len() as u64];
    bytes.extend(header.into_iter().chain(is_version_3().then_some(DESCRIPTORS)).flat_map(u64::to_le_bytes));
    bytes.extend(exported.descriptors.iter().flat_map(|number| number.to_le_bytes()));
    bytes.extend(exported.stamp.to_le_bytes());
    bytes.extend(excuse.as_bytes());
    // The length is now odd, or long. One of 64 would be read as a handle of `cudaIpcGetMemHandle`.
    bytes.extend(receipts::signature());
    bytes
}

/// What [`encode`] put in a handle of ours, for a block that could not be sent.
fn excuse_in(handle: &[u8]) -> Option<String> {
    let after_header = handle.get(2 + 8 * (3 + usize::from(is_version_3()))..)?;
    let rest = after_header.strip_prefix(&NO_DESCRIPTOR.to_le_bytes())?;
    let excuse = rest.get(size_of::<u64>()..rest.len().checked_sub(receipts::signature().len())?)?;
    Some(String::from_utf8_lossy(excuse).into_owned())
}

/// `out` is where the resulting `std::shared_ptr` goes.
pub unsafe extern "C-unwind" fn receive(
    out: *mut c_void,
    _: *mut Object,
    handle: *mut CppString,
) -> *mut c_void {
    type Open = unsafe extern "C-unwind" fn(*mut c_void, *mut Object, *mut CppString) -> *mut c_void;
    // SAFETY: a string that is passed by value arrives as a pointer.
    let bytes = unsafe { (*handle).bytes() };
    if let &[_, EXPANDABLE, a, b, c, d, ..] = bytes
        && receipts::signer_of(bytes).is_some()
        && let Some(why) =
            contained(|| excuse_in(bytes).or_else(|| check_access_to(u32::from_le_bytes([a, b, c, d])).err()))
    {
        throw(&why);
    }
    let native = torch().native;
    // SAFETY: the arguments are torch's own.
    unsafe { native.method::<Open>("getIpcDevPtr")(out, native.object, handle) }
}

/// Fails if the kernel forbids taking descriptors from `sender`. Other failures are left to PyTorch.
fn check_access_to(sender: u32) -> Result<(), String> {
    static ALLOWED: AtomicU32 = AtomicU32::new(0);
    if ALLOWED.load(Relaxed) == sender {
        return Ok(());
    }
    let refusal = |pid| lending::may_take_from(pid).err().and_then(|error| error.raw_os_error());
    let is_forbidden = |pid| matches!(refusal(pid), Some(libc::EPERM | libc::EACCES));
    let cause = match refusal(sender) {
        None => {
            ALLOWED.store(sender, Relaxed);
            return Ok(());
        }
        Some(libc::ENOSYS) => {
            "This kernel or sandbox has no pidfd_getfd. Use Linux 5.6 or later, with \
             `docker run --cap-add=SYS_PTRACE` in a container"
        }
        Some(libc::EPERM | libc::EACCES) if is_forbidden(process::id()) => {
            "The container forbids pidfd_getfd. Start it with `docker run --cap-add=SYS_PTRACE`, or add \
             SYS_PTRACE to the pod's securityContext.capabilities"
        }
        Some(libc::EPERM) if is_under_yama() => YAMA,
        Some(libc::EPERM) => {
            "pidfd_getfd needs the right to trace the sender. Run both as one user, or grant SYS_PTRACE"
        }
        Some(_) => return Ok(()),
    };
    Err(format!("caulk cannot pass this CUDA tensor between processes. {cause}, or {KEEP_PYTORCHS}."))
}

fn is_under_yama() -> bool {
    let scope = files::apart(|| fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope"));
    scope.is_ok_and(|scope| scope.trim() != "0")
}

/// Yama admits a process to one that is not its descendant only if it may trace anything.
fn is_privileged() -> bool {
    lending::may_take_from(std::os::unix::process::parent_id()).is_ok()
}

/// Frees the sent blocks that the job has dropped and no receiver holds any more. Says whether there were any.
///
/// PyTorch's allocator does the like whenever its cache has no block. Hold no lock: the frees come back to us.
pub fn collect() -> bool {
    if !HAS_SENT.load(Relaxed) {
        return false;
    }
    release_for_the_dead();
    let before = exports::ended();
    // SAFETY: the function takes its own locks.
    torch().collect_sent.is_some_and(|collect| unsafe { collect() } && exports::ended() > before)
}

pub type Collect = unsafe extern "C-unwind" fn() -> bool;

pub fn find_collect() -> Option<Collect> {
    // SAFETY: the type follows the mangled name.
    unsafe { symbol(LIBTORCH_CUDA, c"_ZN5torch14CudaIPCCollectEv").ok() }
}

/// Lets go on behalf of receivers that have ended. The blocks are freed when torch next collects.
pub fn release_for_the_dead() {
    if HAS_SENT.load(Relaxed) {
        quietly(receipts::release);
    }
}

/// A line for an out-of-memory error, if sent blocks have a part in it.
pub fn account_for(device: Device) -> Option<String> {
    let blocks = HAS_SENT.load(Relaxed).then(|| exports::blocks(device))?;
    let bytes: u64 = blocks.iter().map(|&(_, size)| size).sum();
    (bytes > 0).then(|| {
        format!("{} was sent to other processes, and stays until every receiver has dropped it.", Size(bytes))
    })
}
