"""Replays a trace on the pool, with no GPU."""

import ctypes
from dataclasses import dataclass

from caulk._native.library import function, take_json


class TraceError(ValueError):
    """The file is not a trace that can be replayed. The message says why, and calls the file "it"."""


@dataclass(frozen=True)
class Refusal:
    """The last request that the job did not get."""

    bytes: int
    smallest_device: int | None


@dataclass(frozen=True)
class Replay:
    """A size of None means more than any device that was tried."""

    allocations: int
    streams: int
    peak_live: int
    footprint: int | None
    smallest_device: int | None
    refusal: Refusal | None
    is_torn: bool
    is_cut: bool


def replay(descriptor: int) -> Replay:
    """Reads from the file's current position to its end."""
    answer = take_json(function("caulk_private_replay", ctypes.c_void_p, ctypes.c_int)(descriptor))
    if "error" in answer:
        raise TraceError(answer["error"])
    trace, needs = answer["trace"], answer["needs"]
    refused = trace.pop("last_refusal")
    return Replay(
        footprint=needs["footprint"],
        smallest_device=needs["smallest_device"],
        refusal=refused and Refusal(refused["bytes"], needs["device_for_refusal"]),
        **trace,
    )
