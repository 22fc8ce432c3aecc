"""Exceptions that are the job's own."""

import functools
import signal
import sys
import traceback
from types import CodeType


def uncaught_exception() -> str | None:
    """The name of the exception that is ending the interpreter. Call it at exit."""
    error, trace = getattr(sys, "last_value", None), getattr(sys, "last_traceback", None)
    # A shell or a notebook sets these too, for an error that it caught some frames down.
    if error is None or trace is None or trace.tb_frame.f_back is not None or hasattr(sys, "ps1"):
        return None
    is_program = trace.tb_frame.f_globals.get("__name__") in ("__main__", "runpy")
    is_cell = trace.tb_frame.f_code.co_filename.startswith("<") and sys.argv[0] not in ("-c", "-", "")
    return type(error).__name__ if is_program and not is_cell else None


def is_from_signal_handler(error: Exception) -> bool:
    """A handler raises wherever the main thread happens to be, as a timeout does. That is not our fault."""
    handlers = {_code(signal.getsignal(number)) for number in signal.valid_signals()}
    return any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__))


def _code(handler: object) -> CodeType | None:
    if isinstance(handler, functools.partial):
        return _code(handler.func)
    function = handler if hasattr(handler, "__code__") else type(handler).__call__
    return getattr(function, "__code__", None)
