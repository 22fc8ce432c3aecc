"""Measures caulk beside PyTorch's allocators. docs/performance.md gives the method."""
