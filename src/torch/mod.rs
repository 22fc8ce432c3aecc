//! All that knows PyTorch's private symbols.

pub mod c10;
pub mod pluggable;
pub mod profiler;
pub mod watch;
