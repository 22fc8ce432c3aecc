"""Set-up for the checks that `test_features.py` runs inside a job. WAY_IN says how caulk is switched on."""

import ctypes
import gc
import os
import traceback

import pytest

import caulk

WAY_IN = os.environ.get("WAY_IN")


def pytest_configure(config):
    config.addinivalue_line("markers", "only(*ways): the ways in to which a check applies")
    if WAY_IN != "pluggable":
        import torch

        # Once epochs are marked, no report is made from another thread in the middle of a check.
        caulk.epoch()
    else:
        ctypes.CDLL(caulk.library_path())  # Before torch, which is the harder order.
        import torch

        allocator = torch.cuda.memory.CUDAPluggableAllocator(
            caulk.library_path(), "caulk_malloc", "caulk_free"
        )
        torch.cuda.memory.change_current_allocator(allocator)


def pytest_runtest_setup(item):
    if any(WAY_IN not in mark.args for mark in item.iter_markers("only")):
        pytest.skip("not for this way in")


def pytest_sessionfinish():
    gc.unfreeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(call):
    """The tensors of a check that failed must not starve the checks after it."""
    report = yield
    if call.excinfo:
        traceback.clear_frames(call.excinfo.tb)
        for frame, _ in traceback.walk_tb(call.excinfo.tb):
            frame.f_locals  # noqa: B018  (Before Python 3.13 this drops the copy that pytest made.)
    return report


@pytest.fixture(autouse=True)
def clean_device():
    import simgpu
    import torch

    # Collecting torch's own objects again and again would take most of the run.
    gc.freeze()
    before = simgpu.counts()
    yield
    simgpu.set_lag(0)
    simgpu.clear_failures()
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    if torch.cuda.is_initialized():
        torch.cuda.memory._record_memory_history(None)
        torch.cuda.set_per_process_memory_fraction(1.0)
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
    assert simgpu.counts().get("bad_access") == before.get("bad_access")
