//! All that knows PyTorch's private symbols.
