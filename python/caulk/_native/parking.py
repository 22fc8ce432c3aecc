"""The library's side of parking: a thread of the job's waits in a native call, while one of caulk's works.

What the job's threads call is bound once and is no Python function, so that a hook adds no frame of ours in
which one of the job's signal handlers could run, or its exception be lost.
"""

from collections.abc import Callable
from ctypes import (
    CFUNCTYPE,
    Structure,
    byref,
    c_bool,
    c_double,
    c_int,
    c_int64,
    c_uint64,
    c_void_p,
    py_object,
)
from enum import IntEnum
from types import CodeType
from typing import TypeVar

from caulk._native import collector
from caulk._native.library import function, held_function, take_json

_T = TypeVar("_T")
_Callback = CFUNCTYPE(None)

NEVER = 2**64 - 1


class Cause(IntEnum):
    EVENT, STEP, CALL, MARK, CLOCK, ALARM, ITERATION, LOOP_END, STRANGER, NEW_HIGH, QUESTION = range(11)


class Arrival(Structure):
    """A wish for an analysis. `thread` is the one that waits for it, or 0."""

    _fields_ = (("cause", c_uint64), ("thread", c_uint64), ("optimizer", c_uint64))
    cause: int
    thread: int
    optimizer: int


class Ticks(Structure):
    """The library's own words. The thread whose tick brings `count` to `due` parks."""

    _fields_ = (("count", c_uint64), ("due", c_uint64))
    count: int
    due: int


class _Loop(Structure):
    _fields_ = tuple(
        (name, c_int64) for name in ("code", "thread", "head", "after", "globals", "name", "slot", "value")
    )


_ticks = (c_uint64 * 3).from_address(held_function("caulk_private_ticks", c_void_p)())
STEPS, CALLS, ITERATIONS = (Ticks.from_address(address) for address in _ticks)

# For the job's threads.
park: Callable[[bool], None] = held_function("caulk_private_park", None, c_bool)
stepped: Callable[[object], object] = held_function("caulk_private_step_function", py_object)()
mark: Callable[[], None] = held_function("caulk_private_mark", None)
before_fork: Callable[[], None] = held_function("caulk_private_before_fork", None)
after_fork_in_parent: Callable[[], None] = held_function("caulk_private_after_fork_in_parent", None)
after_fork_in_child: Callable[[], None] = held_function("caulk_private_after_fork_in_child", None)
close: Callable[[], None] = held_function("caulk_private_close", None)

# For the analysis.
take_time: Callable[[], None] = held_function("caulk_private_take_time", None)
rest: Callable[[float], bool] = held_function("caulk_private_rest", c_bool, c_double)
watch: Callable[[bool, float], None] = held_function("caulk_private_report", None, c_bool, c_double)
stop_watching: Callable[[], None] = held_function("caulk_private_stop_watching", None)

_lent: list[object] = []  # The library may use these at any time, so none is ever freed.
_followed: list[CodeType] = []
_errands: list[Callable[[], None]] = []
_run_errand = _Callback(lambda: _errands.pop()())


def open_to(analyse: Callable[[], None]) -> None:
    """Has each analysis call `analyse`."""
    collector.take_over()
    _lent.append(callback := _Callback(analyse))
    held_function("caulk_private_open", None, _Callback)(callback)


def count_calls(code: CodeType, last_offset: int) -> str | None:
    """Counts the outermost frames of this code, as they run up to that offset. Returns why not, or None."""
    _lent.append(code)
    count = function("caulk_private_count_calls", c_void_p, py_object, c_int)
    obstacle: str | None = take_json(count(code, last_offset // 2))
    return obstacle


def follow_loop(
    code: CodeType,
    thread: int,
    ends: tuple[int, int] | None,
    *,
    variable: int | tuple[int, str] | None,
    value: int,
) -> None:
    """Tells of a `range` iterator that dies at these offsets, and of each change of the variable's value.

    The variable is a slot of the frame, or a global: its dictionary's identity, and one of the code's names.
    """
    loop = _Loop.from_address(held_function("caulk_private_epoch_loop", c_void_p)())
    loop.code, _followed[:] = 0, [code]
    loop.thread, loop.value = thread, value
    loop.head, loop.after = (offset // 2 for offset in ends) if ends else (-3, -3)
    loop.globals = loop.name = 0
    loop.slot = variable if isinstance(variable, int) else -1
    if isinstance(variable, tuple):
        loop.globals, loop.name = variable[0], id(code.co_names[code.co_names.index(variable[1])])
    loop.code = id(code)


def take_arrival() -> Arrival | None:
    arrival = Arrival()
    return arrival if held_function("caulk_private_take_arrival", c_bool, c_void_p)(byref(arrival)) else None


def apart(action: Callable[[], _T]) -> _T:
    """Runs an action that opens files on a thread with descriptors of its own, and not the job's."""
    results: list[_T] = []
    errors: list[BaseException] = []

    def errand() -> None:
        try:
            results.append(action())
        except BaseException as error:
            errors.append(error)

    _errands.append(errand)
    function("caulk_private_apart", None, _Callback)(_run_errand)
    if errors:
        raise errors.pop()
    return results.pop()
