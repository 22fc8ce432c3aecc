//! Holds the pool still while a CUDA graph is being captured, since a fence or a wait would break it.
//!
//! torch does not always say when a failed capture is over. A pool that stood still for ever could
//! neither move pages nor reuse shared blocks, so holds are also checked against their streams.

use std::sync::Mutex;
use std::thread::{self, ThreadId};

use super::{lock, torch};
use crate::allocator::{self, devices};
use crate::torch::c10::errors::contained;
use crate::torch::c10::{DeviceIndex, Object, PoolId, checked_device};
use crate::types::{Device, Stream};

#[derive(Clone, Copy, PartialEq)]
pub enum Cause {
    Route(PoolId),
    /// From 2.13 torch also marks captures, whose routes then close and reopen around conditional nodes.
    Mark,
}

struct Hold {
    device: Device,
    stream: Stream,
    cause: Cause,
    thread: ThreadId,
    /// Whether the stream has been seen capturing. A hold comes a moment before its capture.
    has_started: bool,
}

static HOLDS: Mutex<Vec<Hold>> = Mutex::new(Vec::new());

pub fn begin(device: Device, stream: Stream, cause: Cause) {
    let mut holds = lock(&HOLDS);
    contained(|| devices::capture_began(device));
    holds.push(Hold { device, stream, cause, thread: thread::current().id(), has_started: false });
}

pub fn end(device: Device, cause: Cause) {
    let mut holds = lock(&HOLDS);
    // Marks have no name, so among those of several threads take this thread's latest.
    let thread = thread::current().id();
    let matches = |hold: &Hold| hold.device == device && hold.cause == cause;
    let position = holds.iter().rposition(|hold| matches(hold) && hold.thread == thread);
    let position = position.or_else(|| holds.iter().position(|hold| matches(hold) && cause != Cause::Mark));
    if let Some(position) = position {
        holds.remove(position);
        contained(|| devices::capture_ended(device));
    }
}

/// Ends the holds on a device whose captures were seen to start, and are over.
pub fn review(device: Device) {
    end_finished(|hold| hold.device == device, |hold| hold.has_started);
}

/// Ends the holds of captures that failed, and says whether there were any.
///
/// Call it only where this thread cannot be halfway into starting a capture.
pub fn forget_failed() -> bool {
    let thread = thread::current().id();
    end_finished(|_| true, |hold| hold.has_started || hold.thread == thread)
}

/// With those of other libraries.
pub fn any_open() -> bool {
    allocator::captures::any_open() || !lock(&HOLDS).is_empty()
}

fn end_finished(is_chosen: impl Fn(&Hold) -> bool, should_be_capturing: impl Fn(&Hold) -> bool) -> bool {
    let mut holds = lock(&HOLDS);
    let before = holds.len();
    holds.retain_mut(|hold| {
        if !is_chosen(hold) {
            return true;
        }
        let is_capturing = torch().functions.is_capturing(hold.stream);
        hold.has_started |= is_capturing;
        let is_over = !is_capturing && should_be_capturing(hold);
        if is_over {
            contained(|| devices::capture_ended(hold.device));
        }
        !is_over
    });
    holds.len() < before
}

type Mark = unsafe extern "C-unwind" fn(*mut Object, DeviceIndex);

pub unsafe extern "C-unwind" fn mark_begin(_: *mut Object, index: DeviceIndex) {
    let (torch, device) = (torch(), checked_device(index));
    // SAFETY: the argument is torch's own.
    unsafe { torch.native.method::<Mark>("markCaptureBegin")(torch.native.object, index) };
    begin(device, torch.functions.current_stream(device), Cause::Mark);
}

pub unsafe extern "C-unwind" fn mark_end(_: *mut Object, index: DeviceIndex) {
    let native = torch().native;
    // SAFETY: the argument is torch's own.
    unsafe { native.method::<Mark>("markCaptureEnd")(native.object, index) };
    end(checked_device(index), Cause::Mark);
}
