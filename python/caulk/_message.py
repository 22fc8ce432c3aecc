"""What the package says to the user."""

import os
import re
import sys
from contextlib import ExitStack, suppress
from typing import TextIO

_ALARM, _CAUTION, _PLAIN, _CLEAR_LINE = "\x1b[1;31m", "\x1b[1;33m", "\x1b[0m", "\r\x1b[K"
_VERDICT = re.compile(r"^(?:caulk: )?(?:(LEAK|GROWING|WARNING)|HELD|GARBAGE)(?=  )", re.MULTILINE)


def say(text: str, *, clear_line: bool = False) -> None:
    """Prints `caulk: TEXT` on stderr in one write, so that the lines of several ranks do not mix.

    `clear_line` is for a terminal on which another process may have drawn a progress bar.
    """
    stream, text = sys.stderr, f"caulk: {text}\n"
    # A missing or closed stderr must not stop the job, and there is nowhere else to complain.
    with suppress(AttributeError, OSError, ValueError), ExitStack() as bars:
        if _is_terminal(stream):
            text = text if os.environ.get("NO_COLOR") else _VERDICT.sub(_coloured, text)
            text = _CLEAR_LINE + text if clear_line else text
        _lift_progress_bars(bars, stream)
        _write(stream, text)


def _is_terminal(stream: TextIO) -> bool:
    # What jobs put in place of stderr often has only `write` and `flush`.
    return hasattr(stream, "isatty") and stream.isatty() and os.environ.get("TERM") != "dumb"


def _coloured(verdict: re.Match[str]) -> str:
    return f"{_ALARM if verdict[1] else _CAUTION}{verdict[0]}{_PLAIN}"


def _lift_progress_bars(stack: ExitStack, stream: TextIO) -> None:
    """Clears tqdm's bars, to be drawn again beneath the text."""
    tqdm = getattr(sys.modules.get("tqdm.std"), "tqdm", None)
    # With no bars, asking would make tqdm create its lock between processes.
    if tqdm is not None and getattr(tqdm, "_instances", None):
        with suppress(Exception):
            stack.enter_context(tqdm.external_write_mode(file=stream))


def _write(stream: TextIO, text: str) -> None:
    if stream is not sys.__stderr__:
        stream.write(text)
        stream.flush()
        return
    # Text that a closed pipe or a full disk had left in Python's buffer would make the exit status 120.
    stream.flush()
    data = text.encode(stream.encoding, "backslashreplace")
    while data:
        data = data[os.write(stream.fileno(), data) :]
