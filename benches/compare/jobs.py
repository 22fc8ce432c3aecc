"""Jobs that stand in for a user's script. Each line on standard input asks for one more sample.

This is run as a file, so that caulk sees its frames as the user's own.
"""

import ctypes
import json
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import caulk

FRAMES, DEEP_FRAMES, CALLS = 30, 250, 10_000
STEPS, BATCH = 100, 128
BLOCK_COUNTS = range(100_000, 400_001, 20_000)


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def empty() -> Iterator[float]:
    """Nanoseconds for `torch.empty` and its free."""
    import torch

    def sample(frames_to_add: int) -> float:
        if frames_to_add:
            return sample(frames_to_add - 1)
        device, make = torch.device("cuda", 0), torch.empty
        began = time.thread_time_ns()
        for _ in range(CALLS):
            make(4096, device=device)
        return (time.thread_time_ns() - began) / CALLS

    if os.environ.get("STACK_HISTORY"):
        torch.cuda.memory._record_memory_history(stacks="python", context="alloc", max_entries=CALLS)
    while True:
        yield sample(FRAMES - 4)  # The module, `main`, this function and `sample` make four.


def training() -> Iterator[float]:
    """Microseconds a step, over a whole epoch with its report."""
    import torch
    from torch import nn
    from torch.utils.data import DataLoader, TensorDataset

    torch.manual_seed(0)
    loader = DataLoader(
        TensorDataset(torch.randn(STEPS * BATCH, 128), torch.randint(10, (STEPS * BATCH,))), BATCH
    )
    model = nn.Sequential(nn.Linear(128, 512), nn.GELU(), nn.Linear(512, 10))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-5)
    while True:
        began = time.process_time()
        for inputs, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
        yield (time.process_time() - began) / STEPS * 1e6


def sums_deep_down(value: Any, frames_to_add: int = DEEP_FRAMES) -> float:
    """Nanoseconds for one."""
    if frames_to_add:
        return sums_deep_down(value, frames_to_add - 1)
    began = time.thread_time_ns()
    for _ in range(CALLS):
        value + value
    return (time.thread_time_ns() - began) / CALLS


def tiny_arrays() -> Iterator[float]:
    import numpy
    import torch  # noqa: F401  # caulk starts with it.

    while True:
        yield sums_deep_down(numpy.ones(64))


def tiny_tensors() -> Iterator[float]:
    import torch

    while True:
        yield sums_deep_down(torch.ones(4))


def bytes_per_block() -> Iterator[float]:
    """The worst over many counts of blocks, since tables grow by doubling."""
    allocate = ctypes.CDLL(caulk.library_path()).caulk_malloc
    allocate.restype, allocate.argtypes = ctypes.c_void_p, [ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p]
    allocate(512, 0, None)
    before, worst = resident_bytes(), 0.0
    for count in range(1, BLOCK_COUNTS[-1] + 1):
        if not allocate(512 * (1 + count % 16), 0, None):
            raise MemoryError(f"block {count} was refused")
        if count in BLOCK_COUNTS:
            worst = max(worst, (resident_bytes() - before) / count)
    yield worst


def thousand_epochs() -> Iterator[float]:
    """Resident bytes after each further 1,000 epochs of a healthy job."""
    import torch

    model = torch.nn.Linear(64, 64).cuda()
    while True:
        for epoch in range(1000):
            model(torch.randn(1 + epoch % 50, 64, device="cuda")).sum().backward()
            caulk.epoch()
        yield resident_bytes()


def main(name: str) -> None:
    samples = globals()[name]()
    for _ in sys.stdin:
        print(json.dumps({"sample": next(samples)}), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
