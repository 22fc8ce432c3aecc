"""Loads libcaulk.so and declares its functions."""

import ctypes
import functools
import json
import os
from collections.abc import Callable
from typing import Any

from caulk import library_path


class LibraryError(RuntimeError):
    """A call into the library failed; the library has already said why on stderr."""


@functools.cache
def load() -> ctypes.CDLL:
    return ctypes.CDLL(library_path())


def is_loaded() -> bool:
    """Whether anyone has loaded the library into this process, as torch does for a pluggable allocator."""
    try:
        ctypes.CDLL(library_path(), mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    return True


@functools.cache
def function(name: str, result: Any, *arguments: Any) -> Callable[..., Any]:
    """Returns an export with the given ctypes signature. Calling it releases the GIL."""
    return ctypes.CFUNCTYPE(result, *arguments)((name, load()))


def take_json(text: int | None) -> Any:
    """Parses and frees what an export returned as `ctypes.c_void_p` through `guard::json`."""
    if text is None:
        raise LibraryError("libcaulk.so failed to answer")
    try:
        return json.loads(ctypes.string_at(text))
    finally:
        function("caulk_private_free_text", None, ctypes.c_void_p)(text)
