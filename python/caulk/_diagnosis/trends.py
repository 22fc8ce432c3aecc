"""Explains the ledger's trends. A line that rises is a leak only if its holder is unbounded.

A search divides each line among its holders. The shares are kept, so later epochs need no search.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from caulk._diagnosis import common
from caulk._diagnosis.bounds import Bound
from caulk._diagnosis.common import Ids, Request
from caulk._diagnosis.reading import Reader, Reading
from caulk._diagnosis.timeline import Timeline
from caulk._holders.search import Answer
from caulk._holders.values import Example, Holding, Trail, spell
from caulk._native import ledger
from caulk._native.ledger import Block, Epoch, Trend
from caulk._report.findings import Finding, Site, Verdict
from caulk._report.units import size

Key = tuple[str, int]  # A memory and a line.

# A little under the ledger's floors, since a holder's share of a line is an estimate.
_LEAST_RATE = 96 << 10
_LEAST_TOTAL = 48 << 20
_LEAST_SHARE = 0.05
_SCALAR_BLOCK = 512
_MOST_HOLDERS = 16
_CONCATENATES = re.compile(r"\b(cat|concat|concatenate|[hvd]?stack|append)\(")


@dataclass(frozen=True, kw_only=True)
class _Explanation:
    verdict: Verdict | None  # None leaves it to the ledger.
    reading: Reading | None = None  # None where no holder was found.
    identity: str = ""  # The same for holders that belong in one finding.
    trail: Trail | None = None
    summary: str | None = None
    notes: tuple[str, ...] = ()
    is_scalars: bool = False
    rate_shares: Mapping[Key, float]
    live_shares: Mapping[Key, float]


class Trends:
    def __init__(self, timeline: Timeline, reader: Reader, ids: Ids) -> None:
        self._timeline = timeline
        self._reader = reader
        self._ids = ids
        self._trends: dict[Key, Trend] = {}
        self._explained: set[Key] = set()
        self._explanations: list[_Explanation] = []
        self._search: Literal["complete", "truncated"] = "complete"
        self._examples: dict[int, tuple[Example, float]] = {}  # By line, with the clock when it was seen.
        self._lengthening: dict[int, str] = {}
        self._sites: dict[int, Site | None] = {}

    def request(self, epoch: Epoch) -> Request | None:
        self._trends = {
            (memory, trend.line.id): trend
            for memory, usage in epoch.usage.items()
            for trend in usage.trends
            if trend.line.origin != "import"
        }
        self._explained &= self._trends.keys()
        if not self._trends:
            self._explanations, self._examples, self._lengthening, self._sites = [], {}, {}, {}
            return None
        new = [trend for key, trend in self._trends.items() if key not in self._explained]
        lines: dict[str, set[int] | None] = {}
        for memory in {memory for memory, _ in self._trends}:
            lines[memory] = {line for each, line in self._trends if each == memory}
        urgent = _is_notable(sum(t.bytes_per_epoch for t in new), sum(t.grown for t in new))
        trails = [each.trail for each in self._explanations if each.trail]
        knows_where = not new and len(trails) == len(self._explanations)
        return Request(urgent=urgent, lines=lines, trails=trails if knows_where else ())

    def is_answered_by(self, answer: Answer) -> bool:
        """Whether a search along the trails found the holders still in place."""
        found = sum(sum(self._weigh(holding.blocks).values()) for holding in answer.holdings)
        return not answer.complete or sum(self._weigh(answer.unclaimed).values()) <= found / 20

    def absorb(self, answer: Answer) -> None:
        self._search = common.search_state(answer)
        self._explained = set(self._trends)
        self._note_examples(answer.examples)
        self._sites.clear()
        weighed = [(holding, self._weigh(holding.blocks)) for holding in answer.holdings]
        weighed.sort(key=lambda pair: (-pair[1].total(), pair[0].holder.path))
        unclaimed = self._weigh(answer.unclaimed)
        live = _bytes_by_line(
            [*answer.unclaimed, *(b for holding in answer.holdings for b in holding.blocks)]
        )
        totals: Counter[Key] = Counter()
        for _, weights in weighed:
            totals.update(weights)
        if not answer.complete:  # What was found is then a sample of the whole.
            live -= _bytes_by_line(entry for entry in answer.unclaimed if (entry[0], entry[1].line) in totals)
            unclaimed = Counter({key: weight for key, weight in unclaimed.items() if key not in totals})
        totals.update(unclaimed)

        judged = []
        for holding, weights in weighed[:_MOST_HOLDERS]:
            if any(weight >= _LEAST_SHARE * totals[key] for key, weight in weights.items()):
                judged.append((holding, weights, self._judge(holding, weights)))
        for _, weights, explanation in judged:
            if explanation is None:  # It does not rise, so the line's rate is the others'.
                totals.subtract(
                    {key: w for key, w in weights.items() if w < (1 - _LEAST_SHARE * 4) * totals[key]}
                )
        self._explanations = [
            replace(
                each,
                rate_shares=_shares(weights, totals),
                live_shares=_shares(_bytes_by_line(h.blocks), live),
            )
            for h, weights, each in judged
            if each is not None
        ]
        if unclaimed:
            shares = {key: share for key, share in _shares(unclaimed, totals).items() if share >= 0.25}
            self._explanations.append(_Explanation(verdict=None, rate_shares=shares, live_shares=shares))

    def findings(self) -> list[Finding]:
        groups: defaultdict[tuple[Verdict, str, str], list[tuple[_Explanation, Key]]] = defaultdict(list)
        for each in self._explanations:
            for key in each.rate_shares.keys() & self._trends.keys():
                groups[each.verdict or self._trends[key].verdict, key[0], each.identity].append((each, key))
        return [finding for key, parts in groups.items() if (finding := self._finding(*key, parts))]

    def _weigh(self, blocks: Iterable[tuple[str, Block]]) -> Counter[Key]:
        """The bytes that show a trend: for a leak, those born since it began that have outlived an epoch."""
        weights: Counter[Key] = Counter()
        for memory, block in blocks:
            trend = self._trends.get((memory, block.line))
            if trend and (trend.verdict == "growing" or trend.since <= block.epoch < self._timeline.now):
                weights[memory, block.line] += block.bytes
        return weights

    def _judge(self, holding: Holding, weights: Counter[Key]) -> _Explanation | None:
        """None if this holder is no fault, and is not filling either."""
        holder = holding.holder
        trend = self._trends[weights.most_common(1)[0][0]]
        births = Counter(block.epoch for memory, block in holding.blocks if (memory, block.line) in weights)
        # A graph's nodes show its age even where the search was cut short of its blocks.
        ages = len(births.keys() | holding.nodes.keys())
        gains = ages > 1 and (holder.growth != "slots" or holder.origin == "unnamed")
        lengthens = trend.verdict == "growing" and len(births) == 1
        if holder.origin == "garbage" or not (gains or lengthens):
            return None
        sites = ledger.sites(self._trends[key].site for key, _ in weights.most_common(common.MOST_SITES))
        reading = self._reader.read(holder, holding, common.user_frames(sites), is_growing=lengthens)
        bound = reading.bound_in(window=self._timeline.window)
        is_cache = holder.container is not None and holder.container.keys == "plain"
        if bound is None and is_cache and self._timeline.is_slowing(births):
            bound = Bound(reason="a cache that gains fewer entries each epoch")
        if common.is_full(holder, bound) or (
            lengthens and not _is_built_on_itself(holding, reading, sites[0])
        ):
            return None

        held = sum(block.bytes for _, block in holding.blocks)
        verdict: Verdict = "growing" if lengthens else "leak"
        summary, notes = None, _notes(holding, reading, is_complete=self._search == "complete")
        if bound is not None:
            verdict, summary, notes = "filling", common.filling_summary(holder, bound, held), ()
            reading = replace(reading, fix=None)
        elif reading.mechanism == "view":
            count = len(holding.blocks)
            summary = f"{size(holding.visible / count)} views of {size(held / count)} storages"
        identity = spell(holder.steps)
        if holder.origin == "unnamed":
            identity = ""
        elif lengthens:
            identity = spell(holder.steps[:-1]) or identity  # Keys and values grow together.
        elif reading.fix:
            identity = f"{reading.fix.file}:{reading.fix.line}"
        is_scalars = all(block.bytes <= _SCALAR_BLOCK for _, block in holding.blocks)
        return _Explanation(
            verdict=verdict,
            reading=reading,
            identity=identity,
            trail=holder.trail,
            summary=summary,
            notes=notes,
            is_scalars=is_scalars,
            rate_shares={},
            live_shares={},
        )

    def _finding(
        self, verdict: Verdict, memory: str, identity: str, parts: Sequence[tuple[_Explanation, Key]]
    ) -> Finding | None:
        rates: defaultdict[Key, float] = defaultdict(float)
        lives: defaultdict[Key, float] = defaultdict(float)
        for each, key in parts:
            rates[key] += each.rate_shares[key]
            lives[key] += each.live_shares.get(key, 0)
        trends = {key: self._trends[key] for key in rates}
        rate = sum(trends[key].bytes_per_epoch * share for key, share in rates.items())
        held = sum(trends[key].live * share for key, share in lives.items())
        if not _is_notable(rate, sum(trends[key].grown * share for key, share in rates.items())):
            return None
        is_slow = rate <= common.LOG_BYTES_PER_STEP * self._timeline.steps
        if is_slow and held < common.LARGEST_LOG and all(each.is_scalars for each, _ in parts):
            return None

        readings = [each.reading for each, _ in parts if each.reading]
        lead = next((each for each, _ in parts if each.reading and each.reading.fix), parts[0][0])
        keys = sorted(rates, key=lambda key: trends[key].live * lives[key], reverse=True)[: common.MOST_SITES]
        sites = [self._site(trends[key], rates[key], lives[key], lead) for key in keys]
        return Finding(
            id=self._ids.of(verdict, memory, identity),
            verdict=verdict,
            memory=memory,
            bytes=round(held),
            bytes_per_epoch=round(rate),
            epochs=trends[keys[0]].epochs,
            sites=common.by_line(site for site in sites if site),
            holder=common.joined(reading.holder for reading in readings),
            via=lead.reading.via if lead.reading and lead.reading.holder else None,
            search=self._search,
            fix=lead.reading.fix if lead.reading else None,
            summary=lead.summary or (self._lengthening.get(keys[0][1]) if verdict == "growing" else None),
            notes=lead.notes,
        )

    def _site(self, trend: Trend, rate_share: float, live_share: float, lead: _Explanation) -> Site | None:
        if trend.site not in self._sites:
            self._sites[trend.site] = common.site_of(ledger.site(trend.site), 0)
        site = self._sites[trend.site]
        if site is None:
            return None
        blocks_per_epoch = trend.blocks_per_epoch * rate_share
        note = None
        if seen := self._examples.get(trend.line.id):
            unit = "window" if self._timeline.window else "epoch"
            note = (
                f"{blocks_per_epoch:.0f} per {unit}, such as {seen[0]}"
                if blocks_per_epoch >= 1
                else str(seen[0])
            )
            if lead.reading and lead.reading.mechanism == "saved":
                note += ", saved for backward"
        return replace(
            site,
            bytes=round(trend.live * live_share),
            blocks=round(trend.blocks * live_share),
            bytes_per_epoch=round(trend.bytes_per_epoch * rate_share),
            blocks_per_epoch=round(blocks_per_epoch, 2),
            note=note,
        )

    def _note_examples(self, examples: Mapping[int, Example]) -> None:
        clock = self._timeline.clock
        for line, example in examples.items():
            before, then = self._examples.get(line, (example, clock))
            changes = [
                (dim, new - old)
                for dim, (old, new) in enumerate(zip(before.shape, example.shape, strict=False))
            ]
            grown = [(dim, change) for dim, change in changes if change > 0]
            if len(grown) == 1 and clock > then:
                each = grown[0][1] / (clock - then) * self._timeline.length
                unit = "window" if self._timeline.window else "epoch"
                self._lengthening[line] = f"dim {grown[0][0]} +{each:.0f} each {unit}"
            self._examples[line] = example, clock


def _is_built_on_itself(holding: Holding, reading: Reading, site: ledger.Site) -> bool:
    """Whether a value is built from its last self. A batch that a schedule enlarges is not."""
    frames = [frame for frame in (site.frames[0] if site.frames else None, site.line.frame) if frame]
    concatenates = any(_CONCATENATES.search(common.source_line(frame)) for frame in frames)
    is_attribute = holding.holder.steps[-1].kind == "attribute" and len(holding.holder.steps) > 1
    return reading.accumulates or (concatenates and (is_attribute or holding.holder.growth == "collection"))


def _notes(holding: Holding, reading: Reading, *, is_complete: bool) -> tuple[str, ...]:
    container = holding.holder.container
    if reading.mechanism == "lru_cache" and container and container.hits == 0:
        return (f"the cache has {container.entries} entries, and has never been hit",)
    if reading.mechanism == "create_graph":
        return ("a gradient's graph leads back to its own tensor, in a cycle that gc cannot free",)
    if reading.holder is None and is_complete:
        return ("no variable holds it",)
    return ()


def _is_notable(rate: float, grown: float) -> bool:
    return rate >= _LEAST_RATE or grown >= _LEAST_TOTAL


def _bytes_by_line(blocks: Iterable[tuple[str, Block]]) -> Counter[Key]:
    totals: Counter[Key] = Counter()
    for memory, block in blocks:
        totals[memory, block.line] += block.bytes
    return totals


def _shares(part: Counter[Key], whole: Counter[Key]) -> dict[Key, float]:
    return {key: min(amount / whole[key], 1.0) for key, amount in part.items() if whole[key] > 0}
