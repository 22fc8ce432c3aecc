"""The library's side of pooling and watching."""

import ctypes
from collections.abc import Sequence

from caulk._native.library import function, take_json


def watch() -> str | None:
    """Hooks PyTorch's own allocator. Returns why that failed, or None."""
    return _obstacle("caulk_private_watch")


def adopt(device: int, reserved: int, blocks: Sequence[tuple[int, int]]) -> None:
    """Enters the (address, size) of blocks that were live before watching began."""
    pairs = (ctypes.c_uint64 * 2 * len(blocks))(*blocks)
    call = function(
        "caulk_private_adopt", None, ctypes.c_int, ctypes.c_uint64, ctypes.c_void_p, ctypes.c_size_t
    )
    call(device, reserved, pairs, len(blocks))


def _obstacle(name: str) -> str | None:
    reason: str | None = take_json(function(name, ctypes.c_void_p)())
    return reason
