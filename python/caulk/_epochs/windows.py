"""How long windows are, when a job gets them, and how far they are believed.

Windows are for jobs without epochs, but at first no job has any. Cutting an epoch into windows would
make a leak of every list that is cleared once an epoch. So windows wait while an epoch's end is likely
to come, and if it is long in coming, what they find is held in doubt.
"""

from collections.abc import Callable

from caulk._epochs import callers
from caulk._epochs.passes import Pass, Passes
from caulk._epochs.spans import Doubt, Spans
from caulk._native.clock import monotonic
from caulk._report.model.records import Source

FIRST_TICKS = 2
FIRST_SECONDS = 0.5

_WINDOWS_PER_LENGTH = 4  # One more than a trend needs, so that each length can show one.
_LONGEST_SECONDS = 600.0
# From this length on, windows double at once until a report's millisecond is lost in them.
_HURRIED_TICKS = 64
_SHORTEST_SECONDS = 0.2
# A window waits at least this long for the optimizer or module that ended the last one.
_ALIGNMENT_TICKS = 16

_PATIENCE_SECONDS = 30.0
_PATIENCE_TICKS = 256
_SHORT_PASS = {"once": 48, "stream": _PATIENCE_TICKS}
_EARLY_TICKS = 128
_EARLY_SECONDS = 120.0
# With no end in sight, doubt lasts this many times as long as the job has run.
_DOUBT_FACTOR = 10


class Schedule:
    """Window lengths, in ticks or seconds: each is used four times and then doubled."""

    def __init__(self, length: float, *, has_begun: bool = False) -> None:
        self.length = length
        self.has_begun = has_begun
        self._ended = 0
        self._last_ticker: int | None = None

    def is_due(self, ticks: int, ticker: int) -> bool:
        """A job with several optimizers or models is only comparable with itself at the same one."""
        is_aligned = self._last_ticker in (None, ticker)
        return ticks >= self.length + (0 if is_aligned else max(self.length, _ALIGNMENT_TICKS))

    def ticks_to_wait(self, ticks: int) -> float:
        """Until the next look. Each one parks the job, and the awaited optimizer may be gone for good."""
        if not self.has_begun:
            return max(self.length - ticks, 1 + ticks // 8)
        overdue = ticks - self.length
        return max(-overdue, 1 if overdue < 2 * _ALIGNMENT_TICKS else overdue // 4)

    def advance(self, length: float, seconds: float, ticker: int | None = None) -> None:
        if not self.has_begun:
            self.length, self.has_begun = length, True  # The first window may have been held up.
        self._ended += 1
        self._last_ticker = ticker
        is_hurried = ticker is not None and self.length >= _HURRIED_TICKS and seconds < _SHORTEST_SECONDS
        if is_hurried or (self._ended % _WINDOWS_PER_LENGTH == 0 and 2 * seconds <= _LONGEST_SECONDS):
            self.length *= 2


class Patience:
    def __init__(self, spans: Spans, passes: Passes, will_step: Callable[[], bool]) -> None:
        self.follows_loop = False
        self._spans = spans
        self._passes = passes
        self._will_step = will_step
        self._plans = callers.Plans(marks=False, training=False)
        self._first_due: dict[Source, float] = {}

    def allows_windows(self, source: Source, thread: int) -> bool:
        """Whether windows should begin, now that the first is due in the code that this thread runs."""
        current = self._passes.under_way(self._spans.steps)
        if (current is not None and self._is_worth_awaiting(current)) or not callers.is_looping(thread):
            return False
        self._plans = callers.plans(thread)
        waited = monotonic() - self._first_due.setdefault(source, monotonic())
        return not self._expects_better() or waited >= _PATIENCE_SECONDS

    def doubt(self, source: Source) -> Doubt | None:
        """Any doubt about the window that is ending."""
        so_far = self._spans.epoch_so_far(source)
        age = monotonic() - self._first_due.setdefault(source, monotonic())
        if (self._spans.steps or self._spans.calls) < _EARLY_TICKS and age < _EARLY_SECONDS:
            return Doubt("early", _DOUBT_FACTOR * so_far)
        current = self._passes.under_way(self._spans.steps)
        if current is not None and current.is_open:
            if current.length is not None and (current.repetition == "loop" or not self._spans.steps):
                rest = so_far * (current.length - current.batches) / max(current.batches, 1)
                return Doubt("partial" if self._spans.steps else "gathering", rest)
            if current.repetition == "loop":
                return Doubt("partial", _DOUBT_FACTOR * so_far)
        return Doubt("partial", _DOUBT_FACTOR * so_far) if self._expects_better() else None

    def doubt_at_exit(self) -> Doubt | None:
        """No more will be seen, so only what is bounded for certain stays in doubt."""
        last = self._passes.newest
        was_gathering = not self._spans.steps and last is not None and last.is_whole and last.length
        return Doubt("gathering", -1) if was_gathering else None

    def _expects_better(self) -> bool:
        """Whether marks, the loop's next epoch or the first optimizer step are still to come."""
        will_step = not self._spans.steps and (self._plans.training or self._will_step())
        return self._plans.marks or self.follows_loop or will_step

    def _is_worth_awaiting(self, current: Pass) -> bool:
        """Whether the pass will probably end as an epoch, and soon enough to do without windows."""
        is_recent = monotonic() - current.began < _PATIENCE_SECONDS
        if current.length is None:
            return is_recent and current.repetition == "loop" and self._spans.ticks() < _PATIENCE_TICKS
        if current.repetition == "loop":
            return is_recent or (current.is_open and 4 * current.batches > current.length)
        return is_recent and current.length < _SHORT_PASS[current.repetition]
