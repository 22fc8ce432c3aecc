from pathlib import Path

import pytest
from monitor.scenarios import run_scenarios

pytestmark = [pytest.mark.any_torch, pytest.mark.slow]

HERE = Path(__file__).parent
MIB = 2**20
ALARMS = ("leak", "growing")

# The job, its cause, and the call that ends it.
CAUSES = [
    ("figures", "figures", "plt.close("),
    ("profiler", "profiler", "stop()"),
    ("autocast", "autocast", "cache_enabled=False"),
    ("node_hooks", "hooks", "remove()"),
    ("module_hooks", "hooks", "remove()"),
    ("threads", "threads", "join()"),
    ("process_groups", "process_groups", "destroy_process_group("),
    ("finalizers", "finalizers", "a plain function"),
    ("collector", "collector", "gc.enable()"),
    ("sparse_state", "sparse_state", "no momentum"),
    ("tokenizer_cache", "tokenizer_cache", "cache_capacity=0"),
]


@pytest.fixture(scope="module")
def jobs(run_job):
    return run_scenarios(run_job, HERE / "launcher.py")


@pytest.fixture(scope="module")
def gpu_jobs(run_job):
    return run_scenarios(run_job, HERE / "launcher.py", gpu=True, env={"ON_GPU": "1"})


def last_findings(job):
    spans = [span for span in job.spans if not span["final"]]
    assert len(spans) >= 6 and "reporting is off" not in job.stderr, job.stderr
    return spans[-1]["findings"]


def alarms(job):
    assert job.spans, job.stderr
    return [each for span in job.spans for each in span["findings"] if each["verdict"] in ALARMS]


def check(job, cause, ending):
    findings = last_findings(job)
    assert len({each["id"] for span in job.spans for each in span["findings"]}) == 1, job.stderr
    assert {each["cause"] for each in findings} == {cause}, job.stderr
    for finding in findings:
        assert finding["fix"]["source"].endswith("# starts")
        assert ending in finding["fix"]["advice"]
        assert finding["bytes_per_epoch"] > 0


@pytest.mark.parametrize(("name", "cause", "ending"), CAUSES)
def test_a_cause_is_named_with_its_line_and_its_end(jobs, name, cause, ending):
    check(jobs[name], cause, ending)


@pytest.mark.parametrize(
    "name",
    [f"{name}_mended" for name, _, _ in CAUSES] + ["kernel_cache_mended", "filling_pool", "closed_figures"],
)
def test_a_healthy_job_is_quiet(jobs, name):
    assert alarms(jobs[name]) == []


def test_workspaces_fill_up_with_the_streams(gpu_jobs):
    if gpu_jobs["gpu_streams"].spans[-1]["usage"]["cuda:0"]["live"] < 2**20:
        pytest.skip("this torch frees each workspace after its call")
    check(gpu_jobs["gpu_streams"], "cublas_workspaces", "make the stream once")
    assert alarms(gpu_jobs["gpu_streams"]) == []
    assert last_findings(gpu_jobs["gpu_streams_mended"]) == []


def test_cached_kernels_have_sites_and_advice_but_no_line(jobs):
    (finding,) = last_findings(jobs["kernel_cache"])
    assert (finding["cause"], finding["fix"]) == ("kernel_cache", None), jobs["kernel_cache"].stderr
    assert "allocated  kernel_cache.py:15  layer(" in jobs["kernel_cache"].stderr
    assert "Pad inputs" in finding["notes"][-1]


def test_closed_figures_are_garbage(jobs):
    findings = last_findings(jobs["closed_figures"])
    assert ("closed_figures", "garbage") in [(each["cause"], each["verdict"]) for each in findings]


def test_a_thread_is_charged_with_its_queue_and_its_frames(jobs):
    (finding,) = [each for each in last_findings(jobs["threads"]) if each["memory"] == "host"]
    assert finding["holder"] == "<Thread> -> fill() -> ready"
    assert finding["bytes_per_epoch"] == 4 * MIB


def test_hooks_that_are_removed_are_not_blamed_for_one_that_stays(jobs):
    (finding,) = last_findings(jobs["one_hook"])
    assert finding["cause"] is None
    assert "outputs" in finding["fix"]["advice"]


def test_a_librarys_table_is_not_called_a_class_attribute(jobs):
    assert "class attribute" not in jobs["finalizers"].stderr + jobs["figures"].stderr


def test_every_cause_is_documented_and_tested():
    from caulk._diagnosis.causes.table import TABLE

    page = (HERE.parents[2] / "docs/causes.md").read_text()
    names = {cause.name for cause in TABLE}
    assert all(f"| `{name}` |" in page for name in names)
    assert names == {cause for _, cause, _ in CAUSES} | {
        "cublas_workspaces",
        "kernel_cache",
        "closed_figures",
        "sent_tensors",
    }
