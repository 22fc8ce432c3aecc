"""What the checks share."""

import contextlib
import sys

import pytest
import simgpu
import torch

MIB = 1 << 20
DEVICE_BYTES = 2048 * MIB


def block(size, device="cuda"):
    return torch.empty(size, dtype=torch.uint8, device=device)


def needs_torch(minor):
    return pytest.mark.skipif(torch.__version__ < f"2.{minor}", reason=f"needs torch 2.{minor}")


def this_line():
    return sys._getframe(1).f_lineno


@contextlib.contextmanager
def counting():
    """Yields a dictionary that, after the block, holds the driver calls made inside it."""
    before, made = simgpu.counts(), {}
    yield made
    made.update(
        {name: n - before.get(name, 0) for name, n in simgpu.counts().items() if n != before.get(name, 0)}
    )


@contextlib.contextmanager
def capturing(graph, stream=None, **options):
    """Captures without the `empty_cache` that `torch.cuda.graph` does first, and checks that none broke."""
    with counting() as calls, torch.cuda.stream(stream or torch.cuda.Stream()):
        graph.capture_begin(**options)
        try:
            yield
        finally:
            graph.capture_end()
    assert "capture_violation" not in calls


def overlap(first, second):
    """Whether two (address, size) pairs share an address."""
    return first[0] < second[0] + second[1] and second[0] < first[0] + first[1]


def extent(tensor):
    return tensor.data_ptr(), tensor.nbytes
