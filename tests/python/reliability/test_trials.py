"""Driver faults, races and long jobs. The programs judge each step; these check that they did enough."""

import functools
import json

import pytest
from reliability import trials

pytestmark = pytest.mark.any_torch

KIB, MIB, TIB = 1 << 10, 1 << 20, 1 << 40
POOL_CALLS = {
    *("cuInit", "cuDevicePrimaryCtxRetain", "cuCtxPushCurrent", "cuCtxPopCurrent", "cuMemGetInfo"),
    *("cuMemAddressReserve", "cuMemAddressFree", "cuMemCreate", "cuMemRelease"),
    *("cuMemMap", "cuMemUnmap", "cuMemSetAccess", "cuStreamGetCtx", "cuMemExportToShareableHandle"),
    *("cuEventCreate", "cuEventRecord", "cuEventQuery", "cuEventSynchronize", "cuCtxRecordEvent"),
}


def sizes(names, quick, long):
    return pytest.mark.parametrize(
        names, [*quick, *(pytest.param(*each, marks=pytest.mark.soak) for each in long)]
    )


@pytest.fixture(scope="module")
def run(run_command):
    return functools.partial(trials.run, run_command, trials.build(trials.ROOT, "--locked"))


def figures(job):
    print(json.dumps(job.result()))
    return job.result()


@sizes(("steps", "most"), quick=[(12, [2])], long=[(40, [])])
def test_the_pool_survives_a_failure_of_any_driver_call(run, steps, most):
    done = figures(run("faults", 1, steps, *most))
    assert done["tried"].keys() >= POOL_CALLS
    assert most or done["cases"] == 4 * done["positions"]


@sizes(("steps", "most"), quick=[(0, [4])], long=[(12, [])])
def test_spilling_survives_one_too(run, steps, most):
    done = figures(run("faults-spilling", 1, steps, *most))
    assert done["tried"].keys() >= {"cuMemCreate", "cuMemMap", "cuMemSetAccess", "cuMemRelease"}
    assert most or done["cases"] == 4 * done["positions"]


@sizes(("steps", "most"), quick=[(12, [2])], long=[(40, [])])
def test_a_device_that_is_passed_through_survives_one_too(run, steps, most):
    done = figures(run("faults-unpooled", 1, steps, *most))
    assert done["tried"].keys() >= {"cuMemAlloc", "cuMemFree", "cuCtxSynchronize", "cuStreamGetCtx"}
    assert most or done["cases"] == 4 * done["positions"]


@sizes(("preemptions", "samples"), quick=[(3, 50)], long=[(6, 5000)])
def test_no_order_of_threads_deadlocks_or_misuses_memory(run, preemptions, samples):
    orders = figures(run("schedules", 1, preemptions, samples))
    assert sum(orders["exhaustive"].values()) > 1000
    assert set(orders["sampled"].values()) == {samples}


@sizes(
    ("trial", "seed", "steps"),
    quick=[("stress", 1, 2000), ("stress-unaliased", 1, 2000)],
    long=[("stress", 2, 100_000), ("stress-unaliased", 3, 25_000)],
)
def test_threads_streams_and_forks_leave_every_block_intact(run, trial, seed, steps):
    stress = figures(run(trial, seed, steps))
    assert all(stress["calls"].values())
    assert all(count for what, count in stress["done"].items() if what != "refused")
    assert stress["calls"]["cuMemMap"] > 1.5 * stress["calls"]["cuMemCreate"]


def test_a_refusal_does_not_set_the_loader_searching_for_torch(run):
    """A child that is forked as such a search ends crashes in its own next one."""
    job = run("stress", 1, 1000, LD_DEBUG="libs")
    assert job.result()["done"]["forks"] > 0
    assert "find library=libc.so" in job.stderr
    assert "find library=libc10.so" not in job.stderr


@sizes(("epochs", "operations", "stacks"), quick=[(100, 300_000, 0)], long=[(10_000, 100_000_000, 600_000)])
def test_ever_new_sizes_stacks_and_streams_stay_bounded(run, epochs, operations, stacks):
    job = run("soak", 1, epochs, operations, stacks, CAULK_FILE_LIMIT="256KiB")
    soak = figures(job)
    assert soak["operations"] >= operations
    assert job.stderr.count("over 160 streams") == 1
    if stacks:
        assert soak["sites"] == 131_072
        assert job.stderr.count("over 131072 distinct sites") == 1
    # The limits on sites are reached by half time, and from then on the heap stands still.
    middle, last = soak["samples"][10], soak["samples"][-1]
    assert last["heap_bytes"] < min(1.01 * middle["heap_bytes"], 256 * MIB)
    for sample in soak["samples"]:
        assert sample["address_bytes"] < 12 * TIB  # 160 streams have 70 GiB each.
        assert sample["mappings"] <= 4 * sample["reserved_bytes"] / (2 * MIB)
        assert sample["events"] < 1024  # 256 fences on each device, and the frees that are pending at once.
    assert sum(file.stat().st_size for file in job.directory.rglob("*.jsonl")) <= 256 * KIB
