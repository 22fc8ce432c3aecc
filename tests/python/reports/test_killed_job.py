"""A real job that reads its own report while it runs, and is then killed in the middle of an epoch."""

import json
import signal

import pytest

pytestmark = pytest.mark.any_torch

SCRIPT = """
    import os, signal, subprocess
    import torch
    import caulk

    def main():
        weights, losses = torch.ones(2**18, requires_grad=True), []
        for epoch in range(6):
            loss = weights.exp().sum()
            losses.append(loss)
            if epoch == 5:
                subprocess.run(["env", "-u", "CAULK", "caulk", "report", "--json"], check=True)
                os.kill(os.getpid(), signal.SIGKILL)
            caulk.epoch()

    main()
"""


@pytest.fixture(scope="module")
def job(run_job):
    job = run_job(SCRIPT, check=False)
    assert job.returncode == -signal.SIGKILL, job.stderr
    return job


def test_it_was_known_to_be_running(job):
    assert [each["ending"] for each in json.loads(job.stdout)["processes"]] == ["running"]


def test_the_text_says_how_it_ended_what_was_growing_and_what_to_change(report, job):
    said = report("--fail-on-leak", path=job.directory, status=3).out
    assert "It was killed after 5 epochs" in said
    assert "LEAK  CPU tensors +1.00 MiB/epoch" in said
    assert "held by    losses[*]" in said
    assert "change     job.py:9  losses.append(loss)" in said
    assert "try        losses.append(loss.item())" in said


def test_so_does_the_json(report, job):
    document = report("--json", path=job.directory).json
    assert [(each["ending"], each["epochs"]) for each in document["processes"]] == [("killed", 5)]
    leak = document["findings"][0]
    assert (leak["verdict"], leak["memory"], leak["fix"]["line"]) == ("leak", "host", 9)
