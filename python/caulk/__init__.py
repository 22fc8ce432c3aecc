"""A CUDA allocator for PyTorch that does not fragment, and names the line that leaks."""

import os


def library_path() -> str:
    """Returns the path of libcaulk.so, without loading it."""
    return os.path.join(os.path.dirname(os.path.abspath(__file__)), "libcaulk.so")
