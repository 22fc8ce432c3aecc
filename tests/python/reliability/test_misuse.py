"""Each misuse of the C interface is refused with its cause, and leaves other blocks alone."""

import re
import subprocess
from pathlib import Path

import pytest
from reliability.memcheck import VALGRIND, errors

import caulk

pytestmark = pytest.mark.any_torch

JOBS = Path(__file__).with_name("jobs")
INCLUDE = Path(__file__).parents[3] / "include"
NO_BLOCK = r"caulk_free\(0x\w+\) is ignored: no live block starts at that address\. It was freed before, or "
UNKNOWN = NO_BLOCK + "caulk_malloc did not return it"
UNRECORDED = r"caulk_record_stream\(0x\w+\) is ignored: no live block from caulk_malloc holds that address"
SAID = {
    "null": None,
    "zero size": None,
    "double free": NO_BLOCK,
    "double free after reuse": "of 1000 bytes on device 0 is ignored: the live block there has 900 bytes",
    "double free after emptying": UNKNOWN,
    "interior pointer": NO_BLOCK + "(it points into the middle of a block|caulk_malloc did not return it)",
    "heap pointer": UNKNOWN,
    "stack pointer": UNKNOWN,
    "highest pointer": UNKNOWN,
    "free with the wrong size": "of 4095 bytes on device 0 is ignored: the live block there has 4096 bytes",
    "free on the wrong device": "on device 1 is ignored: the live block there has 4096 bytes on device 0",
    "free with no size": None,
    "record an interior pointer": None,
    "record a freed block": UNRECORDED,
    "record a heap pointer": UNRECORDED,
    "huge size": r"CUDA out of memory\. Tried to allocate 1048576\.00 GiB",
    "largest size": r"CUDA out of memory\. Tried to allocate 8589934592\.00 GiB",
    "negative size": "caulk_malloc got a negative size: -1 bytes",
    "most negative size": "caulk_malloc got a negative size: -9223372036854775808 bytes",
    "negative device": "caulk_malloc got device -1, but devices are numbered 0 to 63",
    "impossible device": "caulk_malloc got device 256",
    "absent device": "there is no device 2; the driver sees 2",
    "statistics of a bad device": "caulk_get_stats got device -1",
    "statistics into null": r"size is set to sizeof\(caulk_stats\)",
    "statistics with no size": r"size is set to sizeof\(caulk_stats\)",
    "end": None,
}


@pytest.fixture(scope="module", params=["pooled", "passed through"])
def misuse(request, run_command, tmp_path_factory):
    """Runs the program, and gives what was said in each case."""
    program = tmp_path_factory.mktemp("misuse") / "misuse"
    sources = [JOBS / "misuse.c", *([] if request.param == "pooled" else [JOBS / "unpoolable.c"])]
    flags = ["-g", "-Wall", "-Wextra", "-Werror", "-D_GNU_SOURCE", f"-I{INCLUDE}"]
    subprocess.run(["gcc", *flags, *sources, caulk.library_path(), "-ldl", "-o", program], check=True)

    def run(calls, *launcher, **env):
        job = run_command(*launcher, program, calls, gpu=True, caulk=None, env={"SIMGPU_DEVICES": 2, **env})
        assert ("not pooling cuda:0" in job.stderr) == (request.param != "pooled")
        assert "panicked" not in job.stderr
        assert not launcher or errors(job) == []
        _, *parts = re.split(r"^== (.*)\n", job.stderr, flags=re.MULTILINE)
        return dict(zip(parts[::2], parts[1::2], strict=True))

    return run


@pytest.fixture(scope="module")
def said(misuse):
    return misuse(20_000)


@pytest.mark.parametrize("case", SAID)
def test_a_misuse_is_named(said, case):
    if SAID[case] is None:
        assert said[case] == ""
    else:
        assert re.search(SAID[case], said[case])
        assert said[case].count("caulk: ") == 1


def test_misuse_in_a_loop_does_not_flood_the_log(said):
    assert said["at random"].count("is ignored") < 100
    assert said["at random"].count("the rest are not shown") == 1


@pytest.mark.soak
def test_a_million_wrong_calls_harm_no_block(misuse):
    assert misuse(1_000_000)["end"] == ""


@pytest.mark.soak
def test_wrong_calls_touch_no_memory_that_is_not_ours(misuse):
    assert misuse(5000, *VALGRIND, SIMGPU_MEMORY="64M", SIMGPU_ADDRESSES="32G")["end"] == ""
