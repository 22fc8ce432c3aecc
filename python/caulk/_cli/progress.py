"""A progress bar on stderr, for a terminal only."""

import shutil
import sys
import time

_SHORTEST_PAUSE = 0.1
_WIDEST_BAR = 30


class ProgressBar:
    def __init__(self) -> None:
        self._is_wanted = sys.stderr.isatty()
        self._next_time = 0.0
        self._width = 0  # Of what is on the screen.

    def show(self, title: str, done: int, total: int) -> None:
        if done == total:
            self.clear()
            self._next_time = 0.0
        elif self._is_wanted and time.monotonic() >= self._next_time:
            self._next_time = time.monotonic() + _SHORTEST_PAUSE
            filled = _WIDEST_BAR * done // total
            line = f"{title} [{'#' * filled:<{_WIDEST_BAR}}] {done:,}/{total:,}"
            line = line[: shutil.get_terminal_size().columns - 1]
            self._width = len(line)
            print(f"\r{line}", end="", file=sys.stderr, flush=True)

    def clear(self) -> None:
        if self._width:
            print(f"\r{'':{self._width}}\r", end="", file=sys.stderr, flush=True)
            self._width = 0
