"""What is watched and for how long, and the stack that it gave.

The library watches between one analysis and the next. `collect` ends that, and `resume` begins it again
for the holders that have yet to show their store.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from caulk._holders.objects import is_ours, is_users
from caulk._holders.roots import running_lines
from caulk._holders.values import Target
from caulk._native import heap, stores
from caulk._native.clock import monotonic
from caulk._native.ledger import Block, Frame
from caulk._stores.evidence import Leak, names

# A look costs the job up to 0.4 microseconds, with the tracing that it takes (`benches.stores`).
_SAVED_LOOKS = 2_500_000
_LOOKS_PER_SECOND = 20_000  # So under a hundredth of its time.
_BURST = 1_000_000
_LEAST_BURST = 100_000
_BURST_SECONDS = 60
_MOST_TURNS = 6  # For one holder.
_LEAST_TURN_SECONDS = 1
_MOST_AT_ONCE = 4
_MOST_REMEMBERED = 256


@dataclass(frozen=True)
class Store:
    """A store that was caught in the act."""

    frames: tuple[Frame, ...]  # Innermost first.
    name: str  # Of what it stored into.
    # The user's line that led to it. None if there is none, or only the call that runs the whole job.
    users: Frame | None
    # The user's line that was taken for that call, since it was running both before and after the watch.
    lasting: Frame | None = None


@dataclass
class _Wish:
    targets: Sequence[Target]
    leak: Leak
    turns: int = 0
    ignored: list[int] = field(default_factory=list)


class _Weighed(NamedTuple):
    sighting: stores.Sighting
    reached: int


class Watcher:
    _current: "Watcher | None" = None  # The library has one watch.

    def __init__(self) -> None:
        self._wishes: dict[Hashable, _Wish] = {}
        self._stores: dict[Hashable, Store] = {}
        self._watched: list[tuple[Hashable, _Wish]] = []
        self._running: set[tuple[str, int]] = set()  # The user's lines, when the watch began.
        self._missed_after: int | None = None
        self._looks, self._filled_at = float(_SAVED_LOOKS), monotonic()

    def store_of(self, key: Hashable) -> Store | None:
        return self._stores.get(key)

    def want(self, key: Hashable, targets: Sequence[Target], leak: Leak) -> None:
        """Asks for the next store into any of these. Asking again brings the routes up to date."""
        if targets and key not in self._stores and not (self._watched and key in self._wishes):
            wish = self._wishes.setdefault(key, _Wish(targets, leak))
            wish.targets, wish.leak = targets, leak
        for table in (self._wishes, self._stores):
            if len(table) > _MOST_REMEMBERED:
                del table[next(iter(table))]

    def resume(self, steps: int = 0) -> None:
        """`steps` is how many an epoch has. What is stored once in each is mostly stored after the last."""
        now = monotonic()
        self._looks = min(self._looks + _LOOKS_PER_SECOND * (now - self._filled_at), _SAVED_LOOKS)
        self._filled_at = now
        waiting = [(key, wish) for key, wish in self._wishes.items() if wish.turns < _MOST_TURNS]
        if not waiting or self._watched or self._looks < _LEAST_BURST or not heap.can_hold():
            return
        waiting = sorted(waiting, key=lambda pair: pair[1].turns)[:_MOST_AT_ONCE]
        watched = [stores.Watched([each.routes for each in w.targets], w.ignored) for _, w in waiting]
        wake_after = steps - 1 if self._missed_after is None else self._missed_after
        self._running = set(running_lines())
        with heap.held():
            is_on = stores.begin(
                watched,
                looks=round(self._looks),
                burst=min(_BURST, round(self._looks / 2)),
                seconds=_BURST_SECONDS,
                wake_after=wake_after if wake_after > 0 else None,
            )
        if is_on:
            Watcher._current, self._watched = self, waiting

    def collect(self) -> list[Hashable]:
        """Ends the watch. Returns the keys whose stores it has caught."""
        watched, self._watched = self._watched, []
        if not watched or Watcher._current is not self:
            return []
        weighed = self._end(
            [wish.leak for _, wish in watched], [wish.leak.live_blocks() for _, wish in watched]
        )
        for (key, wish), seen in zip(watched, weighed, strict=False):
            # Windows that are reported one straight after another give the job no time to store.
            wish.turns += bool(seen) or monotonic() - self._filled_at >= _LEAST_TURN_SECONDS
            counted = [each for each in seen if _counts(each, wish)]
            wish.ignored += [each.sighting.key for each in seen]
            # Any line may replace a value, so that proves something only if no other line does.
            # One line is sighted twice if another thread ran beside it only some of the time.
            stacks = {tuple(each.sighting.frames) for each in counted}
            if counted and (counted[0].sighting.added is not None or len(stacks) == 1):
                best = min(counted, key=lambda each: (each.sighting.target, -each.reached)).sighting
                self._stores[key] = self._store(best.frames, wish.targets[best.target].name)
                self._wishes.pop(key, None)
        return [key for key, _ in watched if key in self._stores]

    @heap.held()
    def _end(self, leaks: Sequence[Leak], blocks: Sequence[dict[str, list[Block]]]) -> list[list[_Weighed]]:
        if (outcome := stores.end()) is None:
            return []
        self._looks -= outcome.looks
        self._missed_after = outcome.missed_after
        return [
            [_Weighed(each._replace(entries=[]), leak.reached_from(each.entries, live)) for each in seen]
            for leak, live, seen in zip(leaks, blocks, outcome.sightings, strict=True)
        ]

    def _store(self, stack: Sequence[Frame], name: str) -> Store:
        frames = tuple(frame for frame in stack if not is_ours(frame.file))
        users = next((frame for frame in frames if is_users(frame.file)), None)
        # `trainer.train()` is under every store, and is the line to change for none.
        if (
            users
            and users is not frames[0]
            and (users.file, users.line) in self._running & {*running_lines()}
        ):
            return Store(frames, name, None, users)
        return Store(frames, name, users)


def _counts(weighed: _Weighed, wish: _Wish) -> bool:
    sighting, leak = weighed.sighting, wish.leak
    innermost, target = sighting.frames[0], wish.targets[sighting.target]
    # Dynamo replays a compiled function's stores at its end, under the number of some other line.
    is_compiled = any("/torch/_dynamo/" in frame.file for frame in sighting.frames)
    is_sure = sighting.is_alone and not is_compiled and sighting.added is not None
    if is_ours(innermost.file) or not (is_sure or names(innermost, target.name)):
        return False
    if sighting.added is None:
        return target.entries is None and leak.is_made_near(innermost)
    # Text has no entries, and those of a very large set are not told apart.
    return weighed.reached > 0 or not (sighting.added or leak.lines or leak.is_graph)
