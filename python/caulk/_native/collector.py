"""Lets the library pause the cycle collector, in a way that the job cannot see."""

import functools
import gc
import sys
from ctypes import c_bool, c_size_t, py_object

from caulk._native.library import LibraryError, held_function


@functools.cache
def take_over() -> None:
    """Comes before any analysis or hold."""
    call = held_function("caulk_private_collector_take_over", c_bool, py_object, c_size_t, c_bool)
    if not call(gc, object.__basicsize__, "t" in sys.abiflags):
        raise LibraryError("libcaulk.so cannot pause this interpreter's collector")
