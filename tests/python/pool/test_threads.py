"""The pool behind the real driver interface, audited by the simulated GPU."""

from pathlib import Path

import pytest

SCRIPT = Path(__file__).with_name("threads.py")


@pytest.fixture
def run_threads(run_job):
    def run(*failing_calls, **variables):
        env = {"SIMGPU_DEVICES": 2, "SIMGPU_LAG": 50, **variables}
        job = run_job(SCRIPT, *failing_calls, gpu=True, caulk=None, env=env)
        result = job.result()
        assert result["fault"] is None
        assert result["held"] == [0, 0]
        return job.stderr, result["counts"]

    return run


@pytest.mark.parametrize("alias", [1, 0])
def test_threads_share_pages_without_touching_each_others_bytes(run_threads, alias):
    stderr, counts = run_threads(CAULK_ALIAS=alias)
    assert stderr == ""
    assert counts["cuMemMap"] > counts["cuMemCreate"]
    assert "cuMemAlloc" not in counts


def test_a_full_device_is_waited_for_and_then_refused(run_threads):
    stderr, counts = run_threads(SIMGPU_MEMORY="256M")
    assert "CUDA out of memory. Tried to allocate" in stderr
    assert counts["cuEventSynchronize"] > 100


def test_a_device_that_cannot_map_memory_is_passed_through(run_threads):
    stderr, counts = run_threads("cuMemSetAccess")
    assert stderr.count("not pooling cuda:") == 1
    assert "cuMemSetAccess failed with CUDA_ERROR_NOT_SUPPORTED" in stderr
    assert counts["cuMemAlloc"] == counts["cuMemFree"] > 100
