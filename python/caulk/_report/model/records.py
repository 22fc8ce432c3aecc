"""The records of a report file. With `findings`, this is the schema's one owner.

src/report/record.rs has the part that the library needs, and docs/report-format.md describes it for users.
"""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, Literal

from caulk._report.model.anatomy import Anatomy
from caulk._report.model.findings import Finding, Frame, Site

FORMAT = 1

Source = Literal["explicit", "dataloader", "loop", "steps", "forward", "time"]
WINDOW_SOURCES: tuple[Source, ...] = ("steps", "forward", "time")


@dataclass(frozen=True, kw_only=True)
class Stamp:
    """What the library adds to every record."""

    format: int = FORMAT
    run: str
    host: str = ""
    rank: int = 0
    pid: int = 0
    mode: str = ""
    time: float = 0.0
    folded: int = 0


@dataclass(frozen=True, kw_only=True)
class Usage:
    """One memory. Sizes are bytes."""

    live: int
    peak: int
    reserved: int = 0
    spilled: int | None = None  # Host pages that a GPU's blocks lie in, if there are any.
    peak_sites: tuple[Site, ...] = ()  # What was live at the peak, largest first.
    live_sites: tuple[Site, ...] = ()
    anatomy: Anatomy | None = None  # Of the peak, or in an `oom` record of the failing moment.


@dataclass(frozen=True, kw_only=True)
class ProfileFile:
    path: str
    user: bool = False  # Whether it is the user's own code.


@dataclass(frozen=True, kw_only=True)
class ProfileFrame:
    file: int  # An index into the profile's files.
    line: int
    function: str
    source: str | None = None


@dataclass(frozen=True, kw_only=True)
class ProfileStack:
    frames: tuple[int, ...] = ()  # Indices into the profile's frames, innermost first.
    peak: int = 0
    peak_blocks: int = 0
    live: int = 0
    live_blocks: int = 0
    note: str | None = None


@dataclass(frozen=True, kw_only=True)
class ProfileUsage:
    live: int
    peak: int
    reserved: int = 0
    stacks: tuple[ProfileStack, ...] = ()  # The largest only.


@dataclass(frozen=True, kw_only=True)
class Profile:
    """Each memory by whole stack, at the peak of an epoch and at its end. Only some records have one."""

    at: str  # "epoch 3"
    final: bool = False  # Whether it was taken at exit, when the job may have let go of much.
    files: tuple[ProfileFile, ...] = ()
    frames: tuple[ProfileFrame, ...] = ()
    usage: dict[str, ProfileUsage] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class WorkerUsage:
    pid: int
    resident: int
    private: int | None = None


@dataclass(frozen=True, kw_only=True)
class ProcessUsage:
    resident: int
    shared: int = 0
    heap_in_use: int | None = None
    heap_free: int | None = None
    python_heap: int | None = None
    descriptors: int = 0
    workers_private: int | None = None
    workers: tuple[WorkerUsage, ...] = ()


@dataclass(frozen=True, kw_only=True)
class EpochRecord:
    kind: Literal["epoch"] = "epoch"
    epoch: int
    epoch_source: str
    steps: int = 0
    seconds: float = 0.0
    final: bool = False
    undecided: bool = False  # Whether a leak was suspected, and it was too early to say so.
    usage: dict[str, Usage] = field(default_factory=dict)
    process: ProcessUsage | None = None
    findings: tuple[Finding, ...] = ()
    withdrawn: tuple[str, ...] = ()  # Ids that stood in the record before.
    profile: Profile | None = None

    @property
    def unit(self) -> str:
        return "window" if self.epoch_source in WINDOW_SOURCES else "epoch"

    @property
    def name(self) -> str:
        return f"{self.unit} {self.epoch}"


@dataclass(frozen=True, kw_only=True)
class WarningRecord:
    kind: Literal["warning"] = "warning"
    resource: str
    used: int
    limit: int
    message: str
    seconds_left: float | None = None
    usage: dict[str, Usage] = field(default_factory=dict)
    process: ProcessUsage | None = None
    sites: tuple[Site, ...] = ()  # The largest in the memories that count against the limit.
    findings: tuple[Finding, ...] = ()
    profile: Profile | None = None


@dataclass(frozen=True, kw_only=True)
class OutOfMemoryRecord:
    kind: Literal["oom"] = "oom"
    epoch: int | None = None
    memory: str = ""
    requested: int | None = None
    cause: str = ""
    text: str = ""
    at: Frame | None = None
    usage: dict[str, Usage] = field(default_factory=dict)
    sites: tuple[Site, ...] = ()
    findings: tuple[Finding, ...] = ()
    amends: bool = False  # Whether it corrects the record before, about the same error.
    profile: Profile | None = None  # Its `live` is of the failing moment.


@dataclass(frozen=True, kw_only=True)
class ExitRecord:
    kind: Literal["exit"] = "exit"
    epochs: int = 0
    windows: int = 0
    steps: int = 0
    exception: str | None = None  # The name of the type that ended the job.
    usage: dict[str, Usage] = field(default_factory=dict)  # With the peaks of the whole run.
    findings: tuple[Finding, ...] = ()
    profile: Profile | None = None


@dataclass(frozen=True, kw_only=True)
class SignalRecord:
    """The library writes it as a signal that the job does not handle ends the process."""

    kind: Literal["signal"] = "signal"
    signal: str
    findings: tuple[Finding, ...] = ()


MeasuredRecord = EpochRecord | WarningRecord | OutOfMemoryRecord | ExitRecord
Record = MeasuredRecord | SignalRecord

# There are many of these, and most know little.
_SPARSE = (Site, ProfileFrame, ProfileStack)
_PLAIN = (int, str, float, type(None))


def as_json(value: Any) -> Any:
    """A record or any part of one, as JSON's own types. `dataclasses.asdict` is ten times slower."""
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, (tuple, list)):
        return [each if type(each) in _PLAIN else as_json(each) for each in value]
    fields = vars(value) if dataclasses.is_dataclass(value) else value
    left_out = (None, ()) if isinstance(value, _SPARSE) else ()
    return {
        key_of(name): each if type(each) in _PLAIN else as_json(each)
        for name, each in fields.items()
        if each not in left_out
    }


def key_of(name: str) -> str:
    """A field's name in the file, which may be one of Python's keywords."""
    return "class" if name == "class_" else name
