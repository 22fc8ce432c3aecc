"""A job's own trace and PyTorch's snapshot of it both replay to the figures that the job had."""

import re

import pytest

JOB = """
    import json, os, sys, torch

    MIB = 1 << 20
    device = "cuda" if torch.cuda.is_available() else "cpu"
    def block(mebibytes):
        return torch.empty(mebibytes * MIB, dtype=torch.uint8, device=device)

    kept = [block(100), block(30)]
    if device == "cuda":
        torch.cuda.memory._record_memory_history()
        side = torch.cuda.Stream()
        with torch.cuda.stream(side):
            shared = block(22)
        shared.record_stream(torch.cuda.default_stream())
        del shared
        torch.cuda.synchronize()
    del kept[1]
    for size in range(40, 202, 2):
        block(size)
    if os.fork() == 0:
        torch.empty(900 * MIB, dtype=torch.uint8)
        sys.exit()
    os.wait()
    if device == "cuda":
        try:
            block(2000)
        except torch.OutOfMemoryError:
            pass
        torch.cuda.memory._dump_snapshot("snapshot.pickle")
        print(json.dumps(torch.cuda.max_memory_reserved()))
"""
MIB = 1 << 20


def figure(output, name):
    return int(re.search(rf"{name} .* ([\d,]+) bytes", output)[1].replace(",", ""))


@pytest.fixture(scope="module", params=["1", "watch"])
def job(request, run_job):
    return run_job(JOB, gpu=True, caulk=request.param, env={"CAULK_TRACE": "1", "SIMGPU_MEMORY": "2G"})


def test_a_trace_has_the_jobs_streams_peak_and_refusal(job, run_command):
    (trace,) = job.directory.rglob("*.trace")
    assert trace.name.endswith("-cuda0.trace") and f"caulk replay {trace}" in job.stderr
    assert f"a {22 * MIB} 1 0\nr 1 0\nf 1\n" in trace.read_text()
    output = run_command("caulk", "replay", trace, caulk=None).stdout
    assert output.startswith("84 allocations on 2 streams")
    assert figure(output, "peak live") == 300 * MIB
    assert 300 * MIB <= figure(output, "smallest device") <= 304 * MIB
    assert "refused 1.95 GiB. Under caulk, a device of 2.05 GiB would have served it" in output


def test_a_snapshot_that_begins_warm_gives_the_same_peak_beside_its_own_reserved(job, run_command):
    output = run_command("caulk", "replay", job.directory / "snapshot.pickle", caulk=None).stdout
    assert output.startswith("cuda:0: 84 allocations on 2 streams")
    assert figure(output, "peak live") == 300 * MIB
    assert "The history begins with 130 MiB live" in output
    assert "refused 1.95 GiB" in output
    if job.records()[0]["mode"] == "watch":
        assert figure(output, "reserved in the snapshot") == job.result() > 1500 * MIB
        assert figure(output, "caulk's footprint") < 400 * MIB and "caulk would reserve" in output


@pytest.mark.any_torch
def test_with_no_gpu_cpu_tensors_are_traced_but_not_a_forked_workers(run_job, run_command):
    job = run_job(JOB, env={"CAULK_TRACE": " On "})
    (trace,) = job.directory.rglob("*.trace")
    assert figure(run_command("caulk", "replay", trace, caulk=None).stdout, "peak live") == 300 * MIB
