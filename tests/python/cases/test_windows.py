"""Verdicts in jobs with no epochs, where windows differ in length and a search sees only a sample."""

import json
from pathlib import Path

import pytest

pytestmark = [pytest.mark.any_torch, pytest.mark.slow]

HERE = Path(__file__).parent
SCRIPTS = ["windows_cache", "windows_one_call", "windows_garbage"]


@pytest.fixture(scope="module")
def findings(run_job):
    """`findings(name)` gives those of every window."""
    runs = [f"{HERE / 'scripts' / name}.py:0" for name in SCRIPTS]
    job = run_job(HERE / "runner.py", "cpu", *runs, caulk=None)

    def of(name):
        (file,) = (job.directory / f"{name}-0").rglob("*.jsonl")
        records = [json.loads(line) for line in file.read_text().splitlines()]
        return [each for record in records if record["kind"] == "epoch" for each in record["findings"]]

    return of


def test_a_cache_slows_only_if_it_gains_less_for_the_same_work(findings):
    verdicts = {(each["holder"], each["verdict"]) for each in findings("windows_cache")}
    assert verdicts == {("by_ratio[*]", "leak"), ("by_length[*]", "filling")}


def test_a_librarys_list_of_results_is_filling(findings):
    found = {(each["verdict"], each["holder"], each["summary"]) for each in findings("windows_one_call")}
    assert found == {("filling", "encode() -> results[*]", "kept until encode() returns")}


def test_garbage_that_has_grown_old_is_no_leak(findings):
    verdicts = {each["verdict"] for each in findings("windows_garbage")}
    assert verdicts and verdicts <= {"filling", "garbage"}
