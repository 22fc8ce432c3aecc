"""Hears one block of code, in place of the job's monitor, and fails it if it leaks or passes a limit."""

import gc
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch  # noqa: F401 (first, since under CAULK=1 this imports the modules below)

from caulk._diagnosis import doubts
from caulk._diagnosis.detectors import single_run
from caulk._diagnosis.detectors.timeline import FEWEST_ROUNDS
from caulk._diagnosis.identities import Identities
from caulk._hooks import events
from caulk._monitor.dispatch import dispatcher
from caulk._native import ledger, parking, settings, slices
from caulk._report.formats import text
from caulk._report.model.findings import Finding
from caulk._startup import activation
from caulk._testing.peaks import Peaks
from caulk._testing.rounds import Rounds, Unit

_T = TypeVar("_T")

_PRECEDENCE: tuple[Unit, ...] = ("call", "step", "epoch", "run")
_MOST_RUNS = 12
# Less than this, kept once, is a counter or a small table. Only repeating it would show a leak.
_LEAST_KEPT_ONCE = 64 * 1024
_TOO_FEW_ROUNDS = (
    f"The block did not repeat {FEWEST_ROUNDS} times, so warm-up cannot be told from a leak. If this is "
    "warm-up, run the code once before the block, or repeat it inside with caulk.epoch() after each."
)


class CheckFailed(AssertionError):
    pass


class Check(events.Listener):
    """`again` repeats the whole block. Only that and the `with` run on the job's thread."""

    def __init__(
        self, limit: int | str | None, *, leaks: bool, again: Callable[[], None] | None = None
    ) -> None:
        self._limit = None if limit is None else _bytes(limit)
        if limit is None and not leaks:
            raise ValueError("with leaks=False and no limit there is nothing to check")
        self._wants_leaks = leaks
        self._again = again

    def __enter__(self) -> None:
        if dispatcher.check is not None:
            raise RuntimeError("caulk checks cannot be nested, and the caulk marker is one of them")
        activation.prepare_for_check()
        self._error: BaseException | None = None
        gc.collect()  # Or earlier tests' garbage, freed in the midst of this one, hides what it gains.
        self._ask(self._begin)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        __tracebackhide__ = True
        self._is_hearing = False
        try:
            if kind is not None:
                return
            lines = self._ask(self._verdict)
            if not lines and self._wants_leaks and self._again:
                lines = _described(self._leaks_of_runs(self._again), "run")
        finally:
            events.ask(dispatcher.end_check)
        if lines:
            raise CheckFailed("\n".join(lines))

    def _ask(self, question: Callable[[], _T]) -> _T:
        answer = events.ask(question)
        if answer is None or self._error is not None:
            raise RuntimeError("caulk could not check this block") from self._error
        return answer

    def _begin(self) -> ledger.Epoch:
        start = ledger.close_epoch()
        self._first_epoch, self._peaks = start.index + 1, Peaks(start)
        self._rounds = Rounds("call")
        self._leader: int | None = None
        self._rivals: set[int] = set()
        self._is_hearing = self._wants_leaks
        dispatcher.begin_check(self)
        return start

    def _verdict(self) -> list[str]:
        rounds, leaks = self._rounds, self._rounds.leaks
        if rounds.unit == "call" and rounds.count:
            # Outputs are often gathered on purpose. They count if they outlive the block, or keep graphs.
            self._peaks.note(rounds.end_one())
            ids = {each.id for each in rounds.leaks}
            leaks = rounds.leaks + [each for each in leaks if doubts.is_graph(each) and each.id not in ids]
        self._peaks.note(ledger.open_epoch())
        lines = [] if self._limit is None else self._peaks.over(self._limit)
        if rounds.are_enough:
            lines += _described(leaks, rounds.unit)
        elif (
            self._wants_leaks and not self._again and (left := _notable(single_run.since(self._first_epoch)))
        ):
            lines += [*_described(left, rounds.unit), _TOO_FEW_ROUNDS]
        return lines

    def _leaks_of_runs(self, again: Callable[[], None]) -> list[Finding]:
        """What still rises gets more runs, in case it is a long warm-up."""
        __tracebackhide__ = True
        rounds = Rounds("run")
        while True:
            gc.collect()  # So that the verdict does not turn on when the collector happens to run.
            self._ask(rounds.end_one)
            if rounds.are_enough and (not rounds.leaks or rounds.count >= _MOST_RUNS):
                return rounds.leaks
            again()

    def _wants(self, unit: Unit) -> bool:
        return self._is_hearing and _PRECEDENCE.index(unit) >= _PRECEDENCE.index(self._rounds.unit)

    def _hear(self, unit: Unit, actor: int = 0) -> None:
        """An iteration may call several modules or optimizers. One that keeps coming leads the rounds."""
        if not self._wants(unit):
            return
        slices.take_time()
        if unit != self._rounds.unit:
            self._rounds, self._leader = Rounds(unit), None
        if self._leader not in (None, actor) and actor not in self._rivals:
            self._rivals.add(actor)
            return
        # A call is heard before it runs, so it ends the round of the call before.
        if unit != "call" or self._leader is not None:
            self._peaks.note(self._rounds.end_one())
        self._leader, self._rivals = actor, set()

    # What the hooks tell.

    @property
    def next_step(self) -> float:
        return 0 if self._wants("step") else parking.NEVER

    @property
    def next_call(self) -> float:
        return 0 if self._wants("call") else parking.NEVER

    def marked(self) -> None:
        self._hear("epoch")

    def stepped(self, optimizer: int, thread: int) -> None:
        self._hear("step", optimizer)

    def called(self, module: int, thread: int) -> None:
        self._hear("call", module)

    def finish(self) -> None:
        """A daemon thread is still in the block."""
        dispatcher.end_check()
        if dispatcher.monitor is not None:
            dispatcher.monitor.finish()

    def failed(self, error: BaseException) -> None:
        self._error, self._is_hearing = error, False


def _bytes(limit: object) -> int:
    if isinstance(limit, bool) or not isinstance(limit, int | float | str):
        raise TypeError(
            f"limit must be a number of bytes or a size such as '2GiB', not {type(limit).__name__}"
        )
    if (count := settings.parse_size(limit if isinstance(limit, str) else f"{limit:.0f}")) is None:
        raise ValueError(f"limit={limit!r} is not a size such as '2GiB', '512M' or a number of bytes")
    return count


def _notable(findings: Sequence[Finding]) -> list[Finding]:
    """A graph is kept by accident, however small it is."""
    return [each for each in findings if each.bytes >= _LEAST_KEPT_ONCE or doubts.is_graph(each)]


def _described(findings: Sequence[Finding], unit: str) -> list[str]:
    groups = text.grouped(Identities().identified(findings, ()))
    return [line for group in groups for line in text.in_full(group, unit)]
