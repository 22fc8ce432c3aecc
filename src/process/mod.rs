//! The kernel's side: what caulk does to the process that it is a guest in.

pub mod asker;
mod brief_mutex;
pub mod descriptors;
pub mod detour;
pub mod elf;
pub mod files;
pub mod fork;
pub mod hooks;
pub mod lending;
pub mod limits;
pub mod linker;
pub mod queue;
pub mod stderr;
pub mod sync;
pub mod termination;
pub mod threads;
