"""Holds, and what the library does inside one: walking the Python heap, and reading frames.

These calls keep the GIL.
"""

import ctypes
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from traceback import clear_frames
from types import FrameType
from typing import Any, NamedTuple

from caulk._native import collector
from caulk._native.library import LibraryError, function, held_function, take_json

# The library reads object headers directly. Free-threaded and tracing builds have larger ones.
SUPPORTED = (
    sys.implementation.name == "cpython"
    and (3, 10) <= sys.version_info[:2] <= (3, 14)
    and object.__basicsize__ == 16
)

NONE = -1
UNNAMED = -2  # Something that the walk cannot see refers to the object.
GARBAGE = -3  # The object is in an unreachable cycle.

ANY_EXTENSION: Any = object()  # A target that stands for every class that an extension defines.

_OBJECT = ctypes.py_object
_WALK_ARGUMENTS = (ctypes.c_void_p, _OBJECT, ctypes.c_double, _OBJECT)
_LAPSE_SECONDS = 5

_is_held = False


def can_hold() -> bool:
    return switching() is not None


@contextmanager
def held(seconds: float = 0) -> Iterator[None]:
    """No other Python thread runs inside, nor the collector, so caulk may refer to the job's objects.

    Let go of them all before it ends: as a decorator, it outlasts the function's variables. Nothing inside
    may release the GIL, as files, locks, sleeping and `library.function` do. `seconds` is the CPU time
    that it needs, if that is long. It is re-entrant. Unless `can_hold()`, it does nothing.
    """
    global _is_held
    gil = switching()
    if _is_held or gil is None:
        yield
        return
    try_hold = held_function("caulk_private_gil_try_hold", ctypes.c_bool, ctypes.c_void_p, ctypes.c_uint32)
    release = held_function("caulk_private_gil_release", None, ctypes.c_void_p)
    try:
        while not try_hold(gil, round(_LAPSE_SECONDS * (1 + min(seconds, 1000)))):
            pass  # The interpreter serves a thread that has already asked for the GIL.
        _is_held = True
        yield
    except BaseException as error:
        clear_frames(error.__traceback__)  # Their variables would outlive the hold.
        raise
    finally:
        _is_held = False
        release(gil)


@functools.cache
def switching() -> int | None:
    collector.take_over()
    find = held_function("caulk_private_gil_find", ctypes.c_void_p, ctypes.c_uint64)
    return find(round(sys.getswitchinterval() * 1e6)) if SUPPORTED else None


class Forest(NamedTuple):
    """The objects that lead to a target or hold 32 KiB or more, parents first, in parallel columns."""

    objects: list[Any]
    parents: memoryview  # An index into the columns, or NONE.
    roots: memoryview  # Where there is no parent: an index into the roots, UNNAMED or GARBAGE.
    targets: memoryview  # An index into the target classes, or NONE.
    children: memoryview  # How many references the object holds.
    counts: memoryview  # How many objects were first reached through this one, itself included.
    sizes: memoryview  # About how many bytes those take.
    complete: bool


class Walker:
    """Walks that never visit an object twice. Objects in `fences` are entered only as roots.

    Each walk looks for `also` after its own targets.
    """

    def __init__(self, fences: list[object], also: Sequence[type] = ()) -> None:
        collector.take_over()
        self._also = also
        self._progress = held_function("caulk_private_heap_open", ctypes.c_void_p, _OBJECT)(fences)
        if self._progress is None:
            raise LibraryError("libcaulk.so cannot find the interpreter's functions")

    def __enter__(self) -> "Walker":
        return self

    def __exit__(self, *_: object) -> None:
        function("caulk_private_heap_close", None, ctypes.c_void_p)(self._progress)

    def survey(self, targets: list[type], tiers: list[list[object]], seconds: float) -> bool:
        """One slice of a walk that keeps only addresses. Returns whether it is over."""
        call = held_function("caulk_private_heap_survey", ctypes.c_int, *_WALK_ARGUMENTS)
        if (outcome := call(self._progress, [*targets, *self._also], seconds, tiers)) < 0:
            raise LibraryError("libcaulk.so failed to walk the heap")
        return bool(outcome)

    def end_survey(self) -> None:
        """Outside a hold. The next walk is quick: it takes only a sample of the ways to the targets."""
        function("caulk_private_heap_end_survey", None, ctypes.c_void_p)(self._progress)

    def walk(self, targets: list[type], tiers: list[list[object]], seconds: float) -> Forest:
        """Walks from each tier of roots in turn. Roots are numbered on through the tiers."""
        call = held_function("caulk_private_heap_walk", ctypes.c_int, *_WALK_ARGUMENTS, _OBJECT)
        return self._run(call, targets, seconds, tiers)

    def orphans(self, targets: list[type], seconds: float) -> Forest:
        """Walks from everything that the collector tracks and that no earlier walk reached."""
        call = held_function("caulk_private_heap_orphans", ctypes.c_int, *_WALK_ARGUMENTS)
        return self._run(call, targets, seconds)

    def _run(self, call: Callable[..., int], targets: list[type], seconds: float, *more: object) -> Forest:
        found: list[Any] = []
        outcome = call(self._progress, [*targets, *self._also], seconds, found, *more)
        if outcome < 0:
            raise LibraryError("libcaulk.so failed to walk the heap")
        table = memoryview(found.pop()).cast("q")
        parents, roots, classes, children, counts, sizes = (table[column::6] for column in range(6))
        return Forest(found, parents, roots, classes, children, counts, sizes, complete=bool(outcome))


def frame_slots(frame: FrameType, count: int, unbound: object) -> list[object]:
    """The values of a frame's `count` local, cell and free variables, before Python 3.13."""
    values: list[object] = []
    arguments = (_OBJECT, ctypes.c_uint32, ctypes.c_size_t, _OBJECT, _OBJECT)
    call = held_function("caulk_private_frame_slots", ctypes.c_int, *arguments)
    if call(frame, sys.version_info.minor, count, unbound, values) < 0:
        raise LibraryError("libcaulk.so cannot read this interpreter's frames")
    return values


def is_uncoalesced(tensor: int) -> bool:
    """Of the tensor with this `_cdata`. torch's own method releases the GIL."""
    return bool(held_function("caulk_private_is_uncoalesced", ctypes.c_bool, ctypes.c_size_t)(tensor))


def sparse_parts(tensor: int) -> list[int]:
    """The addresses of the indices and values of the tensor with this `_cdata`. Empty unless it is sparse."""
    call = held_function("caulk_private_sparse_parts", ctypes.c_void_p, ctypes.c_size_t)
    return list(take_json(call(tensor)))
