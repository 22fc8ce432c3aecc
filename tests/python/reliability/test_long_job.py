"""A real torch job on the simulated GPU, with the Python package reporting, and a driver that fails."""

import json
from pathlib import Path

import pytest
from reliability.memcheck import OURS, VALGRIND, errors

pytestmark = pytest.mark.any_torch

JOB = Path(__file__).with_name("jobs") / "long_job.py"
FILE_LIMIT = 256 << 10


def check_survival(result):
    assert result["is_intact"]
    assert result["lost"] == 0
    assert result["errors"]
    assert all("failed with an unknown error (54321)" in error for error in result["errors"])


def test_torch_gets_a_drivers_error_and_goes_on(run_job):
    job = run_job(JOB, 100, gpu=True)
    check_survival(job.result())
    assert len(job.records("epoch")) >= 100


@pytest.mark.soak
def test_ten_thousand_epochs_leave_the_process_and_its_report_bounded(run_job):
    job = run_job(JOB, 10_000, gpu=True, env={"CAULK_FILE_LIMIT": FILE_LIMIT}, timeout=7200)
    print(json.dumps(job.result()))
    check_survival(job.result())
    assert max(record["epoch"] for record in job.records("epoch")) >= 9999
    assert sum(file.stat().st_size for file in job.directory.rglob("*.jsonl")) <= FILE_LIMIT
    assert job.stderr.count("CAULK_FILE_LIMIT") == 1
    middle, last = job.result()["samples"][4], job.result()["samples"][-1]
    assert last["objects"] - middle["objects"] < 2500
    # Each epoch's new file adds sites, which are kept up to their limit.
    assert last["heap_bytes"] - middle["heap_bytes"] < 5000 * 4000


@pytest.mark.soak
def test_endless_new_code_folds_into_its_line_and_then_into_none(run_job):
    job = run_job(JOB.with_name("endless_sites.py"), caulk=None)
    print(json.dumps(stages := job.result()))
    assert [stage["blamed"] for stage in stages.values()] == ["allocate", None, None, "allocate"]
    assert stages["new stacks"]["frames"] == 1
    assert stages["more new lines"]["heap_bytes"] < 1.01 * stages["new lines"]["heap_bytes"]
    assert job.stderr.count("over 65536 distinct stacks") == job.stderr.count("over 131072 distinct") == 1


def is_the_interpreters(report):
    """valgrind takes CPython 3.11's pointers to small integers for uninitialised, in any Python code."""
    first_of_ours = next(line for line in report.splitlines() if OURS.search(line))
    return "uninitialised" in report and "Analyser::run" in first_of_ours and "_PyEval_EvalFrame" in report


@pytest.mark.soak
def test_the_hooks_in_torch_misuse_no_memory(run_command):
    env = {"PYTHONMALLOC": "malloc", "SIMGPU_MEMORY": "1G", "SIMGPU_ADDRESSES": "48G"}
    job = run_command(*VALGRIND, "python", JOB, 20, gpu=True, env=env, timeout=7200)
    assert [each for each in errors(job) if not is_the_interpreters(each)] == []
    assert job.result()["is_intact"]
