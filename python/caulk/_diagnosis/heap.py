"""Autograd nodes and Python objects, which no allocator hook sees.

The heap's size is only the trigger, since it rises for many harmless reasons. A finding needs a search
to show the nodes or objects themselves, under a holder that has gained them epoch after epoch.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from caulk._diagnosis import common
from caulk._diagnosis.common import Ids, Request
from caulk._diagnosis.reading import Reader, Reading
from caulk._diagnosis.timeline import Timeline
from caulk._holders.census import Counts
from caulk._holders.search import Answer
from caulk._holders.values import Holder, Holding, Mass, spell
from caulk._native import ledger
from caulk._native.ledger import Epoch
from caulk._process.sample import ProcessSample
from caulk._report.findings import Finding, Site, Verdict

# With its edges and metadata. Plain MLPs, recurrences and normalisation layers all measure 750 to 790.
NODE_BYTES = 768

_OBJECT_BYTES = 48  # A small Python object, on average.
_LEAST_RISE = 96 << 10
_LEAST_GRAPH_RATE = 128 << 10
_LEAST_OBJECT_RATE = 256 << 10
_LEAST_TOTAL = 32 << 20
_RISES = 3
_MOST_SITES = 4
_MOST_PARTS = 16  # One line may fill this many holders, each too small alone.
# They fill while a job warms up, and the user cannot change them.
_WARMING = (
    "torch.",
    "sympy",
    "triton",
    "sys.",
    "importlib",
    "_frozen_importlib",
    "linecache",
    "re.",
    "typing",
)


class _Gauge:
    """Follows the part of the heap that no ledger accounts for, and says when it is worth a search."""

    def __init__(self) -> None:
        self.level = 0
        self.rise = 0  # In the last epoch.
        self.rises = 0
        self._pauses = 0
        self._first_pace = 0.0
        self._searched_level = 0
        self._sample: ProcessSample | None = None

    def read(self, epoch: Epoch, sample: ProcessSample) -> bool:
        """Returns whether the sample was news."""
        if sample is self._sample:
            return False
        level = sample.python_blocks * _OBJECT_BYTES
        if sample.heap_in_use is None:
            level += sample.resident - sample.shared
        else:
            level += sample.heap_in_use
        level -= sum(epoch.usage[memory].live for memory in ("host", "python") if memory in epoch.usage)
        if self._sample is None:
            self.level = self._searched_level = level
        self.rise, self.level, self._sample = level - self.level, level, sample
        pace = self.rise / epoch.length
        if self.rise >= _LEAST_RISE:
            if self.rises == 0 or (self.rises > _RISES and pace > 2 * self._first_pace):
                self.rises, self._first_pace = 0, pace  # Something new has begun.
            self.rises, self._pauses = self.rises + 1, 0
        else:
            self._pauses += 1
            if self._pauses >= _RISES:
                self.rises = 0
        return True

    def calls_for_search(self) -> bool:
        """At the second and third rise, then ever more rarely, in pairs: a census needs one before it."""
        starts_pair = [
            count.bit_count() == 1 and count not in (1, 4) for count in (self.rises, self.rises - 1)
        ]
        is_due = self.rise >= _LEAST_RISE and any(starts_pair)
        return is_due or self.level - self._searched_level >= max(_LEAST_TOTAL, self._searched_level // 4)

    def note_search(self) -> None:
        self._searched_level = self.level


@dataclass(frozen=True)
class _Graph:
    holding: Holding
    reading: Reading
    rate: float
    epochs: int


@dataclass(frozen=True)
class _Standing:
    finding: Finding
    pace: float  # Bytes for a unit of work.
    clock: float  # When it was measured.
    epoch: int


class Heap:
    def __init__(self, timeline: Timeline, reader: Reader, ids: Ids) -> None:
        self._timeline = timeline
        self._reader = reader
        self._ids = ids
        self._gauge = _Gauge()
        self.counts: Counts = {}
        self._counted_at = (0.0, 0)  # The clock, and the gauge's level.
        self._streaks: dict[int | str, int] = {}  # How many censuses in a row saw each holder grow.
        self._is_pending = False
        self._nodes: dict[str, int] = {}
        self._standing: list[_Standing] = []

    def request(self, epoch: Epoch, sample: ProcessSample) -> Request | None:
        if not self._gauge.read(epoch, sample):
            return None
        expected = sum(each.pace for each in self._standing) * epoch.length
        is_in_doubt = bool(self._standing) and self._gauge.rise < expected / 4
        is_urgent = is_in_doubt or self._is_pending or self._gauge.calls_for_search()
        return Request(urgent=is_urgent, census=True) if is_urgent or self._standing else None

    def absorb(self, answer: Answer) -> None:
        self._is_pending = False
        graphs = self._graphs(answer)
        busy = {
            spell(h.holder.steps) for h in answer.holdings if h.holder.growth == "collection" and h.blocks
        }
        objects = self._objects([mass for mass in answer.grown if spell(mass.holder.steps) not in busy])
        timeline, search = self._timeline, common.search_state(answer)
        self._standing = [
            _Standing(
                replace(each, search=search),
                each.bytes_per_epoch / timeline.length,
                timeline.clock,
                timeline.now,
            )
            for each in graphs + objects
        ]
        self.counts = answer.counts or {}
        self._counted_at = timeline.clock, self._gauge.level
        self._gauge.note_search()

    def findings(self) -> list[Finding]:
        timeline = self._timeline
        return [
            replace(
                each.finding,
                bytes=each.finding.bytes + round(each.pace * (timeline.clock - each.clock)),
                bytes_per_epoch=round(each.pace * timeline.length),
                epochs=each.finding.epochs + timeline.now - each.epoch,
            )
            for each in self._standing
        ]

    def _graphs(self, answer: Answer) -> list[Finding]:
        groups: defaultdict[str, list[_Graph]] = defaultdict(list)
        earlier, self._nodes = self._nodes, {}
        for holding in answer.holdings:
            holder = holding.holder
            self._nodes[holder.path] = total = sum(holding.nodes.values())
            has_grown = total > earlier.get(holder.path, 0) or not answer.complete
            if has_grown and (graph := self._graph(holding)):
                fix = graph.reading.fix
                identity = f"{fix.file}:{fix.line}" if fix else spell(holder.steps)
                groups["" if holder.origin == "unnamed" else identity].append(graph)

        findings = []
        for identity, graphs in groups.items():
            lead = max(graphs, key=lambda graph: (graph.reading.fix is not None, graph.rate))
            held = NODE_BYTES * sum(sum(graph.holding.nodes.values()) for graph in graphs)
            rate = sum(graph.rate for graph in graphs)
            if not answer.complete and len(groups) == 1:  # Not every node was counted.
                rate = max(rate, self._gauge.rise)
                held = max(held, round(rate * lead.epochs))
            if not _is_notable(rate, held, _LEAST_GRAPH_RATE):
                continue
            if finding := self._finding(
                "graph", "leak", identity, lead.holding.holder, lead.reading, held, rate
            ):
                holders = common.joined(graph.reading.holder for graph in graphs)
                sites = _node_sites(lead.holding, held)
                findings.append(replace(finding, holder=holders, epochs=lead.epochs, sites=sites))
        return findings

    def _graph(self, holding: Holding) -> _Graph | None:
        """None unless the holder has nodes from three epochs, and enough to be part of a finding."""
        holder, now = holding.holder, self._timeline.now
        epochs = sorted(epoch for epoch in holding.nodes if epoch > 0)
        gains = holder.growth != "slots" or holder.origin == "unnamed"
        if holder.origin == "garbage" or not gains or len(epochs) < _RISES - 1:
            return None
        rate = NODE_BYTES * self._timeline.pace(holding.nodes, max(epochs[0], now - 7), now)
        held = NODE_BYTES * sum(holding.nodes.values())
        if not _is_notable(_MOST_PARTS * rate, _MOST_PARTS * held, _LEAST_GRAPH_RATE):
            return None
        if len(epochs) < _RISES:
            self._is_pending |= epochs[-1] == now and self._gauge.rises > 0
            return None
        return _Graph(
            holding, self._reader.read(holder, holding, list(_node_frames(holding))), rate, len(epochs)
        )

    def _objects(self, masses: Sequence[Mass]) -> list[Finding]:
        timeline, findings = self._timeline, []
        work, rise = timeline.clock - self._counted_at[0], self._gauge.level - self._counted_at[1]
        streaks, self._streaks = self._streaks, {}
        for mass in masses if work > 0 else ():
            holder = mass.holder
            rate = mass.gained / work * timeline.length
            is_log = (
                rate <= common.LOG_BYTES_PER_STEP / 2 * timeline.steps and mass.bytes < common.LARGEST_LOG
            )
            # An object with two paths can move from one holder to the other without the heap growing.
            is_real = mass.gained <= 4 * rise and _is_notable(rate, mass.gained, _LEAST_OBJECT_RATE)
            is_warming = holder.origin != "user" and holder.path.startswith(_WARMING)
            if is_log or is_warming or not is_real or _passes_through_compiler(holder):
                continue
            key = mass.identity if holder.growth == "collection" else holder.path
            self._streaks[key] = streak = streaks.get(key, 0) + 1
            is_plain = (
                holder.origin == "user" and holder.growth == "collection" and self._gauge.rises >= _RISES
            )
            # A list that has just gained as much as it holds may have been filled only this once.
            if streak < (1 if is_plain and mass.bytes > 2.5 * rate else _RISES - 1):
                self._is_pending = True
                continue
            reading = self._reader.read(holder, is_growing=holder.growth == "chain")
            if holder.growth == "chain" and not reading.accumulates:
                continue
            verdict: Verdict = "leak" if holder.growth == "collection" else "growing"
            if finding := self._finding("python", verdict, str(key), holder, reading, mass.bytes, rate):
                findings.append(replace(finding, epochs=max(self._gauge.rises, streak)))
        return findings

    def _finding(
        self,
        memory: str,
        verdict: Verdict,
        identity: str,
        holder: Holder,
        reading: Reading,
        held: int,
        rate: float,
    ) -> Finding | None:
        bound = reading.bound_in(window=self._timeline.window)
        if common.is_full(holder, bound):
            return None
        verdict = "filling" if bound else verdict
        return Finding(
            id=self._ids.of(verdict, memory, "heap", identity),
            verdict=verdict,
            memory=memory,
            bytes=held,
            bytes_per_epoch=round(rate),
            holder=reading.holder,
            via=reading.via if reading.holder else None,
            fix=None if bound else reading.fix,
            summary=common.filling_summary(holder, bound, held) if bound else None,
        )


def _node_frames(holding: Holding) -> Counter[ledger.Frame]:
    lines = ledger.node_lines(holding.recent_nodes)
    return Counter(line.frame for line in lines if line and line.frame and line.is_user)


def _node_sites(holding: Holding, held: int) -> tuple[Site, ...]:
    frames = _node_frames(holding)
    return tuple(
        Site(
            file=frame.file,
            line=frame.line,
            function=frame.function,
            bytes=held * count // frames.total(),
            source=common.source_line(frame) or None,
        )
        for frame, count in frames.most_common(_MOST_SITES)
    )


def _passes_through_compiler(holder: Holder) -> bool:
    return any(
        step.value.startswith(("torch._dynamo", "torch._inductor", "torch.fx")) for step in holder.steps
    )


def _is_notable(rate: float, total: float, least_rate: int) -> bool:
    return rate >= least_rate or total >= _LEAST_TOTAL
