"""Where reading the source finds no line or the wrong one, the observed store gives the right one."""

import json
from pathlib import Path

import pytest

pytestmark = [pytest.mark.any_torch, pytest.mark.slow]

CASES = Path(__file__).parents[1] / "cases"
# With the start of the storing line, if that is not the line to change.
SCRIPTS = {
    "pruned_again": "self._pruning_methods +=",
    "exit_stack": "self._exit_callbacks.append(",
    "passed_meter": "self.values.append(",
    "mixed_log": None,
    "pooled_handlers": None,
    "computed_attribute": None,
    "computed_beside_a_thread": None,
}


@pytest.fixture(scope="module")
def folder(run_job):
    runs = [f"{CASES / 'scripts' / name}.py:0" for name in [*SCRIPTS, "worker_queue"]]
    runs += [f"{CASES}/scripts/library_stores.py:{number}" for number in range(4)]
    return run_job(CASES / "runner.py", "cpu", *runs, caulk=None).directory


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_fix_is_observed_in_the_epoch_after_the_verdict_and_stands(folder, name):
    (file,) = (folder / f"{name}-0").rglob("*.jsonl")
    records = [json.loads(line) for line in file.read_text().splitlines()]
    first, *later = (finding for record in records for finding in record.get("findings", ()))
    assert (first["fix"] or {}).get("evidence") != "observed"
    assert len(later) == 4  # Three more epochs, and the exit.
    for finding in later:
        fix = finding["fix"]
        assert (finding["id"], fix["evidence"]) == (first["id"], "observed")
        assert fix["source"].endswith("# change")
        assert fix["store"]["source"].startswith(SCRIPTS[name]) if SCRIPTS[name] else fix["store"] is None
    printed = (folder / f"{name}-0/log").read_text()
    assert printed.count("  stored at  " if SCRIPTS[name] else "seen storing there") == 1


def test_a_store_inside_a_worker_is_observed(folder):
    (file,) = (folder / "worker_queue-0").rglob("*.jsonl")
    (finding,) = json.loads(file.read_text().splitlines()[-1])["findings"]
    fix = finding["fix"]
    assert (finding["memory"], fix["evidence"], fix["store"]["function"]) == ("workers", "observed", "_put")
    assert fix["source"].endswith("# change")


@pytest.mark.parametrize("number", range(4))
def test_a_librarys_store_is_put_down_to_the_users_line(folder, number):
    (file,) = (folder / f"library_stores-{number}").rglob("*.jsonl")
    (finding,) = json.loads(file.read_text().splitlines()[-1])["findings"]
    assert finding["verdict"] == "leak"
    assert finding["fix"]["source"].endswith(f"# change {number}")
