"""From a file to what each of its devices would need under caulk."""

import gzip
import pickle
import stat
import tempfile
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from caulk._native.replay import Replay, TraceError, replay
from caulk._replay import unpickling
from caulk._replay.snapshot import DeviceHistory, SnapshotError

# Protocols 2 and later; then a dictionary or a list in protocols 0 and 1.
_PICKLE_STARTS = (pickle.PROTO, b"(dp", b"(lp", b"}q", b"]q")


class ReplayError(ValueError):
    """The file cannot be replayed. The message says why, and calls the file "it"."""


@dataclass(frozen=True)
class Estimate:
    replay: Replay
    snapshot: DeviceHistory | None = None


def estimate(path: Path) -> list[Estimate]:
    try:
        if _is_pickle(path):
            return _of_snapshot(path)
        with path.open("rb") as file:
            return [Estimate(replay(file.fileno()))]
    except (TraceError, SnapshotError) as error:
        raise ReplayError(str(error)) from None
    except OSError as error:
        raise ReplayError(error.strerror or str(error)) from None


def _is_pickle(path: Path) -> bool:
    """Raises for the files that people will try by mistake."""
    mode = path.stat().st_mode
    if not stat.S_ISREG(mode):
        kind = "a folder" if stat.S_ISDIR(mode) else "not a regular file"
        raise ReplayError(f"it is {kind}; name a .trace file or a snapshot pickle")
    with path.open("rb") as file:
        start = file.read(16)
    if start.startswith(b"PK\x03\x04"):
        raise ReplayError("it is a zip archive, as torch.save writes; use torch.cuda.memory._dump_snapshot")
    if start.startswith(b'{"'):
        raise ReplayError("it is JSON. `caulk report` reads reports, and CAULK_TRACE=1 records a trace")
    with suppress(OSError, EOFError, zlib.error), gzip.open(path) as unpacked:
        if unpacked.read(4).startswith(_PICKLE_STARTS):
            raise ReplayError("it is a gzipped pickle; unpack it with gunzip")
    return start.startswith(_PICKLE_STARTS)


def _of_snapshot(path: Path) -> list[Estimate]:
    histories = unpickling.read(path)
    if not histories:
        raise ReplayError("it has no allocations; take the snapshot while the job has tensors on a GPU")
    return [Estimate(_replay_text(history.trace), history) for history in histories]


def _replay_text(trace: str) -> Replay:
    if not trace:
        return Replay(0, 0, 0, footprint=0, smallest_device=0, refusal=None, is_torn=False, is_cut=False)
    with tempfile.TemporaryFile("w+") as file:
        file.write(trace)
        file.seek(0)
        return replay(file.fileno())
