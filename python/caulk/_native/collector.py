"""Pauses the cycle collector, in a way that the job cannot see."""

import functools
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_bool, c_size_t, py_object

from caulk._native.library import LibraryError, held_function


@functools.cache
def take_over() -> None:
    """Comes before any pause, an analysis's too."""
    call = held_function("caulk_private_collector_take_over", c_bool, py_object, c_size_t, c_bool)
    if not call(gc, object.__basicsize__, "t" in sys.abiflags):
        raise LibraryError("libcaulk.so cannot pause this interpreter's collector")


@contextmanager
def paused() -> Iterator[None]:
    """Does nothing in an analysis, which is paused already."""
    take_over()
    is_mine = held_function("caulk_private_collector_pause", c_bool)()
    try:
        yield
    finally:
        if is_mine:
            held_function("caulk_private_collector_resume", None)()
