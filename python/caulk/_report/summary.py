"""One process's whole run as text: how it ended, what it found, and the peak of each epoch."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from caulk._report import text
from caulk._report.findings import Finding, Site
from caulk._report.reading import Origin
from caulk._report.records import EpochRecord, ExitRecord, OutOfMemoryRecord, Record, Usage, WarningRecord
from caulk._report.units import is_device, memory_name, plural, size

# A peak is broken down again once a site's part of it has moved by this share.
_NOTICEABLE = 0.05


def lines(origin: Origin, records: Iterable[Record]) -> list[str]:
    run = _Run()
    for record in records:
        run.add(record)
    process = f"rank {origin.rank}, pid {origin.pid} on {origin.host}"
    sections = [
        [f"Run {origin.run}: {process}, {origin.mode} mode", run.ending()],
        run.out_of_memory(),
        run.warning(),
        run.findings(),
        run.earlier_findings(),
        run.peaks(),
    ]
    return [text.printable(line) for section in sections if section for line in (*section, "")][:-1]


@dataclass
class _Run:
    _epoch: EpochRecord | None = None
    _exit: ExitRecord | None = None
    _warning: WarningRecord | None = None
    _failure: OutOfMemoryRecord | None = None
    _failures: int = 0
    _counts: dict[str, int] = field(default_factory=dict)
    _last_seen: dict[str, tuple[Finding, str]] = field(default_factory=dict)  # By id, with where that was.
    _timeline: list[str] = field(default_factory=list)
    _broken_down: dict[str, Usage] = field(default_factory=dict)

    def add(self, record: Record) -> None:
        if isinstance(record, EpochRecord):
            self._add_epoch(record)
        elif isinstance(record, WarningRecord):
            self._warning = record
        elif isinstance(record, OutOfMemoryRecord):
            self._failure = record
            self._failures += not record.amends
        else:
            self._exit = record

    def ending(self) -> str:
        spans = " and ".join(plural(count, unit) for unit, count in self._counts.items()) or "no whole epoch"
        if self._exit is None:
            return f"It has no exit record after {spans}: it was killed, or is still running."
        if self._exit.exception:
            return f"It ended with {self._exit.exception} after {spans}."
        return f"It ended after {spans}."

    def out_of_memory(self) -> list[str]:
        if self._failure is None:
            return []
        title = "Out of memory" + (f", the last of {self._failures} times" if self._failures > 1 else "")
        return [title, *_indented(self._failure.text.splitlines())]

    def warning(self) -> list[str]:
        return text.warning(self._warning, self._unit) if self._warning else []

    def findings(self) -> list[str]:
        if self._epoch is None:
            return []
        groups = text.grouped(self._epoch.findings)
        last = f"{self._unit} {self._epoch.epoch}"
        if not groups:
            return [f"No finding stood at {last}."]
        return [
            f"Findings at {last}",
            *_indented(line for g in groups for line in text.in_full(g, self._unit)),
        ]

    def earlier_findings(self) -> list[str]:
        standing = {finding.id for finding in self._epoch.findings} if self._epoch else set()
        gone = [
            f"{text.in_brief([finding], last.split()[0])}  (until {last})"
            for finding, last in self._last_seen.values()
            if finding.id not in standing
        ]
        return ["Findings that no longer stand", *_indented(gone)] if gone else []

    def peaks(self) -> list[str]:
        if self._timeline:
            return ["Peaks by site, listed again wherever they change", *self._timeline]
        usage = self._exit.usage if self._exit else {}
        return [line for memory in usage for line in _breakdown(memory, usage[memory])]

    @property
    def _unit(self) -> str:
        return self._epoch.unit if self._epoch else "epoch"

    def _add_epoch(self, record: EpochRecord) -> None:
        self._counts[record.unit] = self._counts.get(record.unit, 0) + 1
        for finding in record.findings:
            self._last_seen[finding.id] = finding, f"{record.unit} {record.epoch}"
        self._timeline.append(f"  {text.headline(record, self._epoch)}")
        for memory in sorted(record.usage, key=lambda memory: (not is_device(memory), memory)):
            usage = record.usage[memory]
            if _differ(usage, self._broken_down.get(memory)):
                self._broken_down[memory] = usage
                self._timeline += _indented(_indented(_breakdown(memory, usage)))
        self._epoch = record


def _breakdown(memory: str, usage: Usage) -> list[str]:
    if not usage.peak_sites:
        return []
    table = text.site_table(usage.peak_sites)
    rest = usage.peak - sum(site.bytes for site in usage.peak_sites)
    if rest > 0.01 * usage.peak:
        table.append(f"  {size(rest):>9}  other lines")
    return [f"{memory_name(memory)} at the peak of {size(usage.peak)}", *table]


def _differ(usage: Usage, earlier: Usage | None) -> bool:
    if earlier is None:
        return True
    now, before = _by_line(usage.peak_sites), _by_line(earlier.peak_sites)
    changes = (abs(now.get(line, 0) - before.get(line, 0)) for line in now | before)
    return max(changes, default=0) > _NOTICEABLE * usage.peak


def _by_line(sites: Iterable[Site]) -> dict[object, int]:
    return {(site.file, site.line, site.note): site.bytes for site in sites}


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]
