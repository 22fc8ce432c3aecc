//! Every patch that the library makes to the process, and whether it is in place.
//!
//! What can patch asks for a [`Hook`] or its [`Permit`], and only the table below can make one.
//! `caulk doctor` and the docs print the table.

use std::ffi::CStr;
use std::fmt::Display;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::{io, process, thread};

use once_cell::race::OnceBox;
use serde::Serialize;

macro_rules! hooks {
    ($($hook:ident { $($field:ident: $text:literal,)* })*) => {
        $(pub static $hook: Hook = Hook {
            about: About { $($field: $text),* },
            is_on: AtomicBool::new(false),
            failure: OnceBox::new(),
            installer: AtomicU32::new(0),
        };)*
        static ALL: &[&Hook] = &[$(&$hook),*];
    };
}

hooks! {
    ACCOUNTS_AT_FORK {
        name: "accounts at fork",
        replaces: "Nothing: `pthread_atfork` handlers",
        why: "Holds the accounts' locks across a fork, and keeps the child off its parent's pool",
        lasts: "From loading to exit",
        without: "a forked child could hang at its first allocation",
    }
    LOCKS_AT_FORK {
        name: "locks at fork",
        replaces: "Nothing: `pthread_atfork` handlers",
        why: "Holds the library's other locks across a fork",
        lasts: "From loading to exit",
        without: "a forked child could hang on a lock that another thread held",
    }
    PANICS {
        name: "panics",
        replaces: "The panic hook of the library's own copy of Rust's runtime",
        why: "Prints a fault of caulk's as it does any message, and so never into a file of the job's",
        lasts: "From loading to exit",
        without: "a panic's text goes to whatever has descriptor 2",
    }
    FILE_THREAD {
        name: "file thread",
        replaces: "Nothing: a native thread, `caulk-file`",
        why: "Opens files with a descriptor table of its own, and tries the loader's lock",
        lasts: "For one read or write, while its caller waits. One that finds the lock held for good stays",
        without: "the caller's thread does it, and briefly holds one of the job's descriptors",
    }
    WRITING_THREADS {
        name: "writing threads",
        replaces: "Nothing: two native threads, `caulk-write` and `caulk-say`",
        why: "Write reports and messages, so that a slow disk or a full pipe does not hold up the job",
        lasts: "While there is something to write",
        without: "the job's thread writes, and waits for it",
    }
    TORCH_IMPORT {
        name: "torch's loading",
        replaces: "The interpreter's GOT slot for `dlsym`",
        why: "Hears when Python loads torch",
        lasts: "From loading, if that comes before torch's, to exit",
        without: "a pluggable allocator is taken over only at its first allocation",
    }
    CUDA_START {
        name: "CUDA's start",
        replaces: "`init` and `initialized` in the virtual table of `CUDAPluggableAllocator`",
        why: "Takes over an allocator that was handed `caulk_malloc`, before its first use",
        lasts: "From when both libraries are loaded to exit",
        without: "a pluggable allocator is taken over only at its first allocation",
    }
    ALLOCATOR {
        name: "CUDA allocator",
        replaces: "The virtual table of the one pluggable allocator that calls `caulk_malloc`",
        why: "Serves tensors from the pool, and forwards the rest to PyTorch's allocator",
        lasts: "In pool mode, from the swap to exit",
        without: "nothing is pooled",
    }
    ACCELERATOR {
        name: "accelerator's allocator",
        replaces: "The allocator that `c10::GetAllocator` gives for CUDA",
        why: "Makes `torch.accelerator` and resized storages use the pool",
        lasts: "In pool mode, from CUDA's start to exit",
        without: "`torch.accelerator` would report on the wrong allocator",
    }
    CAPTURES {
        name: "graph captures",
        replaces: "The first instruction of the driver's functions that begin and end a capture, and destroy a stream",
        why: "Holds the pool still while any library captures a graph",
        lasts: "In pool mode, from the swap or the first allocation to exit",
        without: "the pool records no fences, as on a driver before CUDA 12.5",
    }
    NCCL_REGISTRATION {
        name: "NCCL's registration",
        replaces: "Nothing: `NCCL_GRAPH_REGISTER=0` in the environment, unless the user has set it",
        why: "Keeps NCCL from registering pooled memory in a capture",
        lasts: "In pool mode, from the swap to exit",
        without: "a captured collective can overrun its buffer or deadlock",
    }
    PROFILERS {
        name: "profilers",
        replaces: "libtorch_cpu's GOT slot for `ThreadLocalDebugInfo::_push`",
        why: "Hears of the first profiler, so that no allocation has to ask until then",
        lasts: "In pool mode, from CUDA's start to exit",
        without: "each allocation is a tenth slower",
    }
    CUDA_BLOCKS {
        name: "CUDA blocks",
        replaces: "libc10_cuda's GOT slot for `reportMemoryUsageToProfiler`",
        why: "Counts the blocks that PyTorch's allocator places",
        lasts: "In pool and watch mode, from the start to exit",
        without: "reports cover host memory only",
    }
    CUDA_REFUSALS {
        name: "CUDA refusals",
        replaces: "libc10_cuda's GOT slot for `reportOutOfMemoryToProfiler`",
        why: "Hears which request PyTorch's allocator is refusing",
        lasts: "In pool and watch mode, from the start to exit",
        without: "an out-of-memory error in watch mode is not explained",
    }
    OUT_OF_MEMORY_TEXT {
        name: "out-of-memory text",
        replaces: "libc10_cuda's GOT slot for the constructor of `OutOfMemoryError`",
        why: "Adds the explanation to PyTorch's message",
        lasts: "In watch mode, from the start to exit",
        without: "an out-of-memory error in watch mode is not explained",
    }
    EMPTY_CACHE {
        name: "empty_cache",
        replaces: "`emptyCache` in the virtual table of PyTorch's allocator",
        why: "Reads how much is still reserved",
        lasts: "In pool and watch mode, from the start to exit",
        without: "the reserved figure is stale until the next allocation or free",
    }
    RECORD_STREAM {
        name: "record_stream",
        replaces: "`recordStream` in the virtual table of PyTorch's allocator",
        why: "Records which streams share a block",
        lasts: "Under `CAULK_TRACE`, from the start to exit",
        without: "a trace does not show blocks that streams share",
    }
    BACKWARD_PASSES {
        name: "backward passes",
        replaces: "libtorch's GOT slots for `Engine::initialize_device_threads_pool`",
        why: "Counts steps, and notes the line that calls `backward`",
        lasts: "From the start to exit",
        without: "steps are not counted, and backward allocations are not charged to their forward lines",
    }
    GRAPH_NODES {
        name: "graph nodes",
        replaces: "libtorch's GOT slots for `sequence_number::get_and_increment`",
        why: "Notes the line that makes each node of autograd's graph",
        lasts: "From the start to exit, unless `CAULK_SITES=0`",
        without: "backward allocations are not charged to their forward lines",
    }
    MODULE_CALLS {
        name: "module calls",
        replaces: "libtorch_python's GOT slot for `tracer::getTracingState`",
        why: "Counts top-level module calls, and reads the shape of a model's input",
        lasts: "From the start to exit",
        without: "a job that takes no steps has windows of time, and a peak has no batch",
    }
    NEW_TENSORS {
        name: "new tensors",
        replaces: "libtorch's GOT slots for `empty_generic` and `empty_strided_generic`",
        why: "Notes the shapes of tensors, in the few steps that could set a peak",
        lasts: "From the start to exit",
        without: "the anatomy of a peak has no shapes",
    }
    LOOP_ENDS {
        name: "loop ends",
        replaces: "`tp_dealloc` of Python's `range` iterator",
        why: "Ends the last epoch while the job's variables are still alive",
        lasts: "From when a loop over epochs is found to exit",
        without: "the last epoch ends at exit",
    }
    ANALYSIS {
        name: "analysis",
        replaces: "The collector's first threshold, while a native thread, `caulk`, runs Python",
        why: "Measures and explains on that thread, with the job's finalizers kept off it",
        lasts: "The thread for one analysis, and the threshold for each slice of it",
        without: "nothing is reported",
    }
    THRESHOLD {
        name: "collector's threshold",
        replaces: "`gc.get_threshold` and `gc.set_threshold`, in the module's table",
        why: "Has the job read and set its own threshold during an analysis",
        lasts: "From the start to exit",
        without: "a thread that reads or sets the threshold during an analysis meets caulk's",
    }
    HOLD {
        name: "hold",
        replaces: "The GIL's switch interval, and while source is parsed the first warnings filter",
        why: "Keeps the job's threads out while the analysis refers to its objects, so none sees either",
        lasts: "For a slice, or for a whole search where the job may wait",
        without: "there is no search for holders",
    }
    STORES {
        name: "stores",
        replaces: "Nothing: each thread's slot for a C trace function, while the job has no tracer",
        why: "Catches the line that stores into a growing holder",
        lasts: "In short bursts, from when a holder is found until its next store",
        without: "a fix is inferred from the source, or is null",
    }
    SIGTERM {
        name: "SIGTERM",
        replaces: "The default action of SIGTERM, and the first instructions of libc's `sigaction` and `kill`, so that the job still meets the default",
        why: "Appends a `signal` record, and then dies of the same signal",
        lasts: "From a process's first work to exit, while the job has no handler and `CAULK_DIR` is not off",
        without: "a job that SIGTERM ended is reported as killed",
    }
    WATCHER {
        name: "watcher",
        replaces: "Nothing: a native thread, `caulk-watch`, which a pending call restarts after a fork",
        why: "Watches the host's limits, ends windows of time, and answers `caulk status`",
        lasts: "From the start to exit, but for each fork. In a forked child, from its first work",
        without: "no warning comes before a kill",
    }
    CPU_TENSORS {
        name: "CPU tensors",
        replaces: "The GOT slots for `alloc_cpu` and `free_cpu` in libc10 and libtorch_cpu",
        why: "Counts CPU tensors",
        lasts: "From the start to exit",
        without: "CPU tensors are not counted",
    }
    SHARED_MEMORY {
        name: "shared memory",
        replaces: "libtorch_cpu's GOT slots for `mmap` and `munmap`",
        why: "Counts workers' batches and `share_memory_()`",
        lasts: "From the start to exit",
        without: "shared memory is not counted",
    }
    PINNED_MEMORY {
        name: "pinned memory",
        replaces: "`allocate` in the virtual table of CUDA's host allocator, and each result's deleter",
        why: "Counts pinned tensors",
        lasts: "From the start to exit",
        without: "pinned memory is not counted",
    }
    NUMPY_BUFFERS {
        name: "NumPy buffers",
        replaces: "NumPy's GOT slots for `PyTraceMalloc_Track` and `PyTraceMalloc_Untrack`",
        why: "Counts array buffers",
        lasts: "From the start to exit",
        without: "NumPy buffers are not counted",
    }
    NATIVE_ALLOCATIONS {
        name: "native allocations",
        replaces: "Libraries' GOT slots for `malloc`, `free`, `operator new` and their kin",
        why: "Samples what extensions allocate, by Python stack",
        lasts: "For a few epochs, while memory rises that nothing accounts for",
        without: "such memory has no line",
    }
    SAMPLING_AT_FORK {
        name: "sampling at fork",
        replaces: "Nothing: a `pthread_atfork` handler",
        why: "Stops the sampling of native allocations in a child",
        lasts: "From the first sampling to exit",
        without: "a forked child would sample for nobody",
    }
    CODE_DEATHS {
        name: "code objects",
        replaces: "`tp_dealloc` of Python's code type",
        why: "Forgets a stack before its code's address can be reused",
        lasts: "From the start to exit, unless `CAULK_SITES=0`",
        without: "allocations have no lines",
    }
    LATE_START {
        name: "late start",
        replaces: "Nothing: one `Py_AddPendingCall`",
        why: "Starts reading stacks where torch was handed the library without the package",
        lasts: "From the first allocation to the main thread's next instruction",
        without: "allocations have no lines",
    }
    STACKS_AT_EXIT {
        name: "stacks at exit",
        replaces: "Nothing: a handler in Python's `atexit`",
        why: "Stops reading stacks before Python frees those of daemon threads",
        lasts: "From the start to exit",
        without: "allocations have no lines",
    }
    STACKS_AT_FORK {
        name: "stacks at fork",
        replaces: "Nothing: a `pthread_atfork` handler",
        why: "Forgets the threads that a child lacks",
        lasts: "From the start to exit",
        without: "a forked child could hang at exit",
    }
    HISTORY_AT_FORK {
        name: "history at fork",
        replaces: "Nothing: a `pthread_atfork` handler",
        why: "Stops recording the pool's history in a child",
        lasts: "From the first `_record_memory_history` to exit",
        without: "a forked child could hang when it drops a CUDA tensor",
    }
    TRACE_AT_FORK {
        name: "trace at fork",
        replaces: "Nothing: a `pthread_atfork` handler",
        why: "Keeps a child out of its parent's trace",
        lasts: "Under `CAULK_TRACE`, from the first allocation to exit",
        without: "two processes would write one trace",
    }
    TRACE_AT_EXIT {
        name: "trace at exit",
        replaces: "Nothing: a handler in C's `atexit`",
        why: "Writes out the last of the trace",
        lasts: "Under `CAULK_TRACE`, from the first allocation to exit",
        without: "a trace lacks its end",
    }
}

pub struct Hook {
    about: About,
    is_on: AtomicBool,
    /// The first. It takes no lock, so a patch may be made under any.
    failure: OnceBox<String>,
    /// The process in which a thread is installing it, or 0. A child could inherit a mutex for ever.
    installer: AtomicU32,
}

#[derive(Serialize)]
pub struct About {
    pub name: &'static str,
    pub replaces: &'static str,
    pub why: &'static str,
    /// When it goes in and comes out.
    pub lasts: &'static str,
    /// What is lost without it.
    pub without: &'static str,
}

/// Shows that a patch is being made for an entry of the table, which will record how it went.
pub struct Permit(());

/// Why a hook is not in place.
#[derive(Debug, thiserror::Error)]
pub enum Unhooked {
    /// There is nothing to watch.
    #[error("not loaded")]
    NotLoaded,
    #[error("this build of torch has no call of {} to hook", .0.to_string_lossy())]
    Missing(&'static CStr),
    #[error("a function begins with instructions that caulk does not know")]
    UnknownCode,
    #[error("the driver gives the CUDA runtime other functions than those that it exports")]
    Bypassed,
    #[error("a library could not be patched ({0})")]
    Sealed(#[from] io::Error),
}

impl Hook {
    pub fn name(&self) -> &'static str {
        self.about.name
    }

    /// Makes the patch unless it is in place. One that has failed is tried again.
    pub fn install<E: Display>(&self, patch: impl FnOnce(&Permit) -> Result<(), E>) -> Result<(), E> {
        struct Turn<'a>(&'a AtomicU32);
        impl Drop for Turn<'_> {
            fn drop(&mut self) {
                self.0.store(0, Ordering::Release);
            }
        }
        let this_process = process::id();
        while self.installer.swap(this_process, Ordering::Acquire) == this_process {
            thread::yield_now();
        }
        let _turn = Turn(&self.installer);
        if self.is_on.load(Ordering::Relaxed) { Ok(()) } else { self.apply(patch) }
    }

    /// Makes a patch that may be made again and again.
    pub fn apply<T, E: Display>(&self, patch: impl FnOnce(&Permit) -> Result<T, E>) -> Result<T, E> {
        let outcome = patch(&Permit(()));
        self.is_on.store(outcome.is_ok(), Ordering::Relaxed);
        if let Err(why) = &outcome {
            self.failure.get_or_init(|| why.to_string().into());
        }
        outcome
    }

    /// Notes that the patch has come out.
    pub fn removed(&self) {
        self.is_on.store(false, Ordering::Relaxed);
    }
}

#[derive(Serialize)]
pub struct Declared {
    #[serde(flatten)]
    pub about: &'static About,
    /// `on`, `not installed`, or why it failed.
    pub state: String,
}

pub fn declared() -> Vec<Declared> {
    let state = |hook: &'static Hook| match hook.is_on.load(Ordering::Relaxed) {
        true => "on",
        false => hook.failure.get().map_or("not installed", String::as_str),
    };
    ALL.iter().map(|hook| Declared { about: &hook.about, state: state(hook).to_owned() }).collect()
}
