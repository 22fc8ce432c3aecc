//! Hears of every graph capture in the process from the driver itself, whichever library starts it.
//!
//! A fence breaks any capture on its device, and no call says whether one is open. Libraries get at the
//! driver through `dlsym` and `cuGetProcAddress`, so both must lead to the functions that are patched.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicUsize, Ordering};

use super::devices;
use crate::driver::cuda;
use crate::process::detour::detour;
use crate::process::fork::ForkLock;
use crate::process::hooks::{self, Unhooked};
use crate::process::linker::{self, Original};
use crate::types::{Device, Stream};

/// Each call below takes its stream first, and then at most five more words, all in registers.
type Call = unsafe extern "C" fn(u64, u64, u64, u64, u64, u64) -> u32;

/// The ends come first, so that no capture is heard to begin whose end would be missed.
const CALLS: [(&CStr, Call); 12] = [
    (c"cuStreamEndCapture", end::<0>),
    (c"cuStreamEndCapture_ptsz", end::<1>),
    (c"cuStreamDestroy", destroy::<2>),
    (c"cuStreamDestroy_v2", destroy::<3>),
    (c"cuStreamBeginCapture", begin::<4>),
    (c"cuStreamBeginCapture_ptsz", begin::<5>),
    (c"cuStreamBeginCapture_v2", begin::<6>),
    (c"cuStreamBeginCapture_v2_ptsz", begin::<7>),
    (c"cuStreamBeginCaptureToGraph", begin::<8>),
    (c"cuStreamBeginCaptureToGraph_ptsz", begin::<9>),
    (c"cuStreamBeginRecaptureToGraph", begin::<10>),
    (c"cuStreamBeginRecaptureToGraph_ptsz", begin::<11>),
];

static ORIGINALS: [Original<Call>; CALLS.len()] = [const { Original::new() }; CALLS.len()];
static OPEN: ForkLock<Vec<Capture>> = ForkLock::new();
static HOLDS: AtomicUsize = AtomicUsize::new(0);

/// Unless this succeeds, no fence may be recorded. It does not start the driver.
pub fn listen() -> Result<(), Unhooked> {
    hooks::CAPTURES.install(|permit| {
        let find = |name| linker::find(cuda::LIBRARY, name);
        find(CALLS[0].0).ok_or(Unhooked::NotLoaded)?;
        for (&(name, hook), original) in CALLS.iter().zip(&ORIGINALS) {
            // SAFETY: `Call` passes on all the arguments of each, and `find` keeps the driver loaded.
            find(name).map_or(Ok(()), |function| unsafe { detour(permit, function, original, hook) })?;
        }
        let is_patched = |function| CALLS.iter().any(|&(name, _)| find(name) == Some(function));
        looked_up().into_iter().all(is_patched).then_some(()).ok_or(Unhooked::Bypassed)
    })
}

/// What the CUDA runtime is given for beginning and ending a capture, with either kind of default stream.
fn looked_up() -> Vec<NonNull<c_void>> {
    type LookUp = unsafe extern "C" fn(*const c_char, *mut *mut c_void, c_int, u64, *mut c_int) -> u32;
    const CUDA_12: c_int = 12_000;
    // An older driver has no fences to record.
    let Some(look_up) = linker::find(cuda::LIBRARY, c"cuGetProcAddress_v2") else { return Vec::new() };
    let one = |name: &CStr, flags| {
        let mut function = ptr::null_mut();
        // SAFETY: the type is that of cuda.h, the name is terminated, and the pointers are to locals.
        unsafe {
            mem::transmute::<NonNull<c_void>, LookUp>(look_up)(
                name.as_ptr(),
                &mut function,
                CUDA_12,
                flags,
                &mut 0,
            )
        };
        NonNull::new(function)
    };
    let names = [c"cuStreamBeginCapture", c"cuStreamEndCapture"];
    names.into_iter().flat_map(|name| [one(name, 1), one(name, 2)]).flatten().collect()
}

#[inline(always)]
pub fn any_open() -> bool {
    HOLDS.load(Ordering::Relaxed) != 0
}

/// Whether work on `stream` is going into a graph.
#[inline(always)]
pub fn includes(stream: Stream) -> bool {
    any_open() && cuda::is_capturing(stream)
}

/// Holds every pool still for as long as it exists, since a stream of any device may join a capture.
struct Capture {
    stream: Stream,
    devices: Vec<Device>,
}

impl Capture {
    fn on(stream: Stream) -> Self {
        let capture = Self { stream: stream.canonical(), devices: cuda::visible_devices() };
        HOLDS.fetch_add(1, Ordering::Relaxed);
        let own = cuda::device_of(stream).ok();
        for &device in &capture.devices {
            match own.is_none_or(|own| own == device) {
                true => devices::capture_began(device),
                false => devices::capture_began_elsewhere(device),
            }
        }
        capture
    }

    fn take(stream: Stream) -> Option<Self> {
        let (mut open, stream) = (OPEN.lock(), stream.canonical());
        open.iter().position(|capture| capture.stream == stream).map(|at| open.swap_remove(at))
    }
}

impl Drop for Capture {
    fn drop(&mut self) {
        self.devices.drain(..).for_each(devices::capture_ended);
        HOLDS.fetch_sub(1, Ordering::Relaxed);
    }
}

/// The legacy stream cannot capture, so a null handle that does is the thread's own.
fn named(handle: u64) -> Stream {
    if Stream(handle).is_created() { Stream(handle) } else { Stream::PER_THREAD }
}

unsafe extern "C" fn begin<const CALL: usize>(handle: u64, b: u64, c: u64, d: u64, e: u64, f: u64) -> u32 {
    let capture = catch_unwind(|| Capture::on(named(handle))).ok();
    // SAFETY: this is the hook for that call, and the arguments are its caller's.
    let status = unsafe { ORIGINALS[CALL].get()(handle, b, c, d, e, f) };
    keep_if(capture, || status == 0);
    status
}

unsafe extern "C" fn end<const CALL: usize>(handle: u64, b: u64, c: u64, d: u64, e: u64, f: u64) -> u32 {
    let stream = named(handle);
    // Before the call, after which another thread may begin the next capture on this stream.
    let capture = catch_unwind(|| Capture::take(stream));
    // SAFETY: as in `begin`.
    let status = unsafe { ORIGINALS[CALL].get()(handle, b, c, d, e, f) };
    // Some errors end a capture, and others leave it open.
    keep_if(capture.ok().flatten(), || status != 0 && cuda::is_capturing(stream));
    status
}

/// A library that meets an error may destroy its stream, and never end the capture.
unsafe extern "C" fn destroy<const CALL: usize>(handle: u64, b: u64, c: u64, d: u64, e: u64, f: u64) -> u32 {
    let capture = catch_unwind(|| {
        Device::all().for_each(|device| devices::forget_stream(device, Stream(handle)));
        Capture::take(Stream(handle))
    });
    // SAFETY: as in `begin`.
    let status = unsafe { ORIGINALS[CALL].get()(handle, b, c, d, e, f) };
    keep_if(capture.ok().flatten(), || status != 0);
    status
}

fn keep_if(capture: Option<Capture>, is_open: impl FnOnce() -> bool) {
    let _ = catch_unwind(AssertUnwindSafe(|| {
        if let Some(capture) = capture.filter(|_| is_open()) {
            OPEN.lock().push(capture);
        }
    }));
}
