"""How long a search may take."""

import functools
import math
import os
import time

from caulk._message import say

_DEFAULT_SECONDS = 1.0


@functools.cache
def search_seconds() -> float:
    """`CAULK_SEARCH_SECONDS`. Zero turns the search off."""
    text = os.environ.get("CAULK_SEARCH_SECONDS", "").strip()
    try:
        seconds = float(text or _DEFAULT_SECONDS)
    except ValueError:
        seconds = math.nan
    if 0 <= seconds < math.inf:
        return seconds
    say(f"CAULK_SEARCH_SECONDS={text!r} is not a number of seconds, such as 0.5. Using {_DEFAULT_SECONDS:g}.")
    return _DEFAULT_SECONDS


class Budget:
    """Counts this thread's CPU time, so that a busy machine does not change what is found.

    Each stage may run until a given share of the whole is spent, which leaves time for those after it.
    """

    _STEPS_PER_READING = 128

    def __init__(self, seconds: float) -> None:
        self.ran_out = False
        self._seconds = seconds
        self._start = time.thread_time()
        self._share = 1.0
        self._countdown = 0

    def allow(self, share: float) -> None:
        self._share = share
        self._countdown = 0

    def left(self) -> float:
        return self._share * self._seconds - (time.thread_time() - self._start)

    def spent(self) -> bool:
        """Call before each small step of work."""
        self._countdown -= 1
        if self._countdown > 0:
            return False
        if self.left() > 0:
            self._countdown = self._STEPS_PER_READING
            return False
        self.ran_out = True
        return True
