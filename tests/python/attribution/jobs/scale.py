"""Runs many epochs over many sites, and measures the C heap, which is where the library's memory is."""

import ctypes
import json

import torch

from caulk._native import ledger

SITES, BLOCKS, EPOCHS = 200, 100_000, 10_000


class HeapFigures(ctypes.Structure):
    _fields_ = [("figures", ctypes.c_size_t * 10)]


def heap():
    read = ctypes.CDLL(None).mallinfo2
    read.restype = HeapFigures
    figures = read().figures
    return figures[4] + figures[7]  # Mapped on their own, and in use within arenas.


def bytes_per_block():
    before = heap()
    blocks = [torch.UntypedStorage(64) for _ in range(BLOCKS)]
    return (heap() - before) / len(blocks)


def run_epochs(count):
    for epoch in range(count):
        # New code, of a kind that has been seen before, as a notebook or a compiler makes it.
        source = "\n" * (epoch % SITES) + f"kept[{epoch % SITES}] = torch.empty({1000 + epoch % 997})"
        exec(compile(source, "cell.py", "exec"))
        ledger.close_epoch()
    return heap() - ledger.live_bytes()["host"]


kept = {}
plain = bytes_per_block()
ledger.start_attribution()
watched = bytes_per_block()
warm, late = (run_epochs(count) for count in (2000, EPOCHS))
print(json.dumps({"per_block": watched - plain, "growth": late - warm}))
