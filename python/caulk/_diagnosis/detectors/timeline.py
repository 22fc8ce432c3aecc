"""The last few epochs: how long each was, and where autograd's numbering stood at its end."""

import gc
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

from caulk._native.ledger import Epoch

FEWEST_ROUNDS = 5  # Warm-up, the three rises of a trend, and one for a longer warm-up to end in.

_REMEMBERED = 32


class _Past(NamedTuple):
    epoch: int
    length: float
    sequence_end: int
    ticks: int  # The steps or calls of a window. Zero for an epoch, or if unknown.
    collections: tuple[int, ...]  # How often the collector has run so far, for each generation.


class Timeline:
    """With a `round_name`, the epochs are the rounds of a test, in which no leak is too small."""

    def __init__(self, round_name: str | None = None) -> None:
        self.is_keen = round_name is not None
        self._round_name = round_name
        self.now = 0  # By the ledger's count.
        self.number = 0  # As reports number it, which differs once a long first epoch was cut into windows.
        self.length = 1.0  # The work done in the last epoch, in the ledger's unit.
        self.clock = 0.0  # The work done so far.
        self.steps = 0  # In the last epoch; zero if unknown.
        self.window = False
        self._past: deque[_Past] = deque(maxlen=_REMEMBERED)

    def record(self, epoch: Epoch, steps: int, number: int, *, window: bool) -> None:
        if window != self.window and self._past:  # Lengths are now in another unit.
            self._past = deque([self._past[-1]._replace(length=epoch.length)], maxlen=_REMEMBERED)
        self.now, self.length, self.steps, self.window = epoch.index, epoch.length, steps, window
        self.number = number
        self.clock += epoch.length
        # Numbers are per thread, so an epoch that another thread ends may seem to have made no nodes.
        end = max(epoch.sequence_number, self._past[-1].sequence_end if self._past else 0)
        collections = tuple(generation["collections"] for generation in gc.get_stats())
        self._past.append(_Past(epoch.index, epoch.length, end, steps * window, collections))

    @property
    def unit(self) -> str:
        return self._round_name or ("window" if self.window else "epoch")

    @property
    def is_milestone(self) -> bool:
        """Whether a test searches in this round although nothing calls for it. That gets ever rarer."""
        return self.number + 1 >= FEWEST_ROUNDS and self.number.bit_count() == 1

    @property
    def remembered(self) -> int:
        return len(self._past)

    @property
    def is_inferring(self) -> bool:
        """Whether this is a window in which autograd made no graph to speak of."""
        ends = self.sequence_ends()[-2:]
        return self.window and ends[-1] - ends[0] < max(self.steps, 1)

    def awaits_collection(self, since: int) -> bool:
        """Whether what was made in this epoch may be garbage that a short search has missed."""
        # A collection proves nothing until the job has had an epoch to drop it in.
        before, dropped, now = map(self._collections_by, (since - 1, since + 1, self.now))
        # A search in slices begins with the young, but a whole one comes to garbage last.
        may_be_missed = now[1] > before[1] or not self.window
        # A window can be a step or two, which may end before the job drops it. So it takes two collections.
        return gc.isenabled() and may_be_missed and now[2] - dropped[2] < (2 if self.window else 1)

    def _collections_by(self, epoch: int) -> tuple[int, ...]:
        return next((past for past in self._past if past.epoch >= epoch), self._past[-1]).collections

    def name(self, epoch: int) -> str:
        return f"{self.unit} {max(self.number - (self.now - epoch), 0)}"

    def sequence_ends(self) -> list[int]:
        return [past.sequence_end for past in self._past] or [0]

    def pace(self, amounts: Mapping[int, float], first: int, last: int) -> float:
        """The amounts of these epochs, as an amount per epoch as long as the last."""
        # The oldest epoch is set-up, or stands for all before it.
        chosen = [past for past in list(self._past)[1:] if first <= past.epoch <= last]
        work = sum(past.length for past in chosen)
        return sum(amounts.get(past.epoch, 0) for past in chosen) / work * self.length if work else 0.0

    def is_slowing(self, amounts: Mapping[int, float]) -> bool:
        """Whether the later half of the last eight epochs added clearly less than the earlier half."""
        # The oldest epoch is set-up, or was measured in another unit.
        known = [past for past in list(self._past)[1:] if past.epoch >= min(amounts, default=self.now)]
        if all(past.ticks for past in known):  # The length of a window of time only estimates its work.
            known = [past._replace(length=past.ticks) for past in known]
        recent = known[-8:]
        # Short windows are noisy, so a slight fall will do after a clear one.
        if self.window and _decline(amounts, known) < 0.7 and _decline(amounts, recent) < 0.9:
            return True
        # The first epoch may stand out for set-up alone, so the rest must fall too.
        return _decline(amounts, recent) < 0.8 and _decline(amounts, recent[1:]) < 0.95


def _decline(amounts: Mapping[int, float], epochs: list[_Past]) -> float:
    half = len(epochs) // 2
    if not half:
        return 1.0
    early, late = (
        sum(amounts.get(past.epoch, 0) for past in part) / sum(past.length for past in part)
        for part in (epochs[:half], epochs[-half:])
    )
    return late / early if early else 1.0
