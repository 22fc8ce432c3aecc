"""The causes, when each is looked into, and how its findings are reworded."""

import functools
from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import replace

from caulk._diagnosis.advice.observed import plain_fix, storing_line
from caulk._diagnosis.causes import caches, hooks, looks, receivers, registries, sparse, states, threads
from caulk._diagnosis.causes.evidence import Cause, Explanation, Scene
from caulk._diagnosis.source.program import Program
from caulk._epochs.spans import Span
from caulk._holders.objects import unless_odd
from caulk._holders.search import can_search
from caulk._measure.allowance import Allowance
from caulk._measure.loaders import Loader
from caulk._measure.sample import ProcessSample
from caulk._native import heap, slices
from caulk._native.ledger import Epoch
from caulk._native.rise import Rise
from caulk._native.settings import search_seconds
from caulk._report.model.findings import UNBOUNDED, Finding, Fix
from caulk._stores.evidence import Leak
from caulk._stores.watcher import Store, Watcher

# The first that fits explains a finding, so those with the most specific evidence come first.
TABLE = (
    sparse.SPARSE,
    registries.FINALIZERS,
    hooks.HOOKS,
    receivers.RECEIVERS,
    caches.WORKSPACES,
    states.TIMINGS,
    states.PROFILER,
    threads.THREADS,
    registries.FIGURES,
    registries.CLOSED_FIGURES,
    registries.GROUPS,
    caches.TOKENIZERS,
    caches.KERNELS,
    states.AUTOCAST,
    states.COLLECTOR,
)

_REMEMBERED = 64
_SPANS_ON = 3
_PAUSES = 4  # A figure may be drawn in every fifth epoch.
_LEAST_RATE = 96 << 10  # Of a finding that a cause adds for tensors, as for any other.
_SHARE_OF_JOB = 0.005


class Causes:
    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self._allowance = Allowance(2 * search_seconds(), _SHARE_OF_JOB)
        self._cases = [_Case(cause, f"c{number}") for number, cause in enumerate(TABLE, 1)]

    def explained(
        self,
        findings: Sequence[Finding],
        span: Span,
        epoch: Epoch,
        sample: ProcessSample,
        loaders: Sequence[Loader],
    ) -> list[Finding]:
        """The same findings, with words and a line where a cause fits, and those that only a cause shows."""
        if not can_search():
            return list(findings)
        with heap.held():
            figures = [case.read(epoch) for case in self._cases]
        program = functools.cache(Program)
        left, done = list(findings), []
        for case, figure in zip(self._cases, figures, strict=True):
            case.note(figure, epoch.length, sample, is_new_unit=span.is_new_unit)
            open_ = [each for each in left if each.verdict != "held"]
            if not case.is_live or not (open_ or case.cause.may_add):
                case.forget()
                continue
            store = self._watcher.store_of(case.cause.table)
            if case.is_due(open_, store) and self._allowance.is_left():
                slices.rest_if_due()
                with self._allowance.spending():
                    case.look(
                        Scene(
                            findings=open_,
                            epoch=epoch,
                            loaders=loaders,
                            is_window=span.is_window,
                            program=program,
                            store=_line_of(store),
                        )
                    )
            fitting = list(filter(case.explanation.fits, open_)) if case.explanation else []
            left = [each for each in left if each not in fitting]
            done += (reworded := case.reworded(fitting, epoch.length))
            if reworded and case.cause.table and store is None:
                self._watch(case, span.steps)
        return done + left

    def _watch(self, case: "_Case", steps: int) -> None:
        self._watcher.want(case.cause.table, looks.target_of(*case.cause.table), Leak())
        self._watcher.resume(steps)


class _Case:
    """What is known of one cause in this job."""

    def __init__(self, cause: Cause, finding_id: str) -> None:
        self.cause = cause
        self.explanation: Explanation | None = None
        self._id = finding_id
        self._counts: deque[int] = deque(maxlen=_REMEMBERED)
        self._rise: Rise | None = None
        self._spans_on = 0
        self._heaps = (0, 0)  # In use when the count began to rise, and now.
        self._costs: deque[float] = deque(maxlen=_REMEMBERED)  # Of one more, in each span of the rise.
        self._seen: set[Hashable] = set()  # The findings of the last look.
        self._age = self._next_look = 0

    @unless_odd(0)
    def read(self, epoch: Epoch) -> int:
        cause = self.cause
        return cause.count(epoch) if cause.count else int(cause.is_on is None or cause.is_on())

    def note(self, figure: int, length: float, sample: ProcessSample, *, is_new_unit: bool) -> None:
        self._spans_on = self._spans_on + 1 if figure else 0
        before = self._counts[-1] if self._counts else figure
        self._counts.append(figure)
        in_use = sample.heap_in_use or sample.resident
        if is_new_unit or self.cause.count is None:
            self._rise = None
        elif self._rise or figure > before:
            self._rise = self._rise or Rise(1, pauses=_PAUSES, start=before)
            self._rise.add(figure, length)
            self._rise = self._rise if self._rise.gains and figure >= before else None
        if self._rise is None:
            self._costs.clear()
        elif figure > before:
            self._costs.append((in_use - self._heaps[1]) / (figure - before))
        self._heaps = (self._heaps[0] if self._rise else in_use, in_use)

    @property
    def is_live(self) -> bool:
        if self.cause.count and not self.cause.must_rise:
            return self._spans_on > 0
        if self.cause.count:
            return self._rise is not None and self._rise.stands
        return self.cause.is_on is None or self._spans_on >= _SPANS_ON

    def forget(self) -> None:
        self.explanation, self._seen, self._age, self._next_look = None, set(), 0, 0

    def is_due(self, findings: Sequence[Finding], store: Store | None) -> bool:
        """At each new finding or store, and otherwise ever more rarely."""
        self._age += 1
        return self._age >= self._next_look or not self._seen.issuperset(
            [_line_of(store), *map(_key, findings)]
        )

    def look(self, scene: Scene) -> None:
        self._seen = {scene.store, *map(_key, scene.findings)}
        # Between windows a look is brief, and sees only a sample.
        self._next_look = self._age + 1 + self._age // 4 if scene.is_window else 2 * self._age
        scene = replace(scene, counts=tuple(self._counts), gain=self._gain(scene.epoch.length))
        # A look can fail for want of time, while the count or a finding shows that the cause goes on.
        old = self.explanation
        goes_on = old and (self.cause.count or any(map(old.fits, scene.findings)))
        self.explanation = unless_odd(None)(self.cause.explain)(scene) or (old if goes_on else None)

    def reworded(self, fitting: list[Finding], length: float) -> list[Finding]:
        found = self.explanation
        if found is None:
            return []
        findings = self._with_measures(fitting, found, length)
        alarms = [each.verdict for each in findings if each.verdict in UNBOUNDED]
        verdict = found.verdict or ("leak" if self.cause.count or "leak" in alarms else "growing")
        fix = replace(found.line, advice=found.advice, suggestion=None) if found.line else None
        notes = (found.why,) if fix else (found.why, f"{found.advice[0].upper()}{found.advice[1:]}.")
        return [
            replace(
                each,
                verdict=verdict if found.verdict or each.verdict in UNBOUNDED else each.verdict,
                cause=self.cause.name,
                holder=found.holder or each.holder,
                via=None if found.holder else each.via,
                summary=found.what.replace("{count}", f"{self._counts[-1]:,}"),
                fix=fix,
                notes=notes,
            )
            for each in findings
        ]

    def _with_measures(self, fitting: list[Finding], found: Explanation, length: float) -> list[Finding]:
        """Where the cause has measured more than the findings show, its figures stand."""
        findings = list(fitting)
        for memory, each in found.each.items() if self._rise else ():
            assert self._rise is not None
            if memory == "unexplained":
                each = self._heap_for_each(self._rise)
            rate, held = round(each * self._gain(length)), round(each * self._rise.grown)
            own = [finding for finding in findings if finding.memory == memory]
            if len(own) == 1 and own[0].bytes_per_epoch < rate:
                findings[findings.index(own[0])] = replace(own[0], bytes=held, bytes_per_epoch=rate)
            elif not own and (rate >= _LEAST_RATE or (memory == "unexplained" and not findings)):
                added = Finding(
                    id=f"{self._id}-{memory}", verdict="leak", memory=memory, bytes=held, bytes_per_epoch=rate
                )
                findings.append(replace(added, epochs=self._rise.spans, sites=found.sites))
        return findings

    def _heap_for_each(self, rise: Rise) -> float:
        """One collection can hide the whole rise, while the usual span shows nothing if samples are rare."""
        overall = (self._heaps[1] - self._heaps[0]) / max(rise.grown, 1)
        usual = sorted(self._costs)[len(self._costs) // 2] if self._costs else 0
        return max(overall, usual, 0)

    def _gain(self, length: float) -> float:
        return self._rise.rate * length if self._rise else 0.0


def _line_of(store: Store | None) -> Fix | None:
    if store is None or store.users is None:
        return None
    return replace(plain_fix(store), evidence="observed", store=storing_line(store))


def _key(finding: Finding) -> Hashable:
    return finding.id, finding.holder, finding.search, bool(finding.sites), finding.fix
