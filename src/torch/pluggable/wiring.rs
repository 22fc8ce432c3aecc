//! Finds the moment to take over torch's pluggable allocator object.
//!
//! A user need only hand torch `caulk_malloc` and `caulk_free`. The takeover then comes at the first of:
//!
//! 1. the Python package asking for it, straight after its swap;
//! 2. CUDA starting, when torch calls the object's `init`, whose slot we hook as soon as both this
//!    library and torch are loaded;
//! 3. the first call of `caulk_malloc`, in a C++ program that loaded torch after this library.

use std::convert::Infallible;
use std::ffi::c_int;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize, Ordering::*};

use once_cell::race::{OnceBox, OnceRef};

use super::{check, configuration, import_hook, lock, nccl, table, torch};
use crate::allocator::captures;
use crate::process::hooks;
use crate::process::linker::{self, Original};
use crate::torch::autograd;
use crate::torch::c10::slots::ClassTable;
use crate::torch::c10::{LIBC10_CUDA, LIBTORCH_CUDA, Object, Unsupported, errors, symbol};
use crate::types::Stream;
use crate::{say_once, sites};

type Init = unsafe extern "C-unwind" fn(*mut Object, c_int);

/// The address of `caulk_malloc`, by which we know our own object.
static MALLOC: AtomicUsize = AtomicUsize::new(0);
static CLASS_INIT: Original<Init> = Original::new();
static CLASS_INITIALIZED: Original<unsafe extern "C-unwind" fn(*mut Object) -> bool> = Original::new();
static STARTED: AtomicBool = AtomicBool::new(false);

/// Runs when the library is loaded. It changes nothing for a process that never swaps allocators.
pub fn on_load(malloc: usize) {
    MALLOC.store(malloc, Relaxed);
    if current().is_some() {
        hook_class();
    } else {
        import_hook::after_python_loads_torch(hook_class);
    }
}

fn hook_class() {
    // If this fails, the third way remains.
    let _ = hooks::CUDA_START.install(|permit| -> Result<(), Unsupported> {
        let table = ClassTable::find()?;
        let slot = |name, signature| {
            table.slot_to_hook(name, signature).ok_or_else(|| Unsupported::Interface(format!("no `{name}`")))
        };
        // SAFETY: each hook has its method's signature.
        unsafe {
            linker::wrap(permit, slot("init", "Ei")?, &CLASS_INIT, on_class_init)?;
            Ok(linker::wrap(permit, slot("initialized", "Ev")?, &CLASS_INITIALIZED, on_class_initialized)?)
        }
    });
}

/// `torch.accelerator` asks this before CUDA starts, and on a yes goes on to methods that would refuse.
unsafe extern "C-unwind" fn on_class_initialized(this: *mut Object) -> bool {
    let is_ours = current() == Some(this) && errors::contained(attach_if_ours).is_ok_and(|is_ours| is_ours);
    // SAFETY: it is the method that this slot held.
    !is_ours && unsafe { CLASS_INITIALIZED.get()(this) }
}

/// The `init` of every pluggable allocator that does not have our table.
unsafe extern "C-unwind" fn on_class_init(this: *mut Object, devices: c_int) {
    // SAFETY: it is the method that this slot held.
    unsafe { CLASS_INIT.get()(this, devices) };
    // torch also calls this on an object that it has just made, which may never be swapped in.
    if current() != Some(this) {
        return;
    }
    if attach_or_throw() {
        start(devices);
    } else if !table::owner().is_null() {
        say_once!("another allocator has replaced caulk's pool. Reporting on host memory only.");
    }
}

/// The `init` of our own object.
pub unsafe extern "C-unwind" fn init(_: *mut Object, devices: c_int) {
    start(devices);
}

fn start(devices: c_int) {
    static STARTING: Mutex<()> = Mutex::new(());
    let _starting = lock(&STARTING);
    let torch = torch();
    // SAFETY: `init` may be called twice.
    unsafe { torch.native.method::<Init>("init")(torch.native.object, devices) };
    let Ok(()) = hooks::ACCELERATOR.apply(|permit| {
        // SAFETY: our object is never destroyed.
        unsafe { torch.functions.register(permit, table::owner()) };
        Ok::<_, Infallible>(())
    });
    if !STARTED.swap(true, AcqRel) {
        tracing::info!(devices, "PyTorch has started CUDA on the pool");
        // The driver may have been loaded only now, and the first tensor may be long in coming.
        let _ = captures::listen();
        sites::decide();
        torch.profiler.start_pooling();
        errors::contained(|| configuration::apply(devices));
        // The Python package does this too, and says why if it fails.
        errors::quietly(autograd::install);
    }
}

/// Takes over the current allocator if it calls `caulk_malloc`, and says whether it is now ours.
pub fn attach_if_ours() -> Result<bool, Unsupported> {
    static ATTACHING: Mutex<()> = Mutex::new(());
    let Some(object) = current() else { return Ok(false) };
    let _attaching = lock(&ATTACHING);
    if object == table::owner() {
        return Ok(true);
    }
    if bare_malloc_of(object) != Some(MALLOC.load(Relaxed)) {
        return Ok(false);
    }
    hooks::ALLOCATOR.apply(|permit| {
        check()?;
        keep_current_allocator_alive()?;
        // SAFETY: it is a pluggable allocator, and now lives for ever.
        unsafe { table::install(permit, object) }
    })?;
    nccl::forbid_registration();
    // Each pool asks again when it opens, and acts on a failure.
    let _ = captures::listen();
    Ok(true)
}

fn attach_or_throw() -> bool {
    errors::contained(attach_if_ours).unwrap_or_else(|reason| {
        errors::throw(&format!(
            "caulk cannot safely be the CUDA allocator, because {reason}. \
             Leave PyTorch's allocator in place, and use CAULK=watch for the reports."
        ))
    })
}

/// Makes sure that torch never takes blocks from `caulk_malloc` through a bare pluggable allocator,
/// which would ignore `record_stream` and graph captures. `caller` is the call's return address.
#[inline]
pub fn wire_for_caller(caller: usize, stream: Stream) {
    // Code that was already running while torch was not loaded is not torch. Remembering it spares
    // a program without torch from asking the dynamic linker at each allocation.
    static NOT_TORCH: [AtomicUsize; 4093] = [const { AtomicUsize::new(0) }; 4093];
    // Two callers that took turns in one slot would each ask every time.
    let slot = |step| &NOT_TORCH[(caller + step) % NOT_TORCH.len()];
    let remembered = (0..16).map(slot).find(|slot| [caller, 0].contains(&slot.load(Relaxed)));
    let remembered = remembered.unwrap_or(slot(0));
    if remembered.load(Relaxed) == caller {
        return;
    }
    match current().map(bare_malloc_of) {
        Some(Some(malloc)) if malloc == MALLOC.load(Relaxed) => wire_late(stream),
        Some(Some(_)) => say_once!(
            "torch's pluggable allocator is not caulk_malloc itself. If it wraps caulk_malloc, then \
             record_stream and CUDA graphs are unprotected: pass caulk_malloc to torch directly."
        ),
        Some(None) => {}
        None => remembered.store(caller, Relaxed),
    }
}

#[cold]
fn wire_late(stream: Stream) {
    if errors::contained(check).is_ok() {
        // torch 2.8 would go on to pair a context of its own with our deleter.
        if !torch().native.slots.is_at_least(9) {
            errors::throw("caulk cannot take over torch 2.8 this late. Load libcaulk.so after torch.");
        }
        if torch().functions.is_capturing(stream) {
            errors::throw(
                "caulk was loaded before torch, so it missed the start of this CUDA graph capture. \
                 Load libcaulk.so after torch, or allocate one CUDA tensor before capturing.",
            );
        }
    }
    if attach_or_throw() {
        start(torch().functions.device_count());
    }
}

/// The process's CUDA allocator, once torch's CUDA libraries are loaded.
fn current() -> Option<*mut Object> {
    // A cell that makes others wait would stay locked in a child that is forked during a search.
    static VARIABLE: OnceRef<'_, AtomicPtr<Object>> = OnceRef::new();
    // SAFETY: the variable is a `std::atomic<CUDAAllocator*>`, and torch is never unloaded.
    let find = || unsafe { symbol(LIBC10_CUDA, c"_ZN3c104cuda20CUDACachingAllocator9allocatorE") };
    Some(VARIABLE.get_or_try_init(find).ok()?.load(Acquire))
}

/// If `object` is a pluggable allocator without our table, the function that it allocates with.
fn bare_malloc_of(object: *mut Object) -> Option<usize> {
    static CLASS_METHODS: OnceBox<usize> = OnceBox::new();
    let find = || ClassTable::find().map(|table| Box::new(table.methods().as_ptr() as usize));
    let class_methods = *CLASS_METHODS.get_or_try_init(find).ok()?;
    // SAFETY: the class's first field is the `std::function` for allocating, which starts with a plain
    // function's address.
    unsafe { (object.as_ref()?.methods as usize == class_methods).then(|| *object.cast::<usize>().add(1)) }
}

/// Leaks a reference, because torch drops its own at exit, while tensors are still being freed.
fn keep_current_allocator_alive() -> Result<(), Unsupported> {
    type GetCurrentAllocator = unsafe extern "C" fn(*mut [usize; 2]);
    let name = c"_ZN5torch4cuda22CUDAPluggableAllocator19getCurrentAllocatorEv";
    // SAFETY: it returns a `std::shared_ptr` through a hidden pointer, and cannot throw.
    unsafe { symbol::<GetCurrentAllocator>(LIBTORCH_CUDA, name)?(&mut [0; 2]) };
    Ok(())
}
