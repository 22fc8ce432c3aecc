"""The job cannot tell that an analysis runs, on each CPython."""

import os
import sys
from pathlib import Path

import pytest

import caulk

OTHER_PYTHONS = filter(None, os.environ.get("TEST_PYTHONS", "").split(os.pathsep))
JOB = Path(__file__).with_name("parked_job.py")
OPTIONS = {"caulk": None, "env": {"PYTHONPATH": Path(caulk.__file__).parents[1]}, "timeout": 200}

pytestmark = [pytest.mark.any_torch, pytest.mark.parametrize("python", [sys.executable, *OTHER_PYTHONS])]


def test_each_rule_of_parking_holds(run_command, python):
    job = run_command(python, JOB, **OPTIONS)
    assert len(job.result()) == JOB.read_text().count("\ndef check_") + 1
    assert [rule for rule, held in job.result().items() if held is not True] == []
    assert job.stderr == ""


def test_daemon_threads_may_be_ending_epochs_at_exit(run_command, python):
    assert [run_command(python, JOB, "exit", **OPTIONS).stderr for _ in range(10)] == [""] * 10


def test_a_daemon_thread_may_be_setting_the_threshold_at_a_fork_or_exit(run_command, python):
    job = run_command(python, JOB, "tune", **OPTIONS)
    assert (job.returncode, job.stderr) == (0, "")


def test_no_analysis_begins_once_python_has_gone(run_command, python):
    assert run_command(python, JOB, "outlive", **OPTIONS).returncode == 0


def test_the_loop_over_epochs_is_followed_without_tracing(run_command, python):
    if "t" in run_command(python, "-c", "import sys; print(sys.abiflags)").stdout:
        pytest.skip("a free-threaded build's variables are not read")
    heard = run_command(python, JOB.with_name("looping_job.py"), **OPTIONS).result()
    whole = ["many", True, "iteration", "iteration", "loop_end"]
    assert heard == dict.fromkeys(("in_local", "in_cell", "in_global", "in_bar"), whole) | {
        "in_one": ["one pass", True, "loop_end"],
        "in_stream": ["one pass", True],
        "in_none": ["many", False],
    }


@pytest.mark.soak
def test_a_child_collects_although_its_parents_analysis_is_stuck(run_command, python):
    options = OPTIONS | {"env": OPTIONS["env"] | {"CAULK_SEARCH_SECONDS": "0.01"}}
    assert run_command(python, JOB, "stuck", **options).returncode == 0
