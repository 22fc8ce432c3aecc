"""Python stacks, read without the GIL. `TEST_PYTHONS` lists more interpreters to try."""

import os
import sys
from pathlib import Path

import pytest
from attribution.marks import JOBS

import caulk

JOB = JOBS / "stacks.py"
PYTHONS = [sys.executable, *filter(None, os.environ.get("TEST_PYTHONS", "").split(os.pathsep))]

START = """
import json, sys
from caulk import _attribution
from caulk._native import ledger
{disguise}
_attribution.start()
print(json.dumps(len(ledger.current_site().frames)))
"""


@pytest.fixture(scope="module", params=PYTHONS)
def job(request, run_command):
    package_parent = Path(caulk.__file__).parents[1]
    env = {} if request.param == sys.executable else {"PYTHONPATH": package_parent}
    return run_command(request.param, JOB, caulk=None, env=env)


def test_every_kind_of_frame_matches_the_interpreters_own(job):
    assert job.result()["refusal"] is None
    assert [shape for shape, matched in job.result()["shapes"].items() if not matched] == []


def test_code_at_a_reused_address_gets_its_own_lines(job):
    assert job.result()["short_lived"] == [True] * 300


def test_compiling_the_same_code_again_adds_no_site(job):
    assert job.result()["recompiled_sites"] == 1


def test_stacks_match_while_other_threads_compile_and_collect(job):
    assert job.result()["under_load"] == [True] * 1200


def test_a_deep_stack_is_cut_and_that_is_said_once(job):
    assert job.result()["deep"] == {"frames": 256, "truncated": True}
    assert job.stderr.count("over 256 frames deep") == 1


def test_a_forked_child_captures_stacks(job):
    assert job.result()["forks"] == [0] * 10


def test_capture_stops_before_the_interpreter_does(job):
    assert job.result()["after_exit"] == 0


def test_an_unknown_python_has_no_sites_and_says_why(run_job):
    job = run_job(START.format(disguise="sys.hexversion = 0x03630000"), caulk=None)
    assert job.result() == 0
    assert "caulk: the frames of Python 3.99 are unknown" in job.stderr


@pytest.mark.parametrize("minor", [minor for minor in range(10, 15) if minor != sys.version_info.minor])
def test_a_wrong_layout_is_noticed_without_a_crash(run_job, minor):
    job = run_job(START.format(disguise=f"sys.hexversion = 3 << 24 | {minor} << 16"), caulk=None)
    assert job.result() == 0
    assert f"not laid out as in CPython 3.{minor}; allocations will have no lines" in job.stderr


def test_sites_can_be_switched_off_quietly(run_job):
    job = run_job(START.format(disguise=""), caulk=None, env={"CAULK_SITES": "0"})
    assert job.result() == 0
    assert "no lines" not in job.stderr
