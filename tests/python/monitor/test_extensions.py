"""Memory that the ledger does not have gets lines and a holder."""

import re
from pathlib import Path

import pytest
from monitor.scenarios import run_scenarios

pytestmark = [pytest.mark.any_torch, pytest.mark.slow]

MIB = 2**20
JOBS = Path(__file__).with_name("extension_jobs.py")


@pytest.fixture(scope="module")
def jobs(run_job, run_command, tmp_path_factory):
    library = tmp_path_factory.mktemp("extension") / "libsplitter.so"
    run_command("g++", "-O1", "-shared", "-fPIC", JOBS.with_name("extension.cpp"), "-o", library, caulk=None)
    return run_scenarios(run_job, JOBS.name, env={"EXTENSION": library})


def source(place):
    return JOBS.read_text().splitlines()[place["line"] - 1].strip()


def verdicts(job):
    assert job.result != "the job failed", job.stderr
    return {finding["verdict"] for span in job.spans for finding in span["findings"]}


def only(job, span=-1):
    assert job.result != "the job failed", job.stderr
    (finding,) = job.spans[span]["findings"]
    return finding


def test_nothing_is_hooked_while_nothing_rises(jobs):
    assert not verdicts(jobs["healthy"])
    assert not any(jobs["healthy"].result)


def test_the_hooks_come_out_with_the_answer_or_when_the_rise_stops(jobs):
    for name in ("images_kept", "kept_by_new", "rise_that_stops"):
        assert any(jobs[name].result)
        assert not jobs[name].result[-1]
    assert not verdicts(jobs["rise_that_stops"])


def test_a_list_of_images_is_named_by_its_third_rise(jobs):
    leak = only(jobs["images_kept"], 3)
    assert (leak["verdict"], leak["memory"], leak["holder"]) == ("leak", "unexplained", "previews[*]")
    assert leak["summary"] == "allocated by native code in PIL"
    assert source(leak["fix"]) == "previews.append(picture())"
    assert [source(site) for site in leak["sites"]] == ['return Image.new("RGB", (1024, 2048), "red")']
    assert only(jobs["images_kept"])["id"] == leak["id"]


def test_a_ring_of_images_is_never_an_alarm(jobs):
    assert verdicts(jobs["images_in_a_ring"]) == {"filling"}
    summary = only(jobs["images_in_a_ring"])["summary"]
    (when_full,) = re.fullmatch(r"4 of at most 50 entries, (\d+) MiB when full", summary).groups()
    assert int(when_full) == pytest.approx(50 * 8, rel=0.1)


def test_a_cache_of_images_that_slows_is_never_an_alarm(jobs):
    assert verdicts(jobs["images_in_a_cache_that_slows"]) == {"filling"}


def test_the_line_is_the_one_whose_blocks_survive_and_a_bystander_is_no_holder(jobs):
    finding = only(jobs["kept_inside_beside_a_log_of_images"])
    (site,) = finding["sites"]
    assert source(site) == source(finding["fix"]) == "LIBRARY.keep(8 * MIB)"
    assert site["bytes"] == pytest.approx(finding["bytes"], rel=0.1)
    assert (finding["holder"], finding["summary"]) == (None, "allocated by native code in libsplitter")
    assert "estimated from a sample" in finding["notes"][0]


def test_operator_new_is_sampled(jobs):
    assert "LIBRARY.keep_objects" in source(only(jobs["kept_by_new"])["fix"])


def test_a_block_that_was_freed_unseen_is_no_survivor(jobs):
    job = jobs["freed_unseen"]
    assert only(job)["memory"] == "unexplained"
    assert any(job.result)
    assert not any(finding["sites"] or finding["fix"] for span in job.spans for finding in span["findings"])


@pytest.mark.parametrize(
    ("name", "holder", "line"),
    [
        ("worker_keeps_images", "seen", "self.seen.append("),
        ("worker_concatenates", "history", "self.history = np.concatenate("),
        ("worker_fills_an_extension", "", "LIBRARY.keep(MIB)"),
        ("loaders_kept", "prepared", "prepared.append("),
    ],
)
def test_growth_in_workers_and_of_workers_has_a_line(jobs, name, holder, line):
    finding = only(jobs[name])
    assert (finding["memory"], bool(finding["holder"])) == ("workers", bool(holder))
    assert holder in (finding["holder"] or "")
    assert source(finding["fix"]).startswith(line)


def test_holes_in_a_workers_heap_are_named_as_such(jobs):
    finding = only(jobs["worker_leaves_holes"])
    assert (finding["verdict"], finding["summary"]) == ("growing", "heap fragmentation in 1 worker")
    early = [each for span in jobs["worker_leaves_holes"].spans[:10] for each in span["findings"]]
    assert not early, "a healthy worker's heap can grow for that long"


def test_loaders_that_are_dropped_are_not_blamed(jobs):
    assert not verdicts(jobs["loaders_dropped"])
