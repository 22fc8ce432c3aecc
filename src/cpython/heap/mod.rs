//! Walks the Python heap, to learn what leads to each tensor and how much each container holds.
//!
//! The same walk in Python is twenty times slower, and writes every object's reference count, which
//! copies the pages shared with forked workers. This one only reads. Unlike the rest of the library it
//! runs with the GIL held, and calls nothing that could run Python code, so the heap stands still.
//!
//! The result is a forest of [`Link`]s. Naming its edges is left to the Python package.

pub mod arguments;
mod arrays;
mod collector;
pub mod extensions;
mod frames;
mod marks;
mod object;
mod orphans;
mod survey;
mod walk;

pub use frames::slots;
pub use object::{Heap, Object};
pub use walk::{Link, Origin, Progress, Walk};
