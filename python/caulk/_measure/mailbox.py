"""Lets the main process ask a worker which variables hold its memory.

The first worker of each loader keeps a mailbox: an anonymous file, which its parent opens through /proc.
The parent sets the first byte. The worker sees that at its next batch, and writes its answer after it.
It never uses the descriptor again, so the job may close it.
"""

import ctypes
import math
import os
from collections.abc import Callable
from typing import TypeVar

from caulk._native import parking, slices

_T = TypeVar("_T")

_NAME = "caulk-mailbox"
_SIZE = 64 * 1024
_IN_SLICES, _AT_ONCE = 1, 2  # At an epoch's end, the worker may be held up.
_CLOSE_ON_EXEC, _READ_AND_WRITE, _SHARED = 1, 3, 1

# They are looked up now, since waiting for the loader can deadlock once the job runs.
_libc = ctypes.CDLL(None)
_memfd_create, _ftruncate, _mmap = _libc.memfd_create, _libc.ftruncate, _libc.mmap
_mmap.restype = ctypes.c_ssize_t

# A worker that lives for one pass cannot be asked in time, so it inherits the question.
_next_workers_are_asked = False


class Mailbox:
    """The worker's side."""

    def __init__(self, address: int) -> None:
        self.question = ctypes.c_uint8.from_address(address)
        self.question.value = _AT_ONCE * _next_workers_are_asked
        self._answer = (ctypes.c_char * (_SIZE - 1)).from_address(address + 1)

    @classmethod
    def open(cls) -> "Mailbox | None":
        # conda's builds of Python may lack `os.memfd_create`, and `mmap` would keep a second descriptor.
        file = _memfd_create(_NAME.encode(), _CLOSE_ON_EXEC)
        if file < 0 or _ftruncate(file, ctypes.c_long(_SIZE)) < 0:
            return None
        address = _mmap(None, ctypes.c_size_t(_SIZE), _READ_AND_WRITE, _SHARED, file, ctypes.c_long(0))
        return None if address == -1 else cls(address)

    def answer(self, find: Callable[[], bytes]) -> None:
        if self.question.value == _AT_ONCE:
            slices.take_time()
        self.question.value = 0
        slices.later(lambda: setattr(self._answer, "value", find()))


def ask(pid: int) -> None:
    question = _AT_ONCE if slices.time_left() == math.inf else _IN_SLICES
    _using_mailbox(pid, lambda mailbox: os.pwrite(mailbox, bytes([question]), 0))


def ask_next_workers(is_asked: bool) -> None:
    global _next_workers_are_asked
    _next_workers_are_asked = is_asked


def answer(pid: int) -> bytes:
    """The worker's latest answer, of which a part may be missing if it is writing another."""
    return (_using_mailbox(pid, lambda mailbox: os.pread(mailbox, _SIZE, 1)) or b"").partition(b"\0")[0]


def _using_mailbox(pid: int, use: Callable[[int], _T]) -> _T | None:
    def find_and_use() -> _T | None:
        for path in filter(_is_mailbox, (f"/proc/{pid}/fd/{each}" for each in os.listdir(f"/proc/{pid}/fd"))):
            mailbox = os.open(path, os.O_RDWR | os.O_NONBLOCK)
            try:  # The worker may have given the number to a file of its own meanwhile.
                return use(mailbox) if _is_mailbox(f"/proc/thread-self/fd/{mailbox}") else None
            finally:
                os.close(mailbox)
        return None

    try:
        return parking.apart(find_and_use)
    except OSError:
        return None


def _is_mailbox(link: str) -> bool:
    try:
        return os.readlink(link).startswith(f"/memfd:{_NAME}")
    except FileNotFoundError:  # It was closed since the listing.
        return False
