import re
from pathlib import Path

import pytest
from monitor.scenarios import run_scenarios

pytestmark = pytest.mark.any_torch

MIB = 2**20
JOBS = Path(__file__).with_name("report_jobs.py")


@pytest.fixture(scope="module")
def jobs(run_job):
    return run_scenarios(run_job, JOBS.name)


def source(place):
    return JOBS.read_text().splitlines()[place["line"] - 1].strip()


def verdicts(job):
    assert job.result != "the job failed", job.stderr
    return [[finding["verdict"] for finding in span["findings"]] for span in job.spans]


def test_a_leak_is_printed_in_full_once_and_then_as_one_line(jobs):
    job = jobs["leak_in_a_local"]
    assert verdicts(job) == [[]] * 3 + [["leak"]] * 4
    assert job.stderr.count("held by    history") == 1
    assert len(re.findall(r"^LEAK +CPU tensors \+3.00 MiB/epoch: history", job.stderr, re.MULTILINE)) == 3


def test_a_leak_comes_with_the_epochs_until_memory_is_full(jobs):
    job = jobs["leak_in_a_local"]
    assert job.findings("leak")[0]["epochs_left"] > 10
    assert "at this rate RAM is full in about" in job.stderr


def test_the_last_epoch_shows_what_stood_before_the_locals_died(jobs):
    job = jobs["leak_in_a_local"]
    (before,), (last,) = job.findings("leak", -2), job.findings("leak", -1)
    assert job.spans[-1]["final"]
    assert [last[key] for key in ("id", "holder", "fix")] == [before[key] for key in ("id", "holder", "fix")]
    assert job.spans[-1]["usage"]["host"]["live"] >= 21 * MIB
    assert [finding["id"] for finding in job.of_kind("exit")[0]["findings"]] == [last["id"]]


def test_the_last_epoch_can_be_the_third_that_grows(jobs):
    job = jobs["leak_shown_by_the_last_epoch"]
    assert verdicts(job) == [[], [], [], ["leak"]]
    assert "SURVIVORS" in job.findings("leak")[0]["holder"]


def test_the_last_epoch_is_measured_and_searched_before_the_locals_die(jobs):
    job = jobs["local_leak_shown_by_the_last_epoch"]
    assert verdicts(job) == [[], [], [], ["leak"]]
    assert job.findings("leak")[0]["holder"] == "history[*]"
    assert job.spans[-1]["usage"]["host"]["live"] // MIB == 8


def test_a_leak_that_the_last_epoch_has_no_turn_to_add_to_still_stands(jobs):
    (leak,) = jobs["leak_as_each_epoch_begins"].findings("leak")
    assert leak["bytes_per_epoch"] == 2 * MIB


def test_a_leak_that_ends_is_withdrawn(jobs):
    job = jobs["leak_that_ends"]
    assert verdicts(job)[-1] == []
    withdrawn = [each for span in job.spans for each in span["withdrawn"]]
    assert withdrawn == [job.findings("leak", 4)[0]["id"]]
    assert job.stderr.count("WITHDRAWN  leak, history") == 1


def test_windows_within_a_first_epoch_call_nothing_a_leak(jobs):
    job = jobs["long_first_epoch_with_a_list_cleared_each_epoch"]
    windows = [span for span in job.spans if span["epoch_source"] == "steps"]
    epochs = job.spans[len(windows) :]
    assert "filling" in [finding["verdict"] for finding in windows[-1]["findings"]]
    assert not any("leak" in each for each in verdicts(job))
    assert [(span["epoch"], span["steps"]) for span in epochs] == [(0, 200), (1, 200), (2, 200)]
    assert [span["usage"]["host"]["peak"] > 100 * MIB for span in epochs] == [True, False, False]


def test_tiny_epochs_share_records_and_keep_their_numbers_and_rates(jobs):
    job = jobs["tiny_epochs"]
    numbers = [span["epoch"] for span in job.spans]
    assert (numbers[:100], numbers[-1]) == (list(range(100)), 399)
    assert len(numbers) < 400
    assert job.findings("leak")[0]["bytes_per_epoch"] == pytest.approx(MIB / 4, rel=0.05)


def test_windows_find_a_leak_before_the_job_ends(jobs):
    job = jobs["leak_without_epochs"]
    (leak,) = job.findings("leak", -2)
    assert leak["holder"].startswith("history")
    assert leak["bytes_per_epoch"] == pytest.approx(job.spans[-2]["steps"] * MIB / 8, rel=0.05)
    assert "MiB/window" in job.stderr


def test_the_first_steps_of_a_job_raise_no_alarm(jobs):
    assert not any({"leak", "growing"} & set(each) for each in verdicts(jobs["warm_up_without_epochs"]))


def test_the_results_of_one_pass_are_a_leak_only_if_they_keep_graphs(jobs):
    assert verdicts(jobs["predictions_gathered"])[-1] == ["filling"]
    assert "LEAK" not in jobs["predictions_gathered"].stderr
    assert "predictions" in jobs["predictions_gathered_with_their_graphs"].findings("leak")[0]["holder"]


def test_healthy_workers_are_measured_and_not_blamed(jobs):
    job = jobs["healthy_workers"]
    assert not any(verdicts(job))
    process = job.spans[1]["process"]
    assert len(process["workers"]) == 2
    assert 0 < process["workers_private"] < sum(worker["resident"] for worker in process["workers"]) / 4


def test_pages_that_workers_copy_are_put_down_to_what_they_read(jobs):
    (leak,) = jobs["workers_copy_pages"].findings("leak")
    assert (leak["memory"], leak["holder"]) == ("workers", "report_jobs.TABLE")
    assert source(leak["fix"]).startswith("TABLE = {index")


def test_growth_inside_workers_is_named_by_its_third_epoch(jobs):
    (leak,) = jobs["workers_fill_a_cache"].findings("leak", 3)
    assert leak["memory"] == "workers"
    assert "decoded" in leak["holder"]
    assert leak["bytes_per_epoch"] == pytest.approx(640 * 8192, rel=0.3)
    assert source(leak["fix"]).startswith("self.decoded[index] =")


@pytest.mark.parametrize("name", ["workers_each_load_the_data", "passing_workers_each_load_the_data"])
def test_a_dataset_in_every_worker_is_explained_and_is_no_leak(jobs, name):
    assert verdicts(jobs[name])[-1] == ["held"]
    (held,) = jobs[name].findings("held")
    assert "atlas" in held["holder"]
    assert held["bytes"] == pytest.approx(3 * 80 * MIB, rel=0.05)


def test_native_growth_is_unexplained_and_in_time_a_leak(jobs):
    job = jobs["native_leak"]
    assert job.findings("filling", 3), "at first it may be a library's cache"
    assert job.findings("growing", 5)[0]["memory"] == "unexplained"
    (leak,) = job.findings("leak")
    assert leak["bytes_per_epoch"] == pytest.approx(16 * MIB, rel=0.2)
    assert (leak["memory"], leak["holder"], leak["fix"]) == ("unexplained", None, None)


def test_heap_fragmentation_is_named_as_such(jobs):
    (finding,) = jobs["fragmentation"].spans[-1]["findings"]
    assert (finding["verdict"], finding["summary"]) == ("growing", "heap fragmentation")


def test_an_array_that_is_touched_gradually_is_no_leak(jobs):
    assert verdicts(jobs["array_touched_gradually"])[-1] == ["filling"]


def test_a_fault_switches_reporting_off_and_the_job_goes_on(jobs):
    job = jobs["fault_in_reporting"]
    assert job.result == "finished"
    assert job.stderr.count("reporting is off after an internal error") == 1
    assert [record["epoch"] for record in job.records] == [0, 1]


def test_compiled_code_neither_sees_nor_compiles_the_hooks(jobs):
    job = jobs["compiled"]
    assert (job.result["ours"], job.result["warned"]) == ([], [])
    assert job.result["graphs"][1] == job.result["graphs"][-1] > 0
    assert [(span["epoch_source"], span["epoch"]) for span in job.spans] == [
        ("dataloader", n) for n in range(4)
    ]
