"""What a site's stack says of the blocks that it makes."""

import os
from collections.abc import Iterable
from typing import NamedTuple

import torch

from caulk._holders.objects import is_ours
from caulk._native import ledger
from caulk._report.model.findings import Frame

_TORCH = os.path.join(os.path.dirname(torch.__file__), "")
_FSDP = _TORCH + "distributed/fsdp/"
_COMMUNICATION = (_FSDP, _TORCH + "distributed/distributed_c10d.py", _TORCH + "nn/parallel/distributed.py")
_BUILDING = ("__init__", "_apply", "__deepcopy__")


class Stack(NamedTuple):
    origin: ledger.Origin
    key: int  # The same for a forward site and its backward.
    line: Frame | None  # The innermost outside torch.
    is_empty: bool
    is_in_module: bool
    is_checkpointed: bool
    is_recomputed: bool  # Of a thread's own stack in backward: it runs the forward again.
    is_communication: bool
    is_gathering: bool  # FSDP puts a layer's whole weights together.
    is_building: bool  # A module is being made, moved or copied.


class Stacks(dict[int, Stack]):
    """By site."""

    def __missing__(self, site: int) -> Stack:
        self.learn([site])
        return self[site]

    def learn(self, sites: Iterable[int]) -> None:
        """Far quicker than one at a time."""
        ids = list(set(sites) - self.keys())
        table = ledger.stacks(ids)
        frames = [Frame(file=file, line=line, function=function) for file, line, function, _ in table.frames]

        hashes = list(map(hash, frames))

        def where(test: Iterable[bool]) -> set[int]:
            return {index for index, holds in enumerate(test) if holds}

        outside = where(not each.file.startswith((_TORCH, "<")) and not is_ours(each.file) for each in frames)
        calls = where(each.function == "_call_impl" for each in frames)
        checkpoints = where(each.file == _TORCH + "utils/checkpoint.py" for each in frames)
        engine = where(each.function == "_engine_run_backward" for each in frames)
        sends = where(each.file.startswith(_COMMUNICATION) for each in frames)
        gathers = where(each.function.endswith("unshard") and each.file.startswith(_FSDP) for each in frames)
        builds = where(each.function in _BUILDING and each.file.startswith(_TORCH + "nn/") for each in frames)
        for site, (indices, origin) in zip(ids, table.stacks, strict=True):
            is_checkpointed = not checkpoints.isdisjoint(indices)
            is_gathering = not gathers.isdisjoint(indices)
            self[site] = Stack(
                origin=origin,
                key=hash(tuple(map(hashes.__getitem__, indices))),
                line=next((frames[index] for index in indices if index in outside), None),
                is_empty=not indices,
                is_in_module=not calls.isdisjoint(indices),
                is_checkpointed=is_checkpointed,
                is_recomputed=is_checkpointed and indices[0] not in engine,
                is_communication=is_gathering or (bool(indices) and indices[0] in sends),
                is_gathering=is_gathering,
                is_building=not builds.isdisjoint(indices),
            )
