"""Benchmarks. The Rust files are criterion's; `compare` runs those and the comparisons with PyTorch."""
