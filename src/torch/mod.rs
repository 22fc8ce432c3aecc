//! All that knows PyTorch's private symbols.

pub mod autograd;
pub mod c10;
pub mod host;
pub mod locals;
pub mod pluggable;
pub mod profiler;
pub mod progress;
pub mod shapes;
pub mod sparse;
mod streams;
pub mod watch;
