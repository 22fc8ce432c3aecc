"""Hears of calls of the C function `caulk_epoch()`, so that they end the same epochs as `caulk.epoch()`."""

import atexit
import ctypes
from collections.abc import Callable

from caulk._native.library import function

_callbacks: list[object] = []  # The library may be calling one at any time, so none is ever freed.


def redirect(mark: Callable[[], None]) -> None:
    """Has Python's own threads run `mark`. A call from any other waits for `take_waiting`."""
    set_marker = function("caulk_private_set_marker", None, ctypes.c_void_p)
    _callbacks.append(callback := ctypes.CFUNCTYPE(None)(mark))
    set_marker(callback)
    atexit.register(set_marker, None)


def take_waiting() -> bool:
    return bool(function("caulk_private_take_mark", ctypes.c_bool)())
