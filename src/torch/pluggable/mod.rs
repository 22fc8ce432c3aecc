//! Makes caulk's pool PyTorch's CUDA allocator, losing none of that allocator's features.
//!
//! torch's `CUDAPluggableAllocator` calls two functions and refuses or ignores the rest. caulk gives
//! that one object a virtual table of its own ([`table`]), in which each method is served from the pool
//! or forwarded to PyTorch's *native* allocator, which stays alive behind it.
//!
//! ```text
//! torch -> allocate -> is a graph or MemPool routing this stream? -- no --> allocator::devices
//!                                         | yes                                   | no mapped memory
//!                                         +------------> native allocator <-------+
//! ```
//!
//! A block that the native allocator places is *delegated*. It reaches the accounts as in watch mode.

mod blocks;
mod cache;
mod captures;
mod configuration;
mod delegation;
pub mod history;
mod import_hook;
mod ipc;
mod nccl;
mod peers;
mod receipts;
mod refusal;
mod routes;
pub mod source;
mod statistics;
mod table;
mod wiring;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use ipc::release_for_the_dead;
use once_cell::sync::OnceCell;
pub use receipts::sign as sign_receipt;
pub use refusal::explain as explain_shortage;
pub use wiring::{attach_if_ours, on_load, wire_for_caller};

use super::c10::errors::ErrorClass;
use super::c10::native::Native;
use super::c10::{Functions, Unsupported};
use super::profiler::Profiler;
use super::watch;
use crate::settings::settings;
use delegation::Delegate;

/// All that pooling needs from torch, found and checked before the swap.
struct Torch {
    functions: Functions,
    native: &'static Native,
    delegate: Delegate,
    profiler: &'static Profiler,
    collect_sent: Option<ipc::Collect>,
}

static TORCH: OnceCell<Torch> = OnceCell::new();

/// Says whether the loaded torch can run on the pool. It does not start CUDA.
pub fn check() -> Result<(), Unsupported> {
    TORCH.get_or_try_init(|| -> Result<_, Unsupported> {
        // A bad value is better heard of now than at the first allocation.
        settings();
        let native = Native::get()?;
        ErrorClass::general()?;
        Ok(Torch {
            functions: Functions::find()?,
            native,
            delegate: Delegate::new(native, ErrorClass::out_of_memory()?),
            profiler: watch::follow_blocks()?,
            collect_sent: ipc::find_collect(),
        })
    })?;
    Ok(())
}

#[inline(always)]
fn torch() -> &'static Torch {
    TORCH.get().expect("our methods are installed only after the check")
}

/// Locks a mutex that a C++ exception may have passed through.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
