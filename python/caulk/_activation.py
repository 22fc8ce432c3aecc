"""Chooses the mode, and starts attribution and monitoring."""

import importlib
import os
import sys
import threading
from collections.abc import Callable
from typing import Literal

from caulk._message import say
from caulk._native import allocator, library

Mode = Literal["pool", "watch", "host"]

_POOL_WORDS = ("1", "true", "on", "yes")
_OFF_WORDS = ("", "0", "false", "off", "no")

_lock = threading.RLock()
_mode: Mode | None = None
_mark: Callable[[], None] | None = None


def install_from_environment() -> None:
    """Does what `CAULK` asks for. It runs inside the user's `import torch`, so it never raises."""
    word = _switch()
    if word in _OFF_WORDS:
        return
    if word not in (*_POOL_WORDS, "watch"):
        say(
            f"CAULK={os.environ['CAULK']!r} is not understood, so caulk is off. "
            "Set it to 1 (pool and report), watch (report only) or 0."
        )
        return
    try:
        install()
    except Exception as error:
        say(f"could not start, so the job runs without it: {error}")


def install() -> Mode:
    global _mode
    # Under CAULK=1 this import installs us by itself, so it comes before the lock and the test.
    importlib.import_module("torch")
    with _lock:
        if _mode is None:
            library.load()
            _mode = _start_allocator()
            _start_reporting(_mode)
        return _mode


def mark_epoch() -> None:
    # Handing torch the library as a pluggable allocator also switches caulk on.
    if _mode is None and "torch" in sys.modules and library.is_loaded() and allocator.attach():
        install()
    if _mark is not None:
        _mark()


def _switch() -> str:
    return os.environ.get("CAULK", "").strip().lower()


def _start_allocator() -> Mode:
    """Takes the best mode that is safe here, and says in one line why it is not the one asked for."""
    from caulk._compat import obstacles, pooling, watching

    if pooling.resume():
        return "pool"
    if obstacles.why_no_gpu():
        return "host"
    why_not_native = obstacles.why_not_native()
    why_not_pool = None
    if why_not_native is None and _switch() != "watch":
        why_not_pool = pooling.start()
        if why_not_pool is None:
            return "pool"
    if why_not_watch := why_not_native or watching.start():
        say(f"reporting on host memory only, because {why_not_watch}.")
        return "host"
    if why_not_pool:
        say(f"running in watch mode, with PyTorch's own allocator, because {why_not_pool}.")
    return "watch"


def _start_reporting(mode: Mode) -> None:
    global _mark
    try:
        from caulk import _attribution, _monitor

        _attribution.start()
        _monitor.start(mode)
        _mark = _monitor.mark_epoch
    except Exception as error:
        say(f"reporting could not start, so the job runs without it: {error!r}")
