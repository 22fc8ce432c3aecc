"""What malloc and Python's own allocator have handed out."""

import ctypes
import functools
import re
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from caulk._holders import objects

_PYTHON_TOTAL = re.compile(rb"# bytes in allocated blocks\s*=\s*([\d,]+)")
_MALLOC_TOTAL = re.compile(rb'<(?:total|system) type="(\w+)"(?: count="\d+")? size="(\d+)"')
# Any Python process has more than this in malloc's heap, unless another malloc was preloaded.
_SMALLEST_HEAP = 2**20


class MallocHeap(NamedTuple):
    in_use: int
    free: int


class _Mallinfo2(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in (
            *("arena", "ordblks", "smblks", "hblks", "hblkhd"),
            *("usmblks", "fsmblks", "uordblks", "fordblks", "keepcost"),
        )
    )


def _function(name: str, result: Any, *arguments: Any) -> Callable[..., Any] | None:
    """A function of this process, called with the GIL held."""
    try:
        return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))
    except AttributeError:
        return None


# They are looked up now, since waiting for the loader can deadlock once the job runs.
_mallinfo2 = _function("mallinfo2", _Mallinfo2)
_malloc_info = _function("malloc_info", ctypes.c_int, ctypes.c_int, ctypes.c_void_p)
_dump = _function("_PyObject_DebugMallocStats", ctypes.c_int, ctypes.c_void_p)
_open_stream = _function("open_memstream", ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)
_close_stream = _function("fclose", ctypes.c_int, ctypes.c_void_p)
_free = _function("free", None, ctypes.c_void_p)


def malloc_heap() -> MallocHeap | None:
    """None where malloc cannot tell. It walks the free lists, so a fragmented heap makes it slow."""
    heap = by_mallinfo2() or by_malloc_info()
    return heap if heap and heap.in_use > _SMALLEST_HEAP else None


def by_mallinfo2() -> MallocHeap | None:
    if _mallinfo2 is None:
        return None
    figures = _mallinfo2()
    return MallocHeap(figures.uordblks + figures.hblkhd, figures.fordblks)


def by_malloc_info() -> MallocHeap | None:
    """The slower way, for glibc before 2.33."""
    if _malloc_info is None:
        return None
    text = _printed(functools.partial(_malloc_info, 0)).rpartition(b"</heap>")[2]
    totals = {name: int(size) for name, size in _MALLOC_TOTAL.findall(text)}
    if b"current" not in totals:
        return None
    free = totals.get(b"fast", 0) + totals.get(b"rest", 0)
    return MallocHeap(totals[b"current"] - free + totals.get(b"mmap", 0), free)


def python_heap() -> int | None:
    """Bytes in Python's small objects, or None if they come from another allocator than its own."""
    match = _PYTHON_TOTAL.search(_printed(_dump)) if _dump else None
    return int(match[1].replace(b",", b"")) if match else None


def arrow_heap() -> int:
    """Arrow reserves addresses far ahead, so its growth would pass for the filling of an old array."""
    names = objects.namespace(sys.modules.get("pyarrow.lib")) or {}
    total = names.get("total_allocated_bytes")
    is_arrows = type(total).__name__ in ("cython_function_or_method", "builtin_function_or_method")
    return int(total()) if total and is_arrows else 0


def _printed(print_to: Callable[[int], object]) -> bytes:
    """What a C function prints to the `FILE *` that it is given."""
    assert _open_stream and _close_stream and _free
    text, length = ctypes.c_void_p(), ctypes.c_size_t()
    stream = _open_stream(ctypes.byref(text), ctypes.byref(length))
    if not stream:
        return b""
    try:
        print_to(stream)
    finally:
        _close_stream(stream)
        printed = ctypes.string_at(text, length.value) if text else b""
        _free(text)
    return printed
