"""Loads libcaulk.so and declares its functions."""

import ctypes
import functools
import os
import sys
from collections.abc import Callable
from json import dumps, loads
from typing import Any

from caulk import library_path

# Unlike `ctypes.CDLL`, it lets go of the GIL while it waits for the loader.
_dlopen = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int)(("dlopen", ctypes.pythonapi))


class LibraryError(RuntimeError):
    """A call into the library failed; the library has already said why on stderr."""


@functools.cache
def load() -> ctypes.CDLL:
    library = ctypes.CDLL(library_path())
    if sys.__stderr__ is None:  # It was closed at start, which only Python was there to see.
        library.caulk_private_disown_stderr()
    return library


def is_loaded() -> bool:
    """Whether anyone has loaded the library into this process, as torch does for a pluggable allocator."""
    return _dlopen(os.fsencode(library_path()), os.RTLD_LAZY | os.RTLD_NOLOAD) is not None


@functools.cache
def _finder() -> Callable[[bytes], int | None]:
    return ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)(("caulk_private_find", load()))


def _export(name: str) -> int:
    """ctypes would wait for the loader with the GIL, which can deadlock."""
    if (address := _finder()(name.encode())) is None:
        raise AttributeError(f"libcaulk.so has no {name}")
    return address


@functools.cache
def function(name: str, result: Any, *arguments: Any) -> Callable[..., Any]:
    """Returns an export with the given ctypes signature. Calling it releases the GIL."""
    return ctypes.CFUNCTYPE(result, *arguments)(_export(name))


@functools.cache
def held_function(name: str, result: Any, *arguments: Any) -> Callable[..., Any]:
    """The same, but calling it keeps the GIL."""
    return ctypes.PYFUNCTYPE(result, *arguments)(_export(name))


def take_json(text: int | None) -> Any:
    """Parses and frees what an export returned as `ctypes.c_void_p` through `guard::json`."""
    if text is None:
        raise LibraryError("libcaulk.so failed to answer")
    try:
        return loads(ctypes.string_at(text))
    finally:
        held_function("caulk_private_free_text", None, ctypes.c_void_p)(text)


def ask(name: str, question: object, *, is_brief: bool = False) -> Any:
    """Calls an export that takes JSON and answers in JSON.

    One that `is_brief` keeps the GIL, which can take milliseconds to get back from a busy thread.
    """
    text = dumps(question, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    call = (held_function if is_brief else function)(name, ctypes.c_void_p, ctypes.c_char_p)
    # Lone surrogates, by which Python stands for the undecodable bytes of a path, are replaced.
    return take_json(call(text.encode(errors="replace")))
