"""The library's side of pooling and watching."""

import ctypes
from collections.abc import Sequence
from typing import Any

from caulk._native.library import function, take_json


def check_pooling() -> str | None:
    """Returns why the loaded torch cannot run on the pool, or None. It does not start CUDA."""
    return _obstacle("caulk_private_check_pooling")


def attach() -> bool:
    """Wires torch's current allocator if it calls `caulk_malloc`, and says whether it is now caulk's."""
    return bool(function("caulk_private_attach", ctypes.c_bool)())


def pass_through(reason: str) -> None:
    """Leaves each device that has no pool yet to PyTorch's allocator, and says why."""
    function("caulk_private_pass_through", None, ctypes.c_char_p)(reason.encode())


def segments() -> list[dict[str, Any]]:
    """The pool's runs of backed addresses on every device, each tiled by its blocks."""
    found = take_json(function("caulk_private_segments", ctypes.c_void_p)())
    return [segment | {"device": int(device)} for device, segments in found.items() for segment in segments]


def device_memory(device: int) -> tuple[int, int] | None:
    """Free and total bytes. Asking torch could break a capture, or wait for the loader with the GIL."""
    figures = take_json(function("caulk_private_device_memory", ctypes.c_void_p, ctypes.c_int)(device))
    return None if figures is None else (figures[0], figures[1])


def history() -> tuple[dict[int, list[dict[str, Any]]], int]:
    """The recorded events of pooled blocks by device, and how many events a device may keep."""
    events, limit = take_json(function("caulk_private_history", ctypes.c_void_p)())
    return {int(device): trace for device, trace in events.items()}, limit


def watch() -> str | None:
    """Hooks PyTorch's own allocator. Returns why that failed, or None."""
    return _obstacle("caulk_private_watch")


def adopt(device: int, reserved: int, blocks: Sequence[tuple[int, int]]) -> None:
    """Enters the (address, size) of blocks that were live before watching began."""
    pairs = (ctypes.c_uint64 * (2 * len(blocks)))(*(word for block in blocks for word in block))
    call = function(
        "caulk_private_adopt", None, ctypes.c_int, ctypes.c_uint64, ctypes.c_void_p, ctypes.c_size_t
    )
    call(device, reserved, pairs, len(blocks))


def _obstacle(name: str) -> str | None:
    reason: str | None = take_json(function(name, ctypes.c_void_p)())
    return reason
