"""Explains the ledger's trends. A line that rises is a leak only if its holder is unbounded.

A search divides each line among its holders. The shares are kept, so later epochs need no search.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from caulk._diagnosis.advice.adviser import Adviser
from caulk._diagnosis.detectors import common
from caulk._diagnosis.detectors.common import Ids, Key, Request
from caulk._diagnosis.detectors.judging import Judge, Judgement
from caulk._diagnosis.detectors.multiplying_blocks import MultiplyingBlocks
from caulk._diagnosis.detectors.timeline import Timeline
from caulk._holders.search import Answer
from caulk._holders.values import Example
from caulk._native import ledger
from caulk._native.ledger import Block, Epoch, Trend
from caulk._report.model.findings import Finding, Site, Verdict

Blocks = Sequence[tuple[str, Block]]  # Each with its memory.

# A little under the ledger's floors, since a holder's share of a line is an estimate.
_LEAST_RATE = 96 << 10
_LEAST_TOTAL = 48 << 20
_MOST_HOLDERS = 32
# A part of a line that is smaller than this is taken for the last step's, and for no trend of its own.
_STRAY_SHARE = 0.25


@dataclass(frozen=True)
class _Explanation:
    judgement: Judgement
    rate_shares: Mapping[Key, float]
    live_shares: Mapping[Key, float]


class SurvivingBlocks:
    def __init__(self, timeline: Timeline, adviser: Adviser, ids: Ids) -> None:
        self._timeline = timeline
        self._adviser = adviser
        self._ids = ids
        self._multiplying = MultiplyingBlocks()
        self._trends: dict[Key, Trend] = {}
        self._unproven: set[Key] = set()  # The lines whose blocks only multiply.
        self._explained: set[Key] = set()
        self._explanations: list[_Explanation] = []
        self._paths: set[str] = set()  # Of the holders that the last search found.
        self._search: Literal["complete", "truncated"] = "complete"
        self._examples: dict[int, tuple[Example, float]] = {}  # By line, with the clock when it was seen.
        self._lengthening: dict[int, str] = {}
        self._sites: dict[int, Site | None] = {}
        self._gains: dict[Key, dict[int, float]] = {}  # Of each trend, by epoch.
        self._slowing: set[Key] = set()  # At the last search.
        self._lengths: dict[int, int] = {}  # Of the holders' tables, when each was first seen.

    def request(self, epoch: Epoch) -> Request | None:
        usages = epoch.usage.items()
        trends = {(memory, each.line.id): each for memory, usage in usages for each in usage.trends}
        multiplying = {} if epoch.final else self._multiplying.observe(epoch)
        self._unproven = multiplying.keys() - trends.keys()
        self._trends = {
            key: each for key, each in (multiplying | trends).items() if each.line.origin != "import"
        }
        self._explained &= self._trends.keys()
        self._note_gains(epoch)
        if not self._trends:
            self._explanations, self._examples, self._lengthening, self._sites = [], {}, {}, {}
            self._lengths = {}
            return None
        new = [trend for key, trend in self._trends.items() if key not in self._explained]
        lines: dict[str, set[int] | None] = {}
        for memory in {memory for memory, _ in self._trends}:
            lines[memory] = {line for each, line in self._trends if each == memory}
        urgent = self._is_notable(
            sum(trend.bytes_per_epoch for trend in new), sum(trend.grown for trend in new)
        )
        # A cache's verdict turns on whether it slows.
        caches = {key for each in self._explanations if each.judgement.is_cache for key in each.rate_shares}
        urgent |= not caches.isdisjoint(self._slowing ^ self._slowing_lines())
        urgent |= any(each.judgement.is_provisional for each in self._explanations)
        trails = [each.judgement.trail for each in self._explanations if each.judgement.trail]
        knows_where = not new and len(trails) == len(self._explanations)
        return Request(urgent=urgent, lines=lines, trails=trails if knows_where else ())

    def is_answered_by(self, answer: Answer) -> bool:
        """Whether a search along the trails found the holders still in place."""
        weights = {holding.holder.path: self._weigh(holding.blocks).total() for holding in answer.holdings}
        # A new path may only be a detour, to something that is better known from another root.
        strays = sum(weight for path, weight in weights.items() if path not in self._paths)
        strays += self._weigh(answer.unclaimed).total() if answer.complete else 0
        return strays < sum(weights.values()) / 20

    def absorb(self, answer: Answer) -> None:
        is_known = self._explained == self._trends.keys() and any(
            e.judgement.advice for e in self._explanations
        )
        if is_known and not answer.complete and not any(self._weigh(each.blocks) for each in answer.holdings):
            return  # It ran out of time before it found anything, which disproves nothing.
        self._search = common.search_state(answer)
        self._explained, self._slowing = set(self._trends), self._slowing_lines()
        self._paths = {holding.holder.path for holding in answer.holdings}
        self._note_examples(answer.examples)
        self._sites.clear()

        parts = self._judged_parts(answer)
        tables = (table for holding in answer.holdings for table in holding.holder.tables)
        self._lengths = {table: min(now, self._lengths.get(table, now)) for table, now in tables}
        live = _bytes_by_line(entry for blocks, _ in parts for entry in blocks)
        weights = [self._weigh(blocks) for blocks, _ in parts]
        totals = sum(weights, Counter[Key]())
        rising = sum(
            (each for each, (_, judgement) in zip(weights, parts, strict=True) if judgement), Counter[Key]()
        )
        # A full buffer has a part of its line's blocks, but none of its rate.
        for key, weight in rising.items():
            if weight >= _STRAY_SHARE * totals[key]:
                totals[key] = weight
        self._explanations = []
        for weight_by_line, (blocks, judgement) in zip(weights, parts, strict=True):
            shares = _shares(weight_by_line, totals)
            if judgement and judgement.advice is None:
                shares = {key: share for key, share in shares.items() if share >= _STRAY_SHARE}
            if judgement and shares:
                self._explanations.append(
                    _Explanation(judgement, shares, _shares(_bytes_by_line(blocks), live))
                )

    def findings(self) -> list[Finding]:
        groups: defaultdict[tuple[Verdict, str, str], list[tuple[_Explanation, Key]]] = defaultdict(list)
        for each in self._explanations:
            for key in each.rate_shares.keys() & self._trends.keys():
                verdict = each.judgement.verdict or self._trends[key].verdict
                groups[verdict, key[0], each.judgement.identity].append((each, key))
        return [finding for key, parts in groups.items() if (finding := self._finding(*key, parts))]

    def _note_gains(self, epoch: Epoch) -> None:
        self._gains = {key: self._gains.get(key, {}) for key in self._trends}
        for memory, usage in epoch.usage.items():
            for row in usage.lines:
                if (gains := self._gains.get((memory, row.line.id))) is not None:
                    gains[epoch.index] = row.change
                    if len(gains) > self._timeline.remembered:
                        del gains[min(gains)]

    def _slowing_lines(self) -> set[Key]:
        return {key for key, gains in self._gains.items() if self._timeline.is_slowing(gains)}

    def _judged_parts(self, answer: Answer) -> list[tuple[Blocks, Judgement | None]]:
        """The blocks of each holder, and last those of none."""
        judge = Judge(self._timeline, self._adviser, answer, self._lengths)
        weighed = [(holding, self._weigh(holding.blocks)) for holding in answer.holdings]
        weighed.sort(key=lambda pair: (-pair[1].total(), pair[0].holder.path))
        sampled = {
            key
            for holding, weights in weighed
            if weights
            and not answer.complete
            and judge.stands_for_its_lines(holding, self._trends_of(weights))
            for key in weights
        }
        rest = [(memory, block) for memory, block in answer.unclaimed if (memory, block.line) not in sampled]

        parts: list[tuple[Blocks, Judgement | None]] = []
        for rank, (holding, weights) in enumerate(weighed):
            judgement = None
            if weights and rank < _MOST_HOLDERS:
                is_proven = weights.most_common(1)[0][0] not in self._unproven
                judgement = judge.holder(holding, self._trends_of(weights), is_proven=is_proven)
            # Blocks that are scattered over countless holders must not pass for explained.
            is_scattered = rank >= _MOST_HOLDERS and holding.holder.origin != "garbage"
            if weights and judgement is None and (holding.holder.origin == "unnamed" or is_scattered):
                rest += holding.blocks
            else:
                parts.append((holding.blocks, judgement))
        proven = self._trends.keys() - self._unproven
        rest = [(memory, block) for memory, block in rest if (memory, block.line) in proven]
        since = min((self._trends[memory, block.line].since for memory, block in rest), default=0)
        return [*parts, (rest, judge.no_holder([block for _, block in rest], since))]

    def _trends_of(self, weights: Counter[Key]) -> list[Trend]:
        return [self._trends[key] for key, _ in weights.most_common()]

    def _weigh(self, blocks: Blocks) -> Counter[Key]:
        weights: Counter[Key] = Counter()
        for memory, block in blocks:
            if self._shows_trend(key := (memory, block.line), block):
                weights[key] += block.bytes
        return weights

    def _shows_trend(self, key: Key, block: Block) -> bool:
        """A line may also have older blocks that stay as they are, such as a library's workspace."""
        trend = self._trends.get(key)
        if trend is None or key in self._unproven:
            return trend is not None
        if trend.verdict == "growing":
            return block.epoch > trend.since  # What grows has been replaced since its first gain.
        return trend.since <= block.epoch < self._timeline.now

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
        if not self._is_notable(rate, sum(trends[key].grown * share for key, share in rates.items())):
            return None
        judgements = [each.judgement for each, _ in parts]
        if held < common.LARGEST_LOG and all(self._is_log(each, rate) for each in judgements):
            return None

        lead = next((each for each in judgements if each.advice and each.advice.fix), judgements[0])
        keys = sorted(rates, key=lambda key: trends[key].live * lives[key], reverse=True)
        sites = [self._site(trends[key], rates[key], lives[key], lead) for key in keys[: common.MOST_SITES]]
        return Finding(
            id=self._ids.of(verdict, memory, identity),
            verdict=verdict,
            memory=memory,
            bytes=round(held),
            bytes_per_epoch=round(rate),
            epochs=trends[keys[0]].epochs,
            sites=common.by_line(site for site in sites if site),
            holder=common.joined(each.advice.holder for each in judgements if each.advice),
            via=lead.advice.via if lead.advice and lead.advice.holder else None,
            through_graph=lead.advice is not None and lead.advice.through_graph,
            search=self._search,
            fix=lead.advice.fix if lead.advice else None,
            summary=lead.summary or (self._lengthening.get(keys[0][1]) if verdict == "growing" else None),
            notes=lead.notes,
        )

    def _is_notable(self, rate: float, grown: float) -> bool:
        return rate > 0 if self._timeline.is_keen else rate >= _LEAST_RATE or grown >= _LEAST_TOTAL

    def _is_log(self, judgement: Judgement, rate: float) -> bool:
        if self._timeline.is_keen:  # Every tensor of a tiny model is as small as a number's block.
            return judgement.is_scalars and not judgement.has_dimensions
        return judgement.is_scalars and rate <= common.LOG_BYTES_PER_STEP * self._timeline.steps

    def _site(self, trend: Trend, rate_share: float, live_share: float, lead: Judgement) -> Site | None:
        if trend.site not in self._sites:
            self._sites[trend.site] = common.site_of(ledger.site(trend.site), 0)
        site = self._sites[trend.site]
        if site is None:
            return None
        blocks_per_epoch = trend.blocks_per_epoch * rate_share
        note = None
        if seen := self._examples.get(trend.line.id):
            count = (
                f"{blocks_per_epoch:.0f} per {self._timeline.unit}, such as " if blocks_per_epoch >= 1 else ""
            )
            is_saved = lead.advice is not None and lead.advice.mechanism == "saved"
            note = f"{count}{seen[0]}{', saved for backward' if is_saved else ''}"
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
            lengths = enumerate(zip(before.shape, example.shape, strict=False))
            grown = [(dim, new - old) for dim, (old, new) in lengths if new > old]
            if len(grown) == 1 and clock > then:
                each = grown[0][1] / (clock - then) * self._timeline.length
                self._lengthening[line] = f"dim {grown[0][0]} +{each:.0f} each {self._timeline.unit}"
            self._examples[line] = example, clock


def _bytes_by_line(blocks: Iterable[tuple[str, Block]]) -> Counter[Key]:
    totals: Counter[Key] = Counter()
    for memory, block in blocks:
        totals[memory, block.line] += block.bytes
    return totals


def _shares(part: Counter[Key], whole: Counter[Key]) -> dict[Key, float]:
    return {key: amount / whole[key] for key, amount in part.items()}
