"""Reads report files. What this version does not know is skipped, and what is damaged is named."""

import dataclasses
import functools
import json
import types
import typing
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from caulk._report.findings import VERDICTS
from caulk._report.records import FORMAT, EpochRecord, ExitRecord, OutOfMemoryRecord, Record, WarningRecord
from caulk._report.units import plural

_KINDS: dict[str, type[Record]] = {
    "epoch": EpochRecord,
    "warning": WarningRecord,
    "oom": OutOfMemoryRecord,
    "exit": ExitRecord,
}


class ReportError(Exception):
    """There is no report to read. The message says why."""


@dataclass(frozen=True, kw_only=True)
class Origin:
    """The process that wrote a file."""

    run: str
    host: str = ""
    rank: int = 0
    pid: int = 0
    mode: str = ""


@dataclass(frozen=True)
class ReportFile:
    path: Path
    origin: Origin


def latest_run(path: Path, complain: Callable[[str], None]) -> list[ReportFile]:
    """The files of the run that wrote last under a folder, by rank. A file stands for itself."""
    if not path.exists():
        raise ReportError(f"{path}: no such file or folder")
    paths = [each for each in path.rglob("*.jsonl") if each.is_file()] if path.is_dir() else [path]
    files = [ReportFile(each, origin) for each in paths if (origin := _origin(each, complain))]
    if not files:
        raise ReportError(f"{path}: no caulk report here; run the job with CAULK=1, and CAULK_DIR={path}")
    run = max(files, key=lambda file: file.path.stat().st_mtime_ns).origin.run
    if earlier := len({file.origin.run for file in files}) - 1:
        complain(f"{path} also has {plural(earlier, 'earlier run')}; name a file to read one")
    chosen = (file for file in files if file.origin.run == run)
    return sorted(chosen, key=lambda file: (file.origin.rank, file.origin.host, file.origin.pid))


def records(path: Path, complain: Callable[[str], None]) -> Iterator[Record]:
    for number, fields in _objects(path, complain):
        kind = _KINDS.get(str(fields.get("kind")))
        if kind is None:
            continue
        findings = fields.get("findings")
        if isinstance(findings, list):
            fields["findings"] = [each for each in findings if not _has_unknown_verdict(each)]
        try:
            yield convert(kind, fields, "record")
        except ValueError as error:
            complain(f"{path}:{number}: skipped, as {error}")


def _has_unknown_verdict(finding: object) -> bool:
    return isinstance(finding, dict) and finding.get("verdict") not in VERDICTS


def _origin(path: Path, complain: Callable[[str], None]) -> Origin | None:
    """None for a file that is not a report. Other programs write JSON lines too."""
    try:
        for _, fields in _objects(path, lambda _: None):
            if "format" not in fields or "run" not in fields:
                return None
            if fields["format"] != FORMAT:
                complain(f"{path}: skipped, as it has format {fields['format']!r}; upgrade caulk to read it")
                return None
            origin: Origin = convert(Origin, fields, "record")
            return origin
    except (OSError, ValueError) as error:
        complain(f"{path}: skipped, as {error}")
    return None


def _objects(path: Path, complain: Callable[[str], None]) -> Iterator[tuple[int, dict[str, Any]]]:
    with path.open(encoding="utf-8-sig", errors="replace") as lines:
        for number, line in enumerate(lines, 1):
            if line.isspace():
                continue
            try:
                fields = json.loads(line, parse_constant=lambda _: None)
            except (ValueError, RecursionError):
                fields = None
            if isinstance(fields, dict):
                yield number, fields
            else:
                reason = (
                    "it is not a JSON object" if line.endswith("\n") else "the job ended while writing it"
                )
                complain(f"{path}:{number}: skipped, as {reason}")


def convert(hint: Any, value: Any, name: str) -> Any:
    """Builds the type that `hint` names from JSON's. `name` says which field it is, for an error."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):  # Always `X | None`.
        return None if value is None else convert(arguments[0], value, name)
    if origin is tuple and isinstance(value, list | None):
        return tuple(convert(arguments[0], each, name) for each in value or ())
    if origin is dict and isinstance(value, dict):
        return {key: convert(arguments[1], each, key) for key, each in value.items()}
    if dataclasses.is_dataclass(hint) and isinstance(value, dict):
        return _build(typing.cast(type, hint), value, name)
    if hint in (int, float) and type(value) in (int, float) and abs(value) < 2**80:
        return hint(value)
    if type(value) is (str if origin is typing.Literal else hint) and hint not in (int, float):
        return value
    raise ValueError(f"`{name}` has a value of the wrong kind")


def _build(cls: type, fields: dict[str, Any], name: str) -> Any:
    arguments = {}
    for field, hint in _fields(cls):
        if fields.get(field.name) is not None:
            arguments[field.name] = convert(hint, fields[field.name], field.name)
        elif field.default is field.default_factory is dataclasses.MISSING:
            raise ValueError(f"`{name}` lacks `{field.name}`")
    return cls(**arguments)


@functools.cache
def _fields(cls: type) -> list[tuple[dataclasses.Field[Any], Any]]:
    hints = typing.get_type_hints(cls)
    return [(field, hints[field.name]) for field in dataclasses.fields(cls)]
