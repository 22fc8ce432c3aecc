"""With `CAULK_SPILL` a job outlives a full GPU, which is simulated."""

import json
import re
from pathlib import Path

import pytest

pytestmark = [pytest.mark.any_torch, pytest.mark.slow]

MIB = 1 << 20
ENOUGH = {"CAULK_SPILL": "1GiB"}
JOBS = {
    "rare_batch": (["rare_batch"], ENOUGH),
    "rare_batch_unspilled": (["rare_batch"], {}),
    "leak": (["leak", 16, 4], ENOUGH),
    "leak_in_one_epoch": (["leak", 1, 64], ENOUGH),
    "leak_past_the_cap": (["leak", 16, 4], {"CAULK_SPILL": "64MiB"}),
    "fitting": (["one_block", 250], ENOUGH),
    "larger_than_the_gpu": (["one_block", 320], {"CAULK_SPILL": " 64 mb"}),
    "past_the_cap": (["one_block", 320], {"CAULK_SPILL": "32M"}),
    "past_the_host_limit": (["under_a_host_limit", 320], ENOUGH),
    "off": (["one_block", 320], {}),
    "off_with_a_full_host": (["under_a_host_limit", 320], {}),
    "off_beyond_any_host": (["beyond_any_host"], {}),
    "beyond_any_host": (["beyond_any_host"], ENOUGH),
    "a_switch": (["one_block", 320], {"CAULK_SPILL": "1"}),
}


def run(run_job, jobs, **env):
    env |= {"SIMGPU_MEMORY": "256M", "SIMGPU_LAG": 10}
    job = run_job(Path(__file__).with_name("jobs.py"), json.dumps(jobs), gpu=True, caulk=None, env=env)
    return job.result() | {"job": job}


@pytest.fixture(scope="module")
def jobs(run_job):
    return run(run_job, JOBS)


def test_a_rare_batch_spills_in_its_own_step_only(jobs):
    assert "OutOfMemoryError" in jobs["rare_batch_unspilled"]["stderr"]
    job = jobs["rare_batch"]
    assert job.get("steps") == [False] * 3 + [True] + [False] * 4, job["stderr"]
    assert (job["spilled"], job["host"]) == (0, 0)
    assert job["stderr"].count("to host memory") == 1
    assert "[8192, 512]" in job["stderr"], "it still says which step was too large"


@pytest.mark.parametrize("name", ["leak", "leak_in_one_epoch"])
def test_a_leak_of_twice_the_gpu_goes_to_the_host_and_training_stays(jobs, name):
    job = jobs[name]
    assert (job.get("slow_steps"), job.get("is_intact")) == (0, True), job["stderr"]
    assert job["shares"] == sorted(job["shares"]) and set(job["shares"]) == {0, 1}
    assert job["spilled"] == sum(job["shares"]) * 8 * MIB > 256 * MIB
    assert job["stderr"].count("WARNING") == job["stderr"].count("to host memory") == 1


def test_a_spilled_leak_is_still_reported(jobs):
    (file,) = jobs["job"].directory.glob("leak/*/*.jsonl")
    *_, last = (each for each in map(json.loads, file.open()) if each["kind"] == "epoch")
    (finding,) = last["findings"]
    assert (finding["verdict"], finding["holder"], finding["bytes_per_epoch"]) == (
        "leak",
        "history[*]",
        32 * MIB,
    )
    assert finding["epochs_left"] > 10, "the forecast counts the cap"
    assert last["usage"]["cuda:0"]["spilled"] == jobs["leak"]["spilled"]


def test_only_what_does_not_fit_is_spilled(jobs):
    assert jobs["fitting"]["share"] == 0 and "host memory" not in jobs["fitting"]["stderr"]
    job = jobs["larger_than_the_gpu"]
    assert (job["share"], job["spilled"], job["is_intact"], job["host"]) == (0.2, 64 * MIB, True, 0)


@pytest.mark.parametrize(
    ("name", "cause"),
    [("past_the_cap", "its cap of 32.00 MiB is reached"), ("past_the_host_limit", "the host's memory")],
)
def test_where_it_cannot_spill_the_usual_error_says_why_and_the_job_can_go_on(jobs, name, cause):
    job = jobs[name]
    assert job["error"].startswith("CUDA out of memory. Tried to allocate 320.00 MiB.")
    assert f"CAULK_SPILL could not save the job: {cause}" in job["error"]
    assert (job["host"], job["reserved"], job["after"]) == (0, 0, 0)


def test_a_leak_that_passes_the_cap_is_named_in_the_error(jobs):
    error = jobs["leak_past_the_cap"]["stderr"].partition("OutOfMemoryError")[2]
    assert "held by history[*]" in error and "its cap of 64.00 MiB is reached" in error
    assert "its cap of 1024.00 MiB is reached" in jobs["beyond_any_host"]["error"]


def test_a_driver_that_refuses_host_pages_is_named_and_nothing_is_promised(run_job):
    jobs = run(run_job, {name: JOBS[name] for name in ("larger_than_the_gpu", "off")}, SIMGPU_HOST_MEMORY=0)
    assert re.search("the driver refused host pages.*SYS_NICE", jobs["larger_than_the_gpu"]["error"])
    assert "CAULK_SPILL" not in jobs["off"]["error"]


def test_an_error_says_when_spilling_would_have_saved_the_job(jobs):
    assert "With CAULK_SPILL=1GiB the job would have gone on" in jobs["off"]["error"]
    assert jobs["off"]["host"] == 0
    assert "With CAULK_SPILL=1GiB" in jobs["rare_batch_unspilled"]["stderr"]
    for name in ("off_with_a_full_host", "off_beyond_any_host"):
        assert "CAULK_SPILL" not in jobs[name]["error"]


def test_a_value_that_is_no_size_is_named(jobs):
    assert 'CAULK_SPILL="1" is not a size' in jobs["a_switch"]["stderr"] and "error" in jobs["a_switch"]


def test_the_selftests_tasks_are_rehearsed(run_job):
    source = """
        import json
        from caulk._selftest import child

        print(json.dumps([child.run(f"spilling.{task}", "spilling") for task in ("host_pages", "training")]))
    """
    results = run_job(source, gpu=True, env={"CAULK_SPILL": "4GiB"}).result()
    assert all("figures" in each for each in results), results
