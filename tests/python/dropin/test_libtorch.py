"""The two-function call in a C++ program with no Python, whichever library loads first."""

import importlib.metadata
import importlib.util
import subprocess
from pathlib import Path

import pytest

import caulk

JOBS = Path(__file__).with_name("jobs")
TORCH = Path(importlib.util.find_spec("torch").origin).parent
LINK = [
    f"-L{TORCH}/lib",
    f"-Wl,-rpath,{TORCH}/lib,--allow-shlib-undefined",
    "-lc10",
    "-lc10_cuda",
    "-ltorch_cpu",
    "-ltorch_cuda",
]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    if not (TORCH / "lib/libtorch_cuda.so").exists():
        pytest.skip("this build of torch has no CUDA")
    folder, packages = tmp_path_factory.mktemp("libtorch"), TORCH.parent
    # The CUDA wheels lack a few of the compiler's headers, which triton's wheel has.
    includes = [
        TORCH / "include",
        *packages.glob("nvidia/*/include"),
        packages / "triton/backends/nvidia/include",
    ]
    compiler = ["g++", "-std=c++20", "-shared", "-fPIC", *(f"-isystem{path}" for path in includes)]
    for command in [
        [*compiler, JOBS / "libtorch_job.cpp", "-o", "libjob.so", *LINK],
        ["gcc", JOBS / "linked_main.c", "-o", "linked", folder / "libjob.so", *LINK],
        ["gcc", JOBS / "loading_main.c", "-o", "loading", "-ldl"],
    ]:
        subprocess.run(command, cwd=folder, check=True)
    return folder


@pytest.mark.parametrize("program", ["linked", "loading"])
def test_the_library_wires_itself(run_command, built, program):
    words = built / program, caulk.library_path(), built / "libjob.so"
    job = run_command(*words, gpu=True, caulk=None, env={"SIMGPU_LAG": 1000}, check=False)
    if program == "loading" and importlib.metadata.version("torch").startswith("2.8."):
        assert (job.stdout, "Load libcaulk.so after torch" in job.stderr) == ("", True)
    else:
        assert job.stdout.split() == ["statistics", "record_stream", "out_of_memory", "empty_cache"], (
            job.stderr
        )
        assert job.returncode == 0
