"""SIGTERM is told from a kill, and the job takes it as it would without caulk."""

import json
import re
import signal
import subprocess
from pathlib import Path

import pytest

from caulk._cli import main

pytestmark = pytest.mark.any_torch


@pytest.fixture(scope="module")
def job(run_job):
    return run_job(Path(__file__).with_name("endings.py"), env={"CAULK_DIR": "runs/today"})


@pytest.fixture
def report(job, capsys):
    def run(name, *options):
        [file] = job.directory.glob(f"runs/today/*-{job.result()[name][0]}.jsonl")
        assert main(["report", str(file), *options]) == 0
        output = capsys.readouterr()
        assert output.err == ""
        return output.out

    return run


@pytest.mark.parametrize(
    ("name", "code", "ending"),
    [
        ("plain", -signal.SIGTERM, "terminated"),
        ("killed", -signal.SIGKILL, "killed"),
        ("in_its_first_epoch", -signal.SIGTERM, "terminated"),
        ("twice_while_it_keeps_the_gil_and_every_descriptor", -signal.SIGTERM, "terminated"),
        ("with_a_disk_that_refuses", -signal.SIGTERM, "killed"),
        ("after_a_trainer_put_the_default_back", -signal.SIGTERM, "terminated"),
        ("whose_handler_sends_it_again", -signal.SIGTERM, "terminated"),
        ("whose_watchdog_has_a_second_way_out", -signal.SIGTERM, "terminated"),
        ("after_a_child_in_its_memory_was_terminated", -signal.SIGTERM, "terminated"),
        ("with_a_later_handler_that_passes_it_on", -signal.SIGTERM, "terminated"),
        ("with_a_library_that_replaces_only_the_default", -signal.SIGTERM, "terminated"),
        ("in_a_wait_that_only_death_ends", -signal.SIGTERM, "terminated"),
        ("with_a_handler", 0, "finished"),
        ("with_a_later_handler", 0, "finished"),
        ("that_ignores_it", 0, "finished"),
        ("that_waits_for_it", 0, "finished"),
        ("whose_child_is_terminated", 0, "finished"),
    ],
)
def test_how_it_ended(job, report, name, code, ending):
    pid, actual = job.result()[name]
    assert actual == code, job.stderr
    assert [each["ending"] for each in json.loads(report(name, "--json"))["processes"]] == [ending]
    signals = [record["signal"] for record in job.records("signal") if record["pid"] == pid]
    assert signals == ["SIGTERM"] * (ending == "terminated")


def test_a_terminated_job_keeps_its_findings_and_their_forecast_is_one_time(job, report):
    said = report("plain")
    assert "It was ended by SIGTERM after 5 epochs" in said
    [forecast] = re.findall("RAM is full in about (.*)", said)
    assert re.fullmatch(r"[\d,]+ (second|minute|hour|day)s? \([\d,]+ epochs\)", forecast)
    *epochs, last = (record for record in job.records() if record["pid"] == job.result()["plain"][0])
    assert last["findings"] == epochs[-1]["findings"] != []
    assert last["time"] >= epochs[-1]["time"]
    [leak], seconds = last["findings"], sum(record["seconds"] for record in epochs[1:]) / 4
    assert leak["seconds_left"] == pytest.approx(leak["epochs_left"] * seconds, rel=0.5)


def test_a_process_that_only_launched_others_wrote_nothing(job):
    assert {record["pid"] for record in job.records()} == {pid for pid, _ in job.result().values()}


def test_git_ignores_the_folder_that_caulk_made_and_nothing_else(job, program):
    git = [program("git"), "-C", job.directory]
    (job.directory / "runs/notes.txt").touch()
    subprocess.run([*git, "init", "--quiet"], check=True)
    assert subprocess.check_output([*git, "status", "--porcelain", "-uall"]) == b"?? runs/notes.txt\n"
