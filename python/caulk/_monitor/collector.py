"""Pauses the garbage collector, so that caulk's own allocations never collect the job's garbage."""

import gc
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_paused_by: int | None = None  # The thread.


@contextmanager
def paused() -> Iterator[None]:
    global _paused_by
    if not gc.isenabled():
        yield
        return
    _paused_by = threading.get_ident()
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
        _paused_by = None


def _resume_in_child() -> None:
    """The thread that would have ended the pause does not exist in a forked child."""
    global _paused_by
    if _paused_by not in (None, threading.get_ident()):
        gc.enable()
        _paused_by = None


os.register_at_fork(after_in_child=_resume_in_child)
