//! A block from the C interface, filled with its own bytes and declared to the simulator's audit.
#![allow(dead_code, reason = "each of the two programs uses a part")]

use std::ffi::c_void;
use std::os::fd::RawFd;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{LazyLock, OnceLock};
use std::{env, panic};

use caulk::types::{Address, Device, KIB};

use crate::allocator::{devices, exports, usage};
use crate::gpu::{self, Queue};
use crate::{caulk_free, caulk_malloc, caulk_record_stream};

/// What a trial does around each call into the library.
pub static AROUND_CALLS: OnceLock<fn(&mut dyn FnMut())> = OnceLock::new();

pub fn in_library<T>(call: impl FnOnce() -> T) -> T {
    let Some(around) = AROUND_CALLS.get() else { return call() };
    let (mut call, mut result) = (Some(call), None);
    around(&mut || result = call.take().map(|call| call()));
    result.unwrap()
}

pub struct Block {
    pub address: u64,
    pub size: u64,
    pub owner: Queue,
    mark: u64,
}

impl Block {
    pub fn allocate(size: u64, owner: Queue) -> Option<Self> {
        static MARKS: AtomicU64 = AtomicU64::new(1);
        let address = in_library(|| caulk_malloc(size as usize, owner.device, owner.handle())) as u64;
        if address == 0 {
            return None;
        }
        owner.named(|stream| gpu::simgpu_block_allocated(address, size, stream));
        gpu::audit();
        let block = Self { address, size, owner, mark: MARKS.fetch_add(1, Relaxed) };
        // SAFETY: the simulator backs a live block with host memory, and the block is ours.
        block.marked_words().for_each(|word| unsafe { word.write_volatile(block.mark) });
        owner.launch();
        Some(block)
    }

    /// Lets `reader` use the block, and says so through an address inside it.
    pub fn share(&self, reader: Queue, offset: u64) {
        in_library(|| caulk_record_stream((self.address + offset % self.size) as _, reader.handle()));
        reader.named(|stream| gpu::simgpu_block_shared(self.address, stream));
        reader.launch();
    }

    /// Exports the block for another process, and gives its descriptors unless the driver refuses.
    pub fn send(&self) -> Option<Vec<RawFd>> {
        let descriptors = in_library(|| exports::export(Address(self.address))).ok()?.descriptors;
        // SAFETY: it only asks whether the descriptor is open.
        let flags = |&number: &RawFd| unsafe { libc::fcntl(number, libc::F_GETFD) };
        assert!(descriptors.iter().map(flags).all(|flags| flags == libc::FD_CLOEXEC));
        Some(descriptors)
    }

    /// Reads the block on another stream as FSDP2 does: with events, and no `record_stream`.
    pub fn read_unannounced(&self, reader: Queue) {
        reader.wait_for(self.owner);
        reader.launch();
        self.owner.wait_for(reader);
    }

    pub fn verify(&self) {
        // SAFETY: as in `allocate`.
        let is_intact = self.marked_words().all(|word| unsafe { word.read_volatile() } == self.mark);
        assert!(is_intact, "the bytes of the live block at {:#x} were overwritten", self.address);
    }

    pub fn free(self) {
        self.verify();
        gpu::simgpu_block_freeing(self.address);
        self.free_unaudited();
    }

    pub fn free_unaudited(&self) {
        let Queue { device, .. } = self.owner;
        in_library(|| {
            caulk_free(self.address as *mut c_void, self.size as usize, device, self.owner.handle())
        });
    }

    /// Both ends, and each multiple of a stride between them, where overlapping blocks would both write.
    fn marked_words(&self) -> impl Iterator<Item = *mut u64> {
        static IS_BACKED: LazyLock<bool> = LazyLock::new(|| env::var("SIMGPU_BACKING").as_deref() != Ok("0"));
        let stride = if self.size <= 64 * KIB { 512 } else { 128 * KIB };
        let end = self.address + self.size / 8 * 8;
        let inner = (self.address.next_multiple_of(stride)..end).step_by(stride as usize);
        let words = [self.address, end - 8].into_iter().chain(inner);
        words.take(if *IS_BACKED && self.size >= 8 { usize::MAX } else { 0 }).map(|word| word as *mut u64)
    }
}

/// A size up to `largest`, uniform on a logarithmic scale.
pub fn any_size(rng: &mut fastrand::Rng, largest: u64) -> u64 {
    (largest as f64).powf(0.2 + 0.8 * rng.f64()) as u64
}

/// The library catches its own panics, which must fail a trial all the same.
pub fn exit_at_any_panic() {
    let describe = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        describe(panic);
        // SAFETY: it has no preconditions.
        unsafe { libc::_exit(101) }
    }));
}

/// Captures a graph on `queue`, announced as PyTorch announces it, while `meanwhile` runs.
pub fn capture(queue: Queue, mode: u32, meanwhile: impl FnOnce()) {
    let device = Device::new(queue.device).unwrap();
    in_library(|| devices::capture_began(device));
    capture_unannounced(queue, mode, meanwhile);
    in_library(|| devices::capture_ended(device));
}

/// As another library does it, so that only the driver tells of it.
pub fn capture_unannounced(queue: Queue, mode: u32, meanwhile: impl FnOnce()) {
    assert_eq!(gpu::cuStreamBeginCapture_v2(queue.stream, mode), 0);
    queue.launch();
    meanwhile();
    let mut graph = 0;
    assert_eq!(gpu::cuStreamEndCapture(queue.stream, &mut graph), 0, "a graph capture was broken");
    gpu::cuGraphDestroy(graph);
}

/// Once every block is freed and the cache is emptied, the driver must have it all back.
pub fn assert_all_returned(devices: i32) {
    gpu::audit();
    for device in 0..devices {
        let now = usage::statistics(Device::new(device).unwrap());
        let [bytes, blocks, reserved] =
            [now.live_bytes, now.live_blocks, now.reserved_bytes].map(|of| of.all.current);
        let held = [bytes, blocks, reserved, gpu::simgpu_physical_bytes(device)];
        assert_eq!(held, [0; 4], "live bytes, blocks, reserved and physical bytes on device {device}");
    }
    let held = gpu::inventory();
    assert_eq!([held.handles, held.mappings, held.address_bytes], [0; 3], "{held:?} was lost");
}
