"""`caulk selftest` is rehearsed on the simulator, and never takes a rehearsal or a gap for a pass."""

import json
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from caulk._selftest import checks, driver, launcher, suite
from caulk._selftest.outcome import CannotCheck, CheckFailed, Outcome

REHEARSED = ["aliases", "fences", "graphs", "leak", "mapping-times"]


def report_of(job):
    return json.loads((job.directory / "caulk-selftest/selftest.json").read_text())


@pytest.mark.any_torch
@pytest.mark.slow
def test_a_rehearsal_is_not_a_pass(run_command):
    job = run_command("caulk", "selftest", "--only", *REHEARSED, gpu=True, caulk=None, check=False)
    report = report_of(job)
    statuses = {name: check["status"] for name, check in report["checks"].items()}
    assert statuses == {c.name: "rehearsed" if c.name in REHEARSED else "skipped" for c in checks.CHECKS}, (
        job.stdout
    )
    assert (job.returncode, report["verdict"], report["machine"]["simulated"]) == (3, "rehearsed", True)
    text = (job.directory / "caulk-selftest/selftest.txt").read_text()
    for output in (job.stdout, text):
        assert "NOT A PASS: the GPU was simulated" in output
        assert "busy   32 MiB" in output


@pytest.mark.slow
def test_the_other_tasks_run_under_caulk(run_job):
    tasks = ["stress.moving_pages", "stress.full_device", "steps.task"]
    tasks += ["training.ragged", "training.streams", "training.cudnn_benchmark", "training.fsdp"]
    if Path(sysconfig.get_path("include"), "Python.h").exists():  # Triton compiles against it.
        tasks.append("training.compiled")
    source = """
        import json, sys
        from caulk._selftest import child

        print(json.dumps({task: child.run(task, "caulk") for task in sys.argv[1:]}))
    """
    simulator = {"SIMGPU_LAG": 100, "SIMGPU_BACKING": 0, "SIMGPU_MEMORY": "24G"}
    job = run_job(source, *tasks, gpu=True, env={**simulator, "TORCHINDUCTOR_COMPILE_THREADS": 1})
    results = job.result()
    assert {task: result for task, result in results.items() if "figures" not in result} == {}, job.stderr
    for figures in results["steps.task"]["figures"].values():
        assert figures["peak_reserved_bytes"] >= figures["peak_live_bytes"] > 0


@pytest.mark.parametrize("kernel", ["INCREMENT", "OVERLAPPING_INCREMENT"])
def test_the_kernel_assembles(tmp_path, kernel):
    """The simulator never reads it."""
    triton = Path(sysconfig.get_path("platlib"), "triton/backends/nvidia/bin/ptxas")
    if not triton.exists():
        pytest.skip("this build of torch brings no assembler")
    (tmp_path / "kernel.ptx").write_bytes(getattr(driver, kernel))
    subprocess.run([triton, "-arch=sm_90", "kernel.ptx", "-o", "kernel.cubin"], cwd=tmp_path, check=True)
    assert b"increment" in (tmp_path / "kernel.cubin").read_bytes()


def test_without_a_gpu_nothing_passes(run_command):
    job = run_command("caulk", "selftest", caulk=None, check=False)
    assert (job.returncode, report_of(job)["verdict"]) == (3, "incomplete")
    assert "No check can run: there is no" in job.stdout


@pytest.mark.parametrize(
    ("capability", "how", "overlapped"),
    [
        (8, "written by kernels through one alias and read through another", 0),
        (9, "that overlapping launches reused through aliases", 800),
    ],
)
def test_the_alias_check_finds_wrong_data_and_gives_its_memory_back(run_job, capability, how, overlapped):
    source = """
        import simgpu
        from caulk._selftest import aliases
        from caulk._selftest import driver
        from caulk._selftest.outcome import CheckFailed

        driver.is_simulated = lambda: False  # Kernels that do nothing now look like lost writes.
        try:
            aliases.check()
        except CheckFailed as error:
            print(error)
        print([simgpu.physical_bytes(), simgpu.counts().get("overlapping_launch", 0)])
    """
    job = run_job(source, gpu=True, caulk=None, env={"SIMGPU_CAPABILITY": capability})
    assert f"{how} are wrong; word 0 is 0, not 800" in job.stdout
    assert job.result() == [0, overlapped]


def test_a_caulk_that_does_not_pool_fails(run_job):
    source = """
        import json, torch
        from caulk._selftest import child

        print(json.dumps(child.run("training.ragged", "caulk")))
    """
    assert "caulk is not the allocator" in run_job(source, gpu=True, caulk="watch").result()["failed"]


def run_with(*losses, checksum=7):
    return {"losses": [float(loss).hex() for loss in losses], "checksums": [checksum]}


def no_control():
    raise CannotCheck("the run's time was used up")


NATIVE, ONE_BIT_OFF = run_with(2, 1), run_with(2, 1 + 2**-52)


@pytest.mark.parametrize(
    ("native", "ours", "control", "status", "summary"),
    [
        (NATIVE, run_with(2, 1), no_control, "passed", "bit-identical"),
        (NATIVE, ONE_BIT_OFF, lambda: NATIVE, "failed", "from step 1"),
        (NATIVE, run_with(2, 1, checksum=8), lambda: NATIVE, "failed", "in the final tensors"),
        (NATIVE, ONE_BIT_OFF, no_control, "failed", "no control could run"),
        (NATIVE, ONE_BIT_OFF, lambda: ONE_BIT_OFF, "skipped", "so do two runs without caulk"),
        (run_with(0, 0), run_with(0, 0), no_control, "skipped", "constant or not finite"),
        (run_with(1, "nan"), run_with(1, "nan"), no_control, "skipped", "constant or not finite"),
    ],
)
def test_only_equal_and_meaningful_results_pass(native, ours, control, status, summary):
    outcome = checks.compare(native, ours, control)
    assert outcome.status == status
    assert summary in outcome.summary


@pytest.mark.parametrize(
    ("other", "verdict"),
    [("measured", "passed"), ("skipped", "incomplete"), ("rehearsed", "rehearsed"), ("failed", "failed")],
)
def test_the_weakest_check_decides_the_verdict(other, verdict):
    assert suite.verdict([Outcome("passed", ""), Outcome(other, "")]) == verdict


def test_a_task_that_hangs_is_stopped(tmp_path):
    command = [sys.executable, "-c", "import time; time.sleep(60)"]
    assert launcher.run_to_the_end(command, {}, tmp_path / "output", seconds=0.2) is None


@pytest.mark.parametrize(
    ("status", "seconds_left", "error", "message"),
    [
        (-6, 100, CheckFailed, "died of signal 6"),
        (None, 100, CheckFailed, "did not finish in 10 s"),
        (None, 5, CannotCheck, "time was used up"),
    ],
)
def test_a_task_that_ends_badly_says_how(tmp_path, monkeypatch, status, seconds_left, error, message):
    def end(_command, _environment, output, _seconds):
        output.write_text("last words")
        return status

    monkeypatch.setattr(launcher, "run_to_the_end", end)
    with (tmp_path / "log").open("w") as log, pytest.raises(error, match=message):
        launcher.Launcher(tmp_path, log, seconds_left).run("aliases.task", "none", 10)
    assert "last words" in (tmp_path / "log").read_text()
