"""Whole jobs under caulk: each fault gets its verdict, holder and fix, and no healthy job gets an alarm."""

import json
import re
from pathlib import Path

import pytest
from cases.answers import FAULTS, TENSORS

pytestmark = [pytest.mark.any_torch, pytest.mark.slow]

HERE = Path(__file__).parent
HEALTHY = ["healthy_buffers", "healthy_idioms", "healthy_habits", "healthy_limits", "healthy_clouds"]
# The search is the same on both devices, so the simulator runs a few whose blocks come by different ways.
ON_GPU = ["context_attribute", "recurrent_state", "kept_futures", "stored_exception", "recursive_closure"]
RUNS = [("cpu", name) for name in FAULTS] + [("cuda", name) for name in ON_GPU]


@pytest.fixture(scope="module")
def reports(run_job):
    """`reports(device, name, fixed)` gives the findings of each epoch."""
    jobs = {}

    def findings(device, name, fixed=0):
        if device not in jobs:
            runs = [(each, twin) for where, each in RUNS if where == device for twin in (0, 1)]
            runs += [
                (each, 0)
                for each in HEALTHY
                + ["lets_go", "false_bounds", "false_comfort", "made_names", "library_buffers", "shared_line"]
                * (device == "cpu")
            ]
            arguments = [f"{script(each)}:{twin}" for each, twin in runs]
            jobs[device] = run_job(HERE / "runner.py", device, *arguments, gpu=device == "cuda", caulk=None)
        (file,) = (jobs[device].directory / f"{name}-{fixed}").rglob("*.jsonl")
        records = [json.loads(line) for line in file.read_text().splitlines()]
        epochs = [record["findings"] for record in records if record["kind"] == "epoch"]
        assert len(epochs) == 7
        return epochs

    return findings


def script(name):
    return HERE / "scripts" / f"{name}.py"


def marked(name, mark):
    lines = script(name).read_text().splitlines()
    return {(f"{name}.py", number) for number, line in enumerate(lines, 1) if f"# {mark}" in line}


def place(entry):
    return Path(entry["file"]).name, entry["line"]


@pytest.mark.parametrize(("device", "name"), RUNS)
def test_a_fault_is_explained(reports, device, name):
    answer = FAULTS[name]
    memory = {"cpu": "host", "cuda": "cuda:0"}[device] if answer.memory == TENSORS else answer.memory
    standing = reports(device, name)[-1]
    (finding,) = (each for each in standing if each["memory"] == memory)

    assert {(each["verdict"], each["holder"]) for each in standing} == {(answer.verdict, finding["holder"])}
    assert answer.holder in finding["holder"]
    assert finding["search"] == "complete"
    assert marked(name, "allocates") <= set(map(place, finding["sites"]))
    if answer.rate:
        assert finding["bytes_per_epoch"] == pytest.approx(answer.rate, rel=0.2)
    if answer.advice:
        assert {place(finding["fix"])} == marked(name, "change")
        assert answer.advice in finding["fix"]["advice"]


@pytest.mark.parametrize("name", [name for name in FAULTS if FAULTS[name].verdict in ("leak", "growing")])
def test_a_leak_stands_from_its_third_growing_epoch_under_one_id(reports, name):
    ids = [{finding["id"] for finding in epoch} for epoch in reports("cpu", name)]
    assert not any(ids[:3])
    assert ids[3] and ids[3] == ids[4] == ids[5]


@pytest.mark.parametrize(("device", "name"), RUNS)
def test_the_mended_script_has_no_finding_in_any_epoch(reports, device, name):
    assert not any(reports(device, name, fixed=1))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_job_is_at_most_filling(reports, device, name):
    alarms = [each for epoch in reports(device, name) for each in epoch if each["verdict"] != "filling"]
    assert alarms == []


def test_each_kind_of_bound_is_recognised(reports):
    summaries = {each["holder"]: each["summary"] for each in reports("cpu", "healthy_buffers")[4]}
    assert {holder: summary.partition(",")[0] for holder, summary in summaries.items()} == {
        "ring.memory[*][0]": "40 of at most 100 entries",
        "evicting.items[*]": "40 of at most 300 entries",
        "recent[*]": "40 of at most 120 entries",
        "waiting.queue[*]": "40 of at most 500 entries",
        "doubled": "40 of at most 128 entries",
        "slots[*]": "40 of at most 1000 entries",
        "sliding[*]": "40 of at most 200 entries",
        "hardest[*][1]": "40 of at most 90 entries",
        "periodic[*]": "emptied at healthy_buffers.py:68",
    }


def test_bounds_are_found_behind_counts_flags_and_methods(reports):
    summaries = {each["holder"]: each["summary"] for each in reports("cpu", "healthy_idioms")[4]}
    assert {
        holder: summary.split(" at healthy")[0].split(", ")[0] for holder, summary in summaries.items()
    } == {
        "reservoir.items[*]": "40 of at most 500 entries",
        "pool.images[*]": "40 of at most 200 entries",
        "asking.rows[*]": "40 of at most 300 entries",
        "by_position.table[*]": "40 of at most 1000 entries",
        "flagged.slots[*]": "a ring",
        "budgeted.values[*]": "limited",
        "newest[*]": "limited",
        "bank.keys": "trimmed",
        "window[*][1]": "limited",
        "lagging[*]": "limited",
        "expiring[*]": "limited",
        "capped[*]": "limited",
        "calibration[*]": "limited",
        "filtered[*][1]": "filtered",
        "joined[*]": "40 of at most 100 entries",
    }


def test_a_test_that_bounds_nothing_does_not_hide_a_leak(reports):
    names = ["first_few", "later", "not_last", "until_done", "each_epoch", "printed", "by_name", "good"]
    verdicts = {each["holder"]: each["verdict"] for each in reports("cpu", "false_bounds")[5]}
    assert verdicts == {f"{name}[*]": "leak" for name in names}


def test_limits_are_found_in_calls_keys_room_and_callers(reports):
    summaries = {each["holder"]: each["summary"] for each in reports("cpu", "healthy_limits")[4]}
    limits = {
        "largest[*][1]": 90,
        "swept[*]": 100,
        "smallest[*][1]": 120,
        "sliced[*]": 150,
        "topped.batch[*]": 300,
        "samples.rows[*]": 500,
        "scattered[*]": 100_000,
        "ranked[*][1]": 200,
        "pushed[*][1]": 210,
        "chosen[*][1]": 220,
        "either[*]": 230,
    }
    for name in (
        "drawn",
        "ordered",
        "leaders",
        "reservoir",
        "spare",
        "least",
        "shelf.things",
        "drawer.contents",
    ):
        limits[f"{name}[*]"] = 200
    assert {
        holder: summary.split(" at healthy")[0].split(", ")[0] for holder, summary in summaries.items()
    } == {
        **{holder: f"40 of at most {limit} entries" for holder, limit in limits.items()},
        "named[*]": "a ring",
        "thinned[*]": "trimmed",
        "rationed[*]": "limited",
    }


def test_a_tensor_that_lengthens_up_to_a_cap_is_filling(reports):
    summaries = {
        each["holder"].split(", ")[0]: each["summary"] for each in reports("cpu", "healthy_clouds")[4]
    }
    assert {holder: summary.split(" at ")[0] for holder, summary in summaries.items()} == {
        "cloud.points": "limited",
        "cloud.optimizer.state[*]['exp_avg']": "limited",
        "anchors.colours": "limited",
        "mesh.corners": "limited",
        "best.rows": "trimmed",
    }


@pytest.mark.parametrize("epoch", [3, 4, 5])
def test_code_that_only_looks_like_a_bound_gives_no_comfort(reports, epoch):
    findings = reports("cpu", "false_comfort")[epoch]
    assert {each["verdict"] for each in findings} == {"leak"}
    names = {re.split(r"\[|\.\w*\*", name)[0] for each in findings for name in each["holder"].split(", ")}
    assert names == {
        *("formatted", "journal.pages", "by_epoch"),
        *("afterwards", "drained", "journal.lines", "ranked"),
        *("present", "finite", "scored", "shifted", "ordered", "shown"),
        *("aliased", "reached", "sampled", "unset"),
        *("by_layer", "nested", "layers", "stages"),
    }


def test_names_that_keep_being_made_are_no_fixed_places(reports):
    names = ["heads.layer*_step*.weight", "layers[*].seen_*.value", "stack[*].weight", "table[*]"]
    findings = {each["holder"]: each for each in reports("cpu", "made_names")[5]}
    assert {holder: each["verdict"] for holder, each in findings.items()} == {
        **dict.fromkeys([*names, "adapters.task*.weight"], "leak"),
        "experts[*].example": "filling",
    }
    assert {place(findings["adapters.task*.weight"]["fix"])} == marked("made_names", "change")


@pytest.mark.parametrize("epoch", [3, 4, 5])
def test_a_librarys_own_limit_counts_if_it_is_set(reports, epoch):
    findings = {each["holder"]: each for each in reports("cpu", "library_buffers")[epoch]}
    assert {holder: each["verdict"] for holder, each in findings.items()} == {
        "limited.past[*]": "filling",
        "unlimited.past[*]": "leak",
        "leaders.best[*][1]": "filling",
        "observer.seen[*]": "filling",
        "ranking._runs[*][*]": "filling",
    }
    assert "of at most 300 entries" in findings["limited.past[*]"]["summary"]


def test_a_holder_that_has_stopped_gaining_is_not_blamed_for_its_line(reports):
    assert [each["holder"] for each in reports("cpu", "shared_line")[5]] == ["always[*]"]


def test_a_finding_is_withdrawn_when_its_holder_lets_go(reports):
    epochs = reports("cpu", "lets_go")
    assert {(each["verdict"], each["memory"], each["holder"]) for each in epochs[3]} == {
        ("leak", "host", "outputs[*]"),
        ("leak", "graph", "total.grad_fn"),
        ("leak", "python", "notes[*]"),
        ("held", "host", "problem.__traceback__ -> fail() -> ballast"),
    }
    assert not any(epochs[4:])


@pytest.mark.parametrize(
    ("seconds", "holder", "search"), [("0", None, "truncated"), ("soon", "_MASKS[*]", "complete")]
)
def test_the_search_can_be_turned_off_and_a_bad_budget_is_named(run_job, seconds, holder, search):
    job = run_job(script("cache_by_step"), env={"CAULK_SEARCH_SECONDS": seconds})
    (finding,) = (each for each in job.records("epoch")[-1]["findings"] if each["memory"] == "host")
    assert (finding["verdict"], finding["holder"], finding["search"]) == ("leak", holder, search)
    assert job.stderr.count('CAULK_SEARCH_SECONDS="soon" is not a number') == (seconds == "soon")
