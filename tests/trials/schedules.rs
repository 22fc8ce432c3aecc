//! The allocator's own source, compiled again on shuttle's locks and run in many orders of its threads.
//!
//! The pool, the CUDA layer and the simulated GPU beneath it are the real ones. Shuttle finds deadlocks,
//! and the simulator's audit finds an order that misuses memory or breaks a capture.

#[allow(dead_code, unused_imports)]
#[path = "../../src/allocator/mod.rs"]
mod allocator;
mod block;
#[allow(unfulfilled_lint_expectations)]
#[expect(dead_code, reason = "only the sampler takes a lock without waiting")]
#[path = "../../src/process/fork.rs"]
mod fork;
mod gpu;

mod process {
    pub use caulk::process::*;

    pub(crate) use crate::{fork, sync};
}

/// Stands in for `src/process/sync.rs`.
mod sync {
    pub use shuttle::sync::{Mutex, Mutex as BriefMutex, MutexGuard, MutexGuard as BriefGuard};

    use caulk::process::hooks::Hook;

    type Handler = extern "C" fn();

    pub static FORK_HANDLERS: std::sync::Mutex<Vec<(&str, [Handler; 2])>> = std::sync::Mutex::new(Vec::new());

    pub fn at_fork(hook: &Hook, before: Handler, in_parent: Handler, _: Handler) {
        let mut handlers = FORK_HANDLERS.lock().unwrap();
        if handlers.iter().all(|&(name, _)| name != hook.name()) {
            handlers.push((hook.name(), [before, in_parent]));
        }
    }
}

use std::cell::{Cell, RefCell};
use std::env;
use std::ffi::c_void;
use std::sync::LazyLock;

use allocator::devices::{self, AllocError};
use allocator::{accounts, epochs, spilling, steps, usage};
use block::Block;
use caulk::types::{Address, Device, MIB, Memory, Stream};
use caulk::*;
use gpu::{GLOBAL_CAPTURE, Queue};
use serde_json::{Map, json};
use shuttle::scheduler::{DfsScheduler, PctScheduler, RandomScheduler, Schedule, Scheduler, Task, TaskId};
use shuttle::thread::{self, spawn};
use shuttle::{Config, FailurePersistence, Runner};

const DEVICES: i32 = 2;
const CAPACITY: u64 = 8 * MIB;
/// Two of these do not fit.
const LARGE: u64 = 6 * MIB;
const NOT_SUPPORTED: u32 = 801;

static QUEUES: LazyLock<[Queue; 4]> = LazyLock::new(|| [0, 0, 0, 1].map(Queue::create));

thread_local! {
    /// Shuttle's threads share one real thread, and so this.
    static DURING_A_WAIT: RefCell<Option<Block>> = const { RefCell::new(None) };
    static DURING_A_MAPPING: RefCell<Option<Block>> = const { RefCell::new(None) };
    static MAY_SPILL: Cell<bool> = const { Cell::new(false) };
}

const SCENARIOS: [(&str, fn()); 9] = [
    ("a spill races a free and a beat", a_spill_races_a_free_and_a_beat),
    ("a send races a neighbour's free", a_send_races_a_neighbours_free),
    ("two threads open a device", two_threads_open_a_device),
    ("a free races a request", a_free_races_a_request),
    ("a shared block's free races a trim", a_shared_blocks_free_races_a_trim),
    ("a capture races a wait", a_capture_races_a_wait),
    ("a request races a trim", a_request_races_a_trim),
    ("a free does not wait for the device", a_free_does_not_wait_for_the_device),
    ("a free does not wait for a mapping", a_free_does_not_wait_for_a_mapping),
];
/// These visit every account, which takes too many steps to try every order.
const SAMPLED: [(&str, fn()); 2] =
    [("two threads close epochs", two_threads_close_epochs), ("everything at once", everything_at_once)];

fn main() {
    block::exit_at_any_panic();
    let numbers: Vec<usize> = env::args().skip(1).map(|word| word.parse().expect("a number")).collect();
    let &[seed, preemptions, samples] = &numbers[..] else { panic!("usage: SEED PREEMPTIONS SAMPLES") };
    gpu::simgpu_set_lag(u64::MAX);
    gpu::simgpu_observe_waits(before_a_wait);
    gpu::simgpu_observe_mappings(before_a_mapping);
    (0..DEVICES).for_each(|device| gpu::simgpu_set_capacity(device, CAPACITY));
    // Locks are enlisted at their first use, and spilling is told of once. Either would set the first order apart.
    for scenario in [everything_at_once, a_spill_races_a_free_and_a_beat] {
        explore(RandomScheduler::new_from_seed(0, 1), scenario);
    }

    let (mut exhaustive, mut sampled) = (Map::new(), Map::new());
    for driver in ["with fences", "without fences"] {
        let announce = |name| {
            eprintln!("{name}, {driver}");
            format!("{name}, {driver}")
        };
        for (name, scenario) in SCENARIOS {
            let every_order = Bounded { search: DfsScheduler::new(None, false), preemptions, used: 0 };
            exhaustive.insert(announce(name), explore(every_order, scenario).into());
        }
        for (name, scenario) in SAMPLED {
            let random = RandomScheduler::new_from_seed(seed as u64, samples / 2);
            let by_priority = PctScheduler::new_from_seed(seed as u64, 4, samples / 2);
            sampled
                .insert(announce(name), (explore(random, scenario) + explore(by_priority, scenario)).into());
        }
        gpu::simgpu_keep_failing(c"cuCtxRecordEvent".into(), 1, NOT_SUPPORTED);
    }
    println!("{}", json!({"exhaustive": exhaustive, "sampled": sampled}));
}

/// Tries every order in which a thread that could go on is switched out at most `preemptions` times.
struct Bounded {
    search: DfsScheduler,
    preemptions: usize,
    used: usize,
}

impl Scheduler for Bounded {
    fn new_execution(&mut self) -> Option<Schedule> {
        self.used = 0;
        self.search.new_execution()
    }

    fn next_task(
        &mut self,
        runnable: &[&Task],
        current: Option<TaskId>,
        is_yielding: bool,
    ) -> Option<TaskId> {
        let running = runnable.iter().position(|task| Some(task.id()) == current).filter(|_| !is_yielding);
        let allowed =
            running.filter(|_| self.used == self.preemptions).map_or(runnable, |at| &runnable[at..=at]);
        let next = self.search.next_task(allowed, current, is_yielding);
        self.used += usize::from(running.is_some() && next != current);
        next
    }

    fn next_u64(&mut self) -> u64 {
        self.search.next_u64()
    }
}

/// Returns how many orders were run.
fn explore(scheduler: impl Scheduler + 'static, scenario: fn()) -> usize {
    let mut config = Config::new();
    (config.stack_size, config.failure_persistence) = (1 << 20, FailurePersistence::Print);
    Runner::new(scheduler, config).run(move || {
        scenario();
        for device in Device::all().take(DEVICES as usize) {
            accounts::lock(Memory::Cuda(device)).check_invariants();
            devices::trim(device);
        }
        block::assert_all_returned(DEVICES);
        for device in Device::all().take(DEVICES as usize) {
            *accounts::lock(Memory::Cuda(device)) = Default::default();
        }
        epochs::restart_trends(false);
    })
}

extern "C" fn before_a_wait() {
    let_others_run(DURING_A_WAIT.take());
}

extern "C" fn before_a_mapping() {
    if let Some(block) = DURING_A_MAPPING.take() {
        let_others_run(Some(block));
    }
}

/// They must not find this thread's context and capture mode.
fn let_others_run(to_free: Option<Block>) {
    let (context, mut mode) = (gpu::made(gpu::cuCtxPopCurrent_v2), GLOBAL_CAPTURE);
    gpu::cuThreadExchangeStreamCaptureMode(&mut mode);
    match to_free {
        Some(block) => spawn(|| block.free()).join().unwrap(),
        None => thread::yield_now(),
    }
    gpu::cuThreadExchangeStreamCaptureMode(&mut mode);
    gpu::cuCtxPushCurrent_v2(context);
}

fn together(threads: impl IntoIterator<Item = Box<dyn FnOnce() + Send>>) {
    let threads: Vec<_> = threads.into_iter().map(spawn).collect();
    threads.into_iter().for_each(|thread| thread.join().unwrap());
}

/// Runs `other` on a new thread and `own` on this one.
fn race<T>(other: impl FnOnce() + Send + 'static, own: impl FnOnce() -> T) -> T {
    let other = spawn(other);
    let result = own();
    other.join().unwrap();
    result
}

fn allocate(size: u64, queue: usize) -> Block {
    Block::allocate(size, QUEUES[queue]).expect("there is room")
}

fn capture(queue: usize) {
    block::capture(QUEUES[queue], GLOBAL_CAPTURE, thread::yield_now);
}

fn two_threads_open_a_device() {
    race(|| allocate(MIB, 0).free(), || allocate(MIB, 1)).free();
}

fn a_free_races_a_request() {
    let old = allocate(LARGE, 0);
    let new = race(|| old.free(), || Block::allocate(LARGE, QUEUES[1]));
    new.unwrap_or_else(|| allocate(LARGE, 1)).free();
}

fn a_shared_blocks_free_races_a_trim() {
    let block = allocate(LARGE, 0);
    allocate(MIB, 1).free();
    let share_and_free = move || {
        block.share(QUEUES[3], 0);
        block.free();
    };
    race(share_and_free, || devices::trim(Device::FIRST));
    allocate(LARGE, 0).free();
}

fn a_send_races_a_neighbours_free() {
    let [old, new] = [0; 2].map(|queue| allocate(MIB, queue));
    old.send().unwrap();
    let descriptors = race(|| old.free(), || new.send());
    assert_eq!(descriptors, Some(new.send().unwrap()), "the page's descriptor was closed under a sent block");
    new.free();
}

fn a_spill_races_a_free_and_a_beat() {
    MAY_SPILL.set(true);
    let [kept, old] = [0, 0].map(|queue| allocate(LARGE, queue));
    let free_and_shed = || {
        old.free();
        spilling::look_at(Device::FIRST, ledger::Beat::Step);
        spilling::look_at(Device::FIRST, ledger::Beat::Step);
    };
    race(free_and_shed, || allocate(LARGE, 1)).free();
    kept.free();
    MAY_SPILL.set(false);
}

fn a_capture_races_a_wait() {
    allocate(LARGE, 0).free();
    // A request that needs a wait is refused during a capture.
    let capture = || block::capture_unannounced(QUEUES[2], GLOBAL_CAPTURE, thread::yield_now);
    race(capture, || Block::allocate(LARGE, QUEUES[1])).into_iter().for_each(Block::free);
}

fn a_request_races_a_trim() {
    allocate(LARGE, 0).free();
    race(|| devices::trim(Device::FIRST), || allocate(LARGE, 0)).free();
}

fn a_free_does_not_wait_for_the_device() {
    DURING_A_WAIT.set(Some(allocate(MIB, 0)));
    allocate(LARGE, 0).free();
    allocate(LARGE, 1).free();
    assert!(DURING_A_WAIT.take().is_none(), "nothing waited");
}

/// The freed block shares its page with the third thread's, which must wait for the pool to come back.
fn a_free_does_not_wait_for_a_mapping() {
    DURING_A_MAPPING.set(Some(allocate(MIB, 0)));
    race(|| allocate(MIB, 0).free(), || allocate(4 * MIB, 1)).free();
    assert!(DURING_A_MAPPING.take().is_none(), "nothing was mapped");
}

fn two_threads_close_epochs() {
    allocate(LARGE, 0).free();
    let close = || epochs::close(1.0, false);
    let mut reports = [spawn(close), spawn(close)].map(|thread| thread.join().unwrap());
    reports.sort_by_key(|report| report.index);
    let peaks = reports.map(|report| report.usage[&Memory::Cuda(Device::FIRST)].peak);
    assert_eq!(peaks, [LARGE, 0], "an epoch has another's figures");
}

fn everything_at_once() {
    let handed_over = allocate(2 * MIB, 0);
    handed_over.share(QUEUES[3], 0);
    handed_over.send().unwrap();
    let work = |queue: usize| {
        for size in [3 * MIB, MIB, LARGE] {
            let Some(block) = Block::allocate(size, QUEUES[queue]) else { continue };
            block.read_unannounced(QUEUES[if queue == 3 { 3 } else { 1 - queue }]);
            block.free();
        }
    };
    let fork = || {
        let handlers = sync::FORK_HANDLERS.lock().unwrap().clone();
        handlers.iter().rev().for_each(|(_, [before, _])| before());
        handlers.iter().for_each(|(_, [_, after])| after());
    };
    together([
        Box::new(move || work(0)) as Box<dyn FnOnce() + Send>,
        Box::new(move || work(1)),
        Box::new(move || {
            work(3);
            handed_over.free();
            capture(2);
        }),
        Box::new(|| {
            devices::trim(Device::FIRST);
            steps::of(Device::FIRST);
            usage::statistics(Device::FIRST);
            epochs::close(1.0, false);
        }),
        Box::new(fork),
    ]);
}

// What `block` calls. The exported functions take no lock of their own.

fn caulk_malloc(size: usize, device: i32, stream: *mut c_void) -> *mut c_void {
    match devices::allocate(Device::new(device).unwrap(), size as u64, Stream(stream as u64)) {
        Ok(address) => address.0 as *mut c_void,
        Err(AllocError::OutOfMemory(shortage)) if MAY_SPILL.get() => {
            spilling::overflow(*shortage, Stream(stream as u64)).expect("the host has room").0 as *mut c_void
        }
        Err(AllocError::OutOfMemory(_)) => std::ptr::null_mut(),
        Err(error) => panic!("{error}"),
    }
}

fn caulk_free(block: *mut c_void, _: usize, _: i32, _: *mut c_void) {
    devices::free(Address(block as u64)).expect("the block is live");
}

fn caulk_record_stream(address: *mut c_void, stream: *mut c_void) {
    assert!(devices::record_stream(Address(address as u64), Stream(stream as u64), None));
}
