"""The memory calls that training frameworks make, with the real packages."""

from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def seen(run_job):
    env = {"SIMGPU_MEMORY": "2G", "HF_HUB_OFFLINE": "1"}
    seen = run_job(Path(__file__).with_name("jobs") / "trainers.py", gpu=True, env=env).result()
    assert seen["native_allocations"] == 0
    return seen


@pytest.mark.parametrize("framework", ["trainer", "lightning"])
def test_the_framework_trains_on_the_pool_and_reads_its_statistics(seen, framework):
    assert seen[framework]["steps"] == 8
    assert seen[framework]["allocated"] > 0


def test_accelerate_recognises_running_out_and_finds_a_batch_that_fits(seen):
    assert 1024 < seen["batch_size"] < 2048
