"""Installing at odd moments, and failing closed. Each fallback says why in one line, and the job goes on."""

import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

JOBS = Path(__file__).with_name("jobs")
POOLED, NATIVE = ["cuMemMap"], ["cuMemAlloc"]


@pytest.fixture(scope="module")
def situation(run_job, tmp_path_factory):
    other = tmp_path_factory.mktemp("other") / "libother.so"
    subprocess.run(["gcc", "-shared", "-fPIC", JOBS / "other_allocator.c", "-o", other], check=True)
    outcomes = run_job(
        JOBS / "situations.py", other, gpu=True, caulk=None, env={"SIMGPU_MEMORY": "2G"}
    ).result()

    def outcome(name):
        found = SimpleNamespace(**outcomes[name])
        assert found.status == 0, found.stderr
        found.epochs = [record for record in found.records if record["kind"] == "epoch"]
        found.modes = [record["mode"] for record in found.epochs]
        said = [line for line in found.stderr.splitlines() if line.startswith("caulk")]
        found.notices = [line for line in said if "epoch" not in line]
        return found

    return outcome


def test_install_before_cuda_pools_quietly_and_only_once(situation):
    outcome = situation("before_cuda")
    assert outcome.result == ["pool", "pool", False, POOLED]
    assert (outcome.notices, outcome.modes) == ([], ["pool"] * 2)


def test_install_after_cuda_watches_says_so_and_counts_earlier_tensors(situation):
    outcome = situation("after_cuda")
    mode, live, reserved = outcome.result
    (notice,), (epoch,) = outcome.notices, outcome.epochs
    assert mode == epoch["mode"] == "watch"
    assert all(words in notice for words in ("watch mode", "CUDA has already started", "CAULK=1"))
    assert (epoch["usage"]["cuda:0"]["live"], epoch["usage"]["cuda:0"]["reserved"]) == (live, reserved)


def test_install_obeys_a_request_to_watch(situation):
    outcome = situation("asked_to_watch")
    assert outcome.result == ["watch", NATIVE]
    assert (outcome.notices, outcome.modes) == ([], ["watch"] * 2)


def test_the_two_function_call_pools_and_can_mark_epochs(situation):
    outcome = situation("two_functions_only")
    assert (outcome.result, outcome.modes) == (POOLED, ["pool"] * 2)


def test_the_two_function_call_is_harmless_when_caulk_is_already_on(situation):
    calls, peak, segments = situation("two_functions_after_install").result
    assert (calls, peak) == (POOLED, 16 << 20)
    assert segments > 0


def test_an_unknown_torch_is_watched(situation):
    outcome = situation("unknown_torch")
    (notice,) = outcome.notices
    assert outcome.result == ["watch", NATIVE]
    assert "watch mode" in notice and "cacheInfo has moved" in notice
    assert outcome.epochs[-1]["usage"]["cuda:0"]["live"] == 16 << 20


def test_an_unknown_torch_refuses_the_two_function_call(situation):
    error = situation("unknown_torch_with_two_functions").result
    assert "cacheInfo has moved" in error and "CAULK=watch" in error


def test_an_unknown_python_is_pooled_without_sites(situation):
    outcome = situation("unknown_python")
    (notice,) = outcome.notices
    assert outcome.result == ["pool", POOLED]
    assert "Python 3.99" in notice and "no lines" in notice


def test_a_device_without_mapped_memory_is_passed_through(situation):
    outcome = situation("no_mapped_memory")
    *facts, error = outcome.result
    (notice,) = outcome.notices
    assert facts == ["pool", True, True]
    assert "not pooling cuda:0" in notice and "cuMemSetAccess" in notice
    assert error.startswith("OutOfMemoryError: CUDA out of memory. Tried to allocate 1024.00 GiB")
    assert outcome.epochs[-1]["usage"]["cuda:0"]["live"] == 16 << 20


def test_a_driver_fault_raises_and_the_next_allocation_works(situation):
    first, second = situation("driver_fault").result
    assert first.startswith("RuntimeError") and "cuMemMap" in first
    assert second is None


def test_another_pluggable_allocator_is_left_in_place(situation):
    first, later = situation("another_allocator_first"), situation("another_allocator_later")
    assert (first.result, later.result) == ("host", NATIVE)
    for (notice,) in (first.notices, later.notices):
        assert "another" in notice and "host memory only" in notice


def test_switching_caching_off_is_respected(situation):
    outcome = situation("caching_switched_off")
    (notice,) = outcome.notices
    assert outcome.result == "host"
    assert "PYTORCH_NO_CUDA_MEMORY_CACHING" in notice


def test_options_that_no_longer_apply_are_named(situation):
    outcome = situation("configured")
    (notice,) = outcome.notices
    assert outcome.result == ["pool", POOLED]
    assert "max_split_size_mb in PYTORCH_CUDA_ALLOC_CONF" in notice and "pinned" not in notice


def test_a_configured_memory_fraction_binds_the_pool(situation):
    outcome = situation("configured_fraction")
    if outcome.result is None:
        pytest.skip("the option needs torch 2.10")
    assert outcome.result[0] == 0.25
    assert "512.00 MiB allowed" in outcome.result[1]


def test_bad_settings_are_named_with_their_remedy(situation):
    outcome = situation("bad_settings")
    assert outcome.result == ["pool", POOLED]
    assert sorted(outcome.notices) == [
        'caulk: CAULK_LOG="loud" is not a level; set it to info, debug or 0.',
        'caulk: CAULK_SITES="maybe" is not a switch; set it to 1 or 0. Using 1.',
    ]


def test_the_log_shows_the_librarys_decisions(situation):
    assert "PyTorch has started CUDA on the pool" in situation("logging").stderr


def test_tensors_can_be_freed_and_made_after_our_exit_handler(situation):
    outcome = situation("frees_at_exit")
    assert outcome.stderr.splitlines()[-1] == "freed"


def test_an_nccl_group_is_not_stopped_by_the_allocator(situation):
    error, calls = situation("nccl_group").result
    assert "Allocator" not in (error or "")
    assert "cuMemMap" in calls


def test_another_backend_is_named_and_left_in_place(run_job):
    script = "import torch, caulk; print(caulk.install(), torch.cuda.get_allocator_backend())"
    job = run_job(script, gpu=True, env={"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"})
    assert job.stdout.split() == ["host", "cudaMallocAsync"]
    assert "backend:cudaMallocAsync is set in PYTORCH_CUDA_ALLOC_CONF; remove it" in job.stderr
