"""`caulk report` on files as this version, other versions and killed jobs leave them."""

import json
import os

import pytest

from caulk._cli import main

MIB = 2**20
STAMP = {"format": 1, "run": "20261225-0630-k3f", "host": "node7", "rank": 0, "pid": 4242, "mode": "pool"}
LEAK = {
    "id": "f1",
    "verdict": "leak",
    "memory": "cuda:0",
    "bytes": 5283840,
    "bytes_per_epoch": 1320960,
    "sites": [{"file": "/home/me/train.py", "line": 30, "function": "forward", "bytes": 5283840}],
    "holder": "model.trail.grad_fn",
    "search": "complete",
    "fix": {"file": "/home/me/train.py", "line": 35, "advice": "store where.detach()"},
}


def epoch(number, findings=(), slices=64, **stamp):
    site = {"file": "/home/me/train.py", "line": 27, "function": "forward", "bytes": slices * MIB}
    usage = {"live": 20 * MIB, "peak": (slices + 20) * MIB, "peak_sites": [site | {"blocks": slices}]}
    fields = {"kind": "epoch", "epoch": number, "epoch_source": "dataloader", "usage": {"cuda:0": usage}}
    return json.dumps(STAMP | fields | {"findings": list(findings)} | stamp)


@pytest.fixture
def report(tmp_path, capsys):
    def run(*lines, ending="\n", status=0):
        (tmp_path / "a.jsonl").write_bytes(ending.join(lines).encode())
        assert main(["report", str(tmp_path)]) == status
        return capsys.readouterr()

    return run


def test_it_gives_the_findings_of_the_last_epoch_in_full(report):
    text = report(epoch(0), epoch(1, [LEAK]), json.dumps(STAMP | {"kind": "exit"}), "").out
    assert "It ended after 2 epochs." in text
    assert "LEAK  GPU +1.26 MiB/epoch\n    held by    model.trail.grad_fn\n    change     train.py:35" in text


def test_a_peak_is_broken_down_by_site_wherever_it_changes(report):
    text = report(epoch(0), epoch(1), epoch(2, slices=128), "").out
    assert text.count("64.0 MiB  train.py:27  (in 64 blocks)") == 1
    assert text.count("128 MiB  train.py:27  (in 128 blocks)") == 1
    assert "20.0 MiB  other lines" in text
    assert all(f"epoch {number}  GPU 20.0 MiB" in text for number in range(3))


def test_a_withdrawn_finding_is_listed_apart(report):
    text = report(epoch(0, [LEAK]), epoch(1), "").out
    assert "No finding stood at epoch 1." in text
    assert "model.trail.grad_fn, train.py:35  (until epoch 0)" in text


def test_a_killed_job_is_said_to_be_and_its_torn_line_is_named(report):
    output = report(epoch(0, [LEAK]), epoch(1)[:50])
    assert "it was killed, or is still running" in output.out
    assert "model.trail" in output.out
    assert "a.jsonl:2: skipped, as the job ended while writing it" in output.err


def test_unknown_kinds_verdicts_and_fields_are_skipped_in_silence(report):
    future = [LEAK | {"colour": "red"}, {"verdict": "haunted"}]
    output = report("\ufeff" + epoch(0, future), "", json.dumps(STAMP | {"kind": "omen"}), "", ending="\r\n")
    assert "model.trail" in output.out
    assert output.err == ""


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        ({"epoch": "three"}, "`epoch` has a value of the wrong kind"),
        ({"usage": {"cuda:0": {"live": 1}}}, "`cuda:0` lacks `peak`"),
        ({"findings": [LEAK | {"bytes": 1e999}]}, "`findings` lacks `bytes`"),
    ],
)
def test_a_damaged_record_is_named_and_the_rest_is_read(report, damage, reason):
    output = report(epoch(0, [LEAK]), epoch(1, **damage), "")
    assert f"a.jsonl:2: skipped, as {reason}" in output.err
    assert "model.trail" in output.out


def test_names_cannot_act_on_the_terminal(report):
    assert "rows['\\x1b[2J']" in report(epoch(0, [LEAK | {"holder": "rows['\x1b[2J']"}]), "").out


def test_the_latest_run_is_chosen_and_other_files_are_passed_over(report, tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"loss": 0.5}\n')
    (tmp_path / "old.jsonl").write_text(epoch(0, [LEAK], run="earlier") + "\n")
    os.utime(tmp_path / "old.jsonl", (0, 0))
    output = report(epoch(0), "")
    assert "model.trail" not in output.out
    assert "1 earlier run" in output.err


def test_a_newer_format_is_refused_by_name(report):
    assert "it has format 2; upgrade caulk" in report(epoch(0, format=2), "", status=1).err


def test_a_missing_folder_is_named(tmp_path, capsys):
    assert main(["report", str(tmp_path / "nowhere")]) == 1
    assert "nowhere: no such file or folder" in capsys.readouterr().err
