"""One cause is one finding, under one id and at the right rate. Two causes are two."""

import re

import pytest
from monitor.scenarios import run_scenarios

pytestmark = pytest.mark.any_torch

MIB = 2**20
UNCAUGHT = """
    import torch
    from torch.utils.data import DataLoader

    history, model = [], torch.nn.Linear(4, 4).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(100):
        for batch in DataLoader(torch.ones(17, 4)):
            model(batch.cuda()).sum().backward()
            optimizer.step()
            history.append(torch.empty(4 << 20, dtype=torch.uint8, device="cuda"))
"""


@pytest.fixture(scope="module")
def jobs(run_job):
    return run_scenarios(run_job, "one_finding_jobs.py")


def ids(job):
    """Of each span, from the first that has a finding."""
    found = [{finding["id"] for finding in span["findings"]} for span in job.spans]
    return found[next(index for index, each in enumerate(found) if each) :]


def is_steady(job, count=1):
    first, *rest = ids(job)
    return len(first) == count and all(each == first for each in rest) and "WITHDRAWN" not in job.stderr


def rates(span):
    return {finding["holder"]: finding["bytes_per_epoch"] for finding in span["findings"]}


def test_tensors_and_their_graph_are_one_finding_with_an_entry_for_each_memory(jobs):
    job = jobs["tensors_and_graph_nodes"]
    assert is_steady(job)
    by_memory = {each["memory"]: each["bytes_per_epoch"] for each in job.findings("leak")}
    assert by_memory == pytest.approx({"host": 600 * 1024, "graph": 600 * 3 * 768}, rel=0.05)
    assert job.stderr.count("held by") == 1


def test_objects_and_the_native_memory_that_they_own_are_one_finding(jobs):
    job = jobs["objects_and_their_native_memory"]
    assert is_steady(job)
    entries = job.spans[-1]["findings"]
    assert {each["holder"] for each in entries} == {"pictures[*]"}
    assert sum(each["bytes_per_epoch"] for each in entries) == pytest.approx(4 * (2 * MIB + 200_000), rel=0.2)
    assert job.stderr.count("held by") == 1


@pytest.mark.parametrize(("name", "large"), [("two_leaks", 6), ("two_leaks_through_one_helper", 4)])
def test_two_leaks_are_two_findings_with_their_own_rates(jobs, name, large):
    assert is_steady(jobs[name], count=2)
    for span in jobs[name].spans[3:]:
        assert rates(span) == {"small[*]": 2 * MIB, "large[*]": large * MIB}


def test_each_window_has_the_rate_for_its_own_length(jobs):
    job = jobs["two_leaks_in_windows"]
    assert is_steady(job, count=2)
    assert job.spans[-1]["steps"] != job.spans[-2]["steps"]
    for span in job.spans[-3:]:
        each = {"small[*]": span["steps"] * MIB / 16, "large[*]": span["steps"] * MIB / 4}
        assert rates(span) == pytest.approx(each, rel=0.05)


def test_a_larger_native_leak_is_not_put_down_to_a_list_of_tensors(jobs):
    findings = jobs["tensors_beside_a_native_leak"].spans[-1]["findings"]
    assert {each["memory"]: each["holder"] for each in findings} == {
        "host": "history[*]",
        "unexplained": None,
    }
    assert len({each["id"] for each in findings}) == 2


def test_the_id_stays_when_the_holder_is_found_and_the_holder_when_a_search_is_cut_short(jobs):
    job = jobs["holder_found_late"]
    assert is_steady(job)
    holders = [finding["holder"] for span in job.spans for finding in span["findings"]]
    assert holders == [None] + ["history[*]"] * 5


def test_garbage_is_no_leak_when_a_search_is_cut_short(jobs):
    verdicts = {
        finding["verdict"] for span in jobs["garbage_found_late"].spans for finding in span["findings"]
    }
    assert "filling" in verdicts and verdicts <= {"filling", "garbage"}


def test_a_leak_stands_through_an_epoch_without_a_rise(jobs):
    job = jobs["pause"]
    assert is_steady(job)
    assert [span["findings"][0]["bytes"] // MIB for span in job.spans[3:9]] == [8, 10, 10, 12, 14, 16]


def test_a_leak_is_withdrawn_at_the_second_epoch_without_a_rise(jobs):
    job = jobs["stop"]
    assert [span["epoch"] for span in job.spans if span["findings"]] == [3, 4, 5]
    assert job.spans[6]["withdrawn"] == list(ids(job)[0])
    assert job.stderr.count("WITHDRAWN") == 1


def test_a_leak_that_ends_the_job_is_told_once_at_the_rate_of_a_whole_epoch(run_job, run_command):
    job = run_job(UNCAUGHT, gpu=True, env={"SIMGPU_MEMORY": "256M"}, check=False)
    assert len({each["id"] for record in job.records() for each in record["findings"]}) == 1
    assert rates(job.records("epoch")[-1]) == pytest.approx({"history[*]": 68 * MIB}, rel=0.1)
    report = run_command("python", "-m", "caulk", "report", caulk=None, directory=job.directory)
    for output in (job.stderr, report.stdout):
        assert len(re.findall(r"held by +history\[\*\]\n", output)) == 1
