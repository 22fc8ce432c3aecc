"""Cuts a job into epochs, or failing that into windows.

It is not told of every step and call. It keeps the counts at which it wants to be.
"""

import math
import threading
from collections.abc import Callable
from typing import Protocol

from caulk._epochs import callers, loops
from caulk._epochs.passes import Pass, Passes
from caulk._epochs.spans import Ending, Span, Spans
from caulk._epochs.windows import FIRST_SECONDS, FIRST_TICKS, Patience, Schedule
from caulk._holders.objects import is_users
from caulk._report.model.records import WINDOW_SOURCES, Source

# Once a job has shown its rhythm, a coarser kind of window takes over only after this long without it.
_OVERDUE_FACTOR = 8
_OVERDUE_STEPS = 1000
_OVERDUE_SECONDS = 60.0
_LONGEST_POLL = 2.0  # The job may lose its rhythm at any time.
# A report takes about a millisecond, which a job of thousands of tiny epochs would feel.
_ALWAYS_REPORTED = 100
_SHORTEST_REPORT_SECONDS = 0.2


class Job(Protocol):
    """What the finder asks of torch and of the ledger."""

    def will_step(self) -> bool:
        """Whether there is an optimizer whose steps would be heard."""

    def allocated_bytes(self) -> int:
        """A figure that changes whenever the job allocates."""

    def has_compiled(self) -> bool:
        """Whether the job's calls may go unheard."""


class EpochFinder:
    def __init__(self, job: Job, report: Callable[[Span], None]) -> None:
        self.spans = Spans()
        self._job = job
        self._report = report
        self._passes = Passes()
        self._patience = Patience(self.spans, self._passes, job.will_step)
        self._is_marked = False
        self._by_ticks = Schedule(FIRST_TICKS)
        self._has_stepped = False
        self._next_step_check: float = 1
        self._next_call_check: float = 1
        self._timer = _Timer()
        self._loop: loops.Loop | None = None
        self._is_one_pass = False  # Whether that loop will not come round again.
        self._is_between_loops = False  # Whether its end has ended a span, and no epoch has begun since.
        self._iterations = 0  # That have been heard of.
        self.next_iteration = 1

    @property
    def next_step(self) -> float:
        return 0 if self._passes.unjudged else self._next_step_check

    @property
    def next_call(self) -> float:
        return 0 if self._timer.awaits_call else self._next_call_check

    def marked(self) -> None:
        self._is_marked, self._next_call_check = True, math.inf
        self._passes.unjudged.clear()
        self._end_epoch("explicit")

    def pass_began(self, new: Pass) -> None:
        if self._is_marked or self._is_in_followed_loop(new):
            return
        if loop := loops.on_stack(new.starters):
            if loop != self._loop:
                self._follow(loop, new.starters, new.thread, iterations=False)
            self._is_between_loops = False
            if self._is_one_pass:
                new.repetition = "once"
        is_heard = self.spans.steps or not self._job.will_step()
        if is_heard and self._passes.start_ends_epoch(new, self.spans.steps):
            self._end_epoch("dataloader")

    def first_batch(self, current: Pass) -> None:
        if not self._is_marked and not self._is_in_followed_loop(current):
            self._passes.first_batch(current)

    def iterated(self, iterations: int) -> None:
        """The first step or call of another iteration of the loop is about to be counted."""
        ended, self._iterations = iterations - self._iterations - self._is_between_loops, iterations
        self._is_between_loops, spans = False, self.spans
        if ended > 0 and self._patience.follows_loop and not self._is_marked:
            spans.fold_epochs(ended - 1)
            self._end_epoch("loop")
        # Those that would only be folded are not parked for.
        is_routine = spans.epochs >= _ALWAYS_REPORTED
        self.next_iteration = (
            iterations + 1 + int(is_routine * _SHORTEST_REPORT_SECONDS / 4 / spans.epoch_seconds)
        )

    def loop_ended(self, iterations: int) -> None:
        self.spans.fold_epochs(max(iterations - self._iterations - self._is_between_loops, 0))
        self._iterations, self.next_iteration = iterations, iterations + 1
        if not self._is_marked and not self._is_between_loops:
            self.finish("loop")
            self._is_between_loops = True
            self._next_step_check = self.spans.steps + 1
            self._passes.unjudged.clear()
            self._passes.next_epoch()

    def stepped(self, optimizer: int, thread: int) -> None:
        spans = self.spans
        self._next_call_check = math.inf
        if not self._has_stepped:  # Until now the schedule was for calls.
            self._has_stepped, self._by_ticks = True, Schedule(FIRST_TICKS)
        if spans.steps >= self._next_step_check:
            self._look_for_loop(thread, is_first=spans.steps == 1 and not spans.calls)
        if self._passes.unjudged and self._passes.step_ends_epoch(spans.steps):
            self._end_epoch("dataloader")
        elif spans.steps >= self._next_step_check:
            self._next_step_check = spans.steps + self._consider_tick_window("steps", optimizer, thread)

    def called(self, module: int, thread: int) -> None:
        """Hears of a top-level module call before it runs, and so before `spans` counts it."""
        spans = self.spans
        if spans.calls + 1 >= self._next_call_check:
            self._look_for_loop(thread, is_first=not spans.steps and not spans.calls)
        if self._timer.awaits_call:
            self._end_time_window()
        elif self._is_marked or spans.steps or spans.epochs or self._job.will_step():
            self._next_call_check = math.inf
        elif spans.calls + 1 >= self._next_call_check:
            self._next_call_check = spans.calls + 1 + self._consider_tick_window("forward", module, thread)

    def poll(self) -> float:
        """Ends windows of time. Returns the seconds until it has work."""
        spans = self.spans
        if self._is_marked:
            return math.inf
        if self._progress() != self._timer.progress:
            self._timer = _Timer(self._progress(), quiet_from=spans.seconds())
        timer = self._timer
        wait = self._timed_length() - (spans.seconds() - timer.quiet_from)
        if wait > 0:
            return min(wait, _LONGEST_POLL)
        if not timer.awaits_call and self._is_busy():
            # The start of a call is a better moment than any, as no activations are live.
            timer.awaits_call = spans.calls > 0 and not self._job.has_compiled()
            if not timer.awaits_call:
                self._end_time_window()
        return FIRST_SECONDS

    def finish(self, ending: Ending) -> None:
        """Ends the last span, if the job has worked since the one before."""
        spans = self.spans
        has_stepped = spans.steps > 0 and spans.ticks() > 0
        if self._is_marked:
            if has_stepped:
                self._report(spans.end_epoch("explicit", ending=ending))
        elif self._is_between_loops and not has_stepped:
            return
        elif spans.source in WINDOW_SOURCES:
            self._report(spans.end_window(spans.source, self._patience.doubt_at_exit(), ending=ending))
        elif self._patience.follows_loop:
            self._report(spans.end_epoch("loop", ending=ending))
        elif self._passes.have_led or (spans.epochs and (has_stepped or not spans.steps)):
            self._report(spans.end_epoch("dataloader", ending=ending))
        elif has_stepped:
            self._report(spans.end_window("steps", None, ending=ending))

    def _look_for_loop(self, thread: int, *, is_first: bool) -> None:
        """Work that no loader feeds has its epochs from the loop. `is_first` is for the job's first."""
        if self._is_marked or (self._passes.newest and self._passes.newest.is_open) or self._passes.have_led:
            return
        stack = callers.stack_of_thread(thread)
        loop = loops.on_stack(stack)
        if loop is None or loop == self._loop or callers.plans(thread).marks:
            return
        # PPO's epochs, say, come only after other work, and are a small part of an outer loop.
        if is_first or (is_users(loop.code.co_filename) and not loop.is_repeated(stack)):
            if self._patience.follows_loop and not self._is_between_loops:
                self._end_epoch("loop")
            self._follow(loop, stack, thread, iterations=True)
            self._is_between_loops = False

    def _follow(self, loop: loops.Loop, stack: callers.Stack, thread: int, *, iterations: bool) -> None:
        is_repeated = loop.is_repeated(stack)
        self._loop, self._is_one_pass = loop, not is_repeated and loops.is_one_pass(loop, thread)
        iterations &= not self._is_one_pass
        self._patience.follows_loop = loops.follow(loop, thread, iterations=iterations, end=not is_repeated)

    def _is_in_followed_loop(self, current: Pass) -> bool:
        return (
            self._patience.follows_loop and self._loop is not None and self._loop.encloses(current.starters)
        )

    def _consider_tick_window(self, source: Source, ticker: int, thread: int) -> float:
        """Returns the ticks until it is to be considered again."""
        spans, schedule = self.spans, self._by_ticks
        is_due = schedule.is_due(spans.ticks(), ticker)
        if is_due and (schedule.has_begun or self._patience.allows_windows(source, thread)):
            schedule.advance(spans.ticks(), spans.seconds(), ticker)
            self._timer = _Timer(self._progress())
            self._report(spans.end_window(source, self._patience.doubt(source)))
        return schedule.ticks_to_wait(spans.ticks())

    def _progress(self) -> tuple[int, int]:
        """It stands still only in a job that is left to the clock."""
        return self.spans.steps, self.spans.calls if self._next_call_check < math.inf else 0

    def _timed_length(self) -> float:
        spans = self.spans
        if self._timer.schedule.has_begun:
            return self._timer.schedule.length
        if spans.steps or spans.epochs or (self._progress()[1] and not self._job.has_compiled()):
            return max(_OVERDUE_SECONDS, _OVERDUE_FACTOR * spans.longest_seconds)
        return FIRST_SECONDS

    def _is_busy(self) -> bool:
        """Whether the job allocates in a loop, rather than sleeping, importing or launching others."""
        timer = self._timer
        before, timer.allocated = timer.allocated, self._job.allocated_bytes()
        timer.busy_polls = timer.busy_polls + 1 if before not in (None, timer.allocated) else 0
        if timer.schedule.has_begun:
            return timer.busy_polls > 0
        return timer.busy_polls >= 2 and self._patience.allows_windows(
            "time", threading.main_thread().ident or 0
        )

    def _end_time_window(self) -> None:
        timer, spans = self._timer, self.spans
        timer.awaits_call = False
        if not self._is_marked and spans.steps == timer.progress[0]:
            timer.schedule.advance(self._timed_length(), spans.seconds())
            self._report(spans.end_window("time", self._patience.doubt("time")))
            timer.quiet_from, timer.allocated = 0.0, self._job.allocated_bytes()

    def _end_epoch(self, source: Source) -> None:
        spans = self.spans
        is_routine = source == spans.source != "explicit" and spans.epochs >= _ALWAYS_REPORTED
        if is_routine and spans.seconds() < _SHORTEST_REPORT_SECONDS:
            spans.fold_epochs(1)
            self._next_step_check = spans.steps + _OVERDUE_STEPS
            return
        span = spans.end_epoch(source)
        overdue = max(_OVERDUE_FACTOR * spans.longest_steps, _OVERDUE_STEPS)
        self._next_step_check = math.inf if self._is_marked else spans.steps + overdue
        self._by_ticks, self._timer = Schedule(FIRST_TICKS), _Timer(self._progress())
        self._report(span)


class _Timer:
    """The state of windows of time. Any other sign of progress replaces it with a new one."""

    def __init__(self, progress: tuple[int, int] = (0, 0), quiet_from: float = 0.0) -> None:
        self.progress = progress
        self.quiet_from = quiet_from  # Seconds into the open span.
        self.schedule = Schedule(FIRST_SECONDS)
        self.allocated: int | None = None
        self.busy_polls = 0
        self.awaits_call = False
