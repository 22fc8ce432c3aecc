"""Before CUDA starts. This file's name makes it run first."""

import os

import pytest
import simgpu
import torch
from dropin.on_gpu.tools import DEVICE_BYTES, MIB, block, counting, needs_torch


def test_switching_on_does_not_start_cuda():
    assert not torch.cuda.is_initialized()
    assert not torch.ones(1).is_pinned()
    assert not any(torch._C._cuda_hasPrimaryContext(device) for device in range(2))
    assert not any(name in simgpu.counts() for name in simgpu.MEMORY_CALLS)
    assert torch.cuda.memory_allocated(0) == 0
    torch.cuda.empty_cache()


def test_a_child_forked_before_cuda_starts_can_use_it():
    child = os.fork()
    if child == 0:
        try:
            os._exit(int(torch.arange(9).cuda().cpu()[-1]))
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 8


@needs_torch(9)
def test_accelerator_statistics_are_empty_at_first():
    assert torch.accelerator.memory_allocated(0) == 0


def test_a_fraction_set_before_the_first_allocation_binds():
    torch.cuda.set_per_process_memory_fraction(0.25, 0)
    with pytest.raises(torch.OutOfMemoryError):
        block(DEVICE_BYTES // 2)


def test_only_the_device_in_use_gets_a_context():
    block(MIB)
    torch.cuda.memory_stats(1)
    torch.cuda.memory_snapshot()
    torch.cuda.empty_cache()
    assert not torch._C._cuda_hasPrimaryContext(1)


@pytest.mark.only("pool", "pluggable")
def test_tensors_come_from_mapped_pages():
    with counting() as calls:
        block(64 * MIB)
    assert "cuMemMap" in calls
    assert "cuMemAlloc" not in calls


@pytest.mark.only("watch")
def test_tensors_come_from_the_native_allocator():
    with counting() as calls:
        block(64 * MIB)
    assert calls["cuMemAlloc"] == 1
    assert torch.cuda.get_allocator_backend() == "native"
