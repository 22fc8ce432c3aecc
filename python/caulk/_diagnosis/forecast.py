"""How long it is until a memory is full."""

import math
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from caulk._diagnosis.joining import place
from caulk._epochs.spans import Span
from caulk._native import allocator, limits, settings
from caulk._native.clock import monotonic
from caulk._report.model.findings import Finding
from caulk._report.model.records import Usage
from caulk._report.model.units import is_device

_TIMED_SPANS = 8


class Pace:
    """How fast the job has lately got through its work."""

    def __init__(self) -> None:
        self._last_end: float | None = None
        self._recent: deque[tuple[float, float]] = deque(maxlen=_TIMED_SPANS)  # Seconds, and length.

    def seconds_for(self, span: Span) -> float:
        """For a span that ends now: how long as much work usually takes."""
        began, self._last_end = self._last_end, monotonic()
        if span.is_new_unit:
            self._recent.clear()
        # The first span has the job's start in it, and the last may have its end.
        if began is not None and not (self._recent and (span.is_final or span.is_last)):
            self._recent.append((self._last_end - began, span.length))
        work = sum(length for _, length in self._recent)
        return span.length * sum(seconds for seconds, _ in self._recent) / work if work else span.seconds


def with_times(findings: Sequence[Finding], epoch_seconds: float) -> list[Finding]:
    """Sets `seconds_left`, which is the same in all entries of a finding: the time until a memory is full."""
    soonest: dict[str, int] = {}
    for each in findings:
        if each.epochs_left is not None:
            soonest[each.id] = min(each.epochs_left, soonest.get(each.id, each.epochs_left))
    # The counts were rounded down.
    times = {name: round((left + 0.5) * epoch_seconds, 3) for name, left in soonest.items()}
    return [replace(each, seconds_left=times.get(each.id)) for each in findings]


def with_forecasts(findings: Sequence[Finding], usage: Mapping[str, Usage]) -> list[Finding]:
    """Sets `epochs_left` on what grows without bound. Findings that fill the same memory add up."""
    rates: Counter[str] = Counter()
    for finding in filter(_is_unbounded, findings):
        rates[place(finding)] += finding.bytes_per_epoch
    if not rates:
        return list(findings)
    levels = limits.levels()
    rooms = {each: device_room(each, usage.get(each)) for each in rates if is_device(each)}
    rooms["ram"] = min((levels[each].room for each in limits.RAM if each in levels), default=None)

    def forecast(finding: Finding) -> Finding:
        room = rooms[place(finding)]
        left = math.inf if room is None else room / rates[place(finding)]
        if finding.memory == "shared":
            # Each block also holds a place in /dev/shm and a file descriptor, which run out sooner.
            blocks = sum(site.blocks_per_epoch or 0 for site in finding.sites)
            if "shared" in levels:
                left = min(left, levels["shared"].room / finding.bytes_per_epoch)
            if "descriptors" in levels and blocks and _shares_by_descriptor():
                left = min(left, levels["descriptors"].room / blocks)
        return replace(finding, epochs_left=int(left) if math.isfinite(left) else None)

    return [forecast(finding) if _is_unbounded(finding) else finding for finding in findings]


def _is_unbounded(finding: Finding) -> bool:
    return finding.verdict in ("leak", "growing") and finding.bytes_per_epoch > 0


def device_room(memory: str, usage: Usage | None) -> int | None:
    """What the peak can still grow by before an error: it is the peak that will not fit."""
    if usage is None:
        return None
    capacity = device_capacity(memory, max(usage.reserved, usage.live - (usage.spilled or 0)))
    return None if capacity is None else max(capacity + settings.spill() - usage.peak, 0)


def device_capacity(memory: str, held: int) -> int | None:
    """What a job that holds this much of a GPU could have of it."""
    device = int(memory.partition(":")[2])
    is_started = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
    if not is_started or (figures := allocator.device_memory(device)) is None:
        return None
    free, total = figures
    try:
        allowed = torch.cuda.get_per_process_memory_fraction(device) * total
    except RuntimeError:  # After a kernel has failed, every call does.
        return None
    return int(min(allowed, held + free))


def _shares_by_descriptor() -> bool:
    strategy: str = torch.multiprocessing.get_sharing_strategy()  # type: ignore[no-untyped-call]
    return strategy == "file_descriptor"
