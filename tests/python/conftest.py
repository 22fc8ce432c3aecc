"""Runs scripts as users do, in their own process, on the CPU or the simulated GPU.

    @pytest.fixture(scope="module")
    def job(run_job):
        return run_job('''
            import torch
            ...
        ''', gpu=True, env={"SIMGPU_MEMORY": "1G"})

    def test_each_epoch_is_recorded(job):
        assert [record["epoch"] for record in job.records("epoch")] == [0, 1, 2]

Importing torch takes seconds, so one job should serve many assertions.
"""

import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import textwrap
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
SIMULATOR = ROOT / "cuda/sim/run"
# The developer's own settings must not reach a job.
UNINHERITED = ("CAULK", "SIMGPU_", "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "CUDA_VISIBLE_DEVICES")


def pytest_addoption(parser):
    parser.addoption("--soak", action="store_true", help="run the tests marked `soak`, and no others")


def pytest_collection_modifyitems(config, items):
    """An option and not `-m`, since a second `-m` would replace the first."""

    def is_wanted(item):
        return bool(item.get_closest_marker("soak")) == config.getoption("--soak")

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)


@dataclass(frozen=True)
class Job:
    """A finished process. `directory` was its working directory."""

    returncode: int
    stdout: str
    stderr: str
    directory: Path

    def records(self, kind=None):
        """The records of every report file under `directory`, file by file."""
        files = sorted(self.directory.rglob("*.jsonl"))
        records = [json.loads(line) for file in files for line in file.read_text().splitlines()]
        return [record for record in records if kind in (None, record["kind"])]

    def result(self):
        """The last line of standard output, read as JSON."""
        return json.loads(self.stdout.splitlines()[-1])


def torch_has_cuda():
    torch = importlib.util.find_spec("torch")
    return (Path(torch.origin).parent / "lib/libtorch_cuda.so").exists()


def environment(gpu, caulk, changes):
    variables = {
        name: value
        for name, value in os.environ.items()
        if name == "SIMGPU_CACHE" or not name.startswith(UNINHERITED)
    }
    variables |= {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "OMP_NUM_THREADS": "1",
        "PYTHONDONTWRITEBYTECODE": None,  # Without cached bytecode torch imports three times slower.
        "CUDA_VISIBLE_DEVICES": None if gpu else "",
        "SIMGPU_PYTHON": sys.executable,
        "CAULK": caulk,
        **changes,
    }
    return {name: str(value) for name, value in variables.items() if value is not None}


@pytest.fixture(scope="session")
def run_command(tmp_path_factory):
    """Runs a command line, with this environment's `python`, `caulk` and `torchrun` on the path.

    gpu        on the simulated GPU; skips the test under a CPU-only torch
    caulk      the value of CAULK, or None to leave it unset
    env        more variables; a value of None unsets one
    check      fail the test, showing the output, unless the exit status is 0
    directory  where to run; a new empty folder by default
    """

    def run(*command, gpu=False, caulk="1", env=None, check=True, directory=None, timeout=600):
        if gpu and not torch_has_cuda():
            pytest.skip("this build of torch has no CUDA")
        directory = directory or tmp_path_factory.mktemp("job")
        words = [str(word) for word in ([SIMULATOR] if gpu else []) + list(command)]
        with subprocess.Popen(
            words,
            cwd=directory,
            env=environment(gpu, caulk, env or {}),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
            start_new_session=True,
        ) as process:
            try:
                stdout, stderr = process.communicate(timeout=timeout)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # Workers must not outlive a test.
        if check and process.returncode != 0:
            pytest.fail(f"{words} exited with {process.returncode}\n{stdout}\n{stderr}", pytrace=False)
        return Job(process.returncode, stdout, stderr, directory)

    return run


@pytest.fixture(scope="session")
def run_job(run_command, tmp_path_factory):
    """Runs a script, with the options of `run_command`.

    The script is a Path, or source text. Text is dedented and saved as `job.py` in the job's
    directory, without its leading blank lines.
    """

    def run(script, *arguments, directory=None, **options):
        directory = directory or tmp_path_factory.mktemp("job")
        if isinstance(script, str):
            source, script = textwrap.dedent(script).lstrip("\n"), directory / "job.py"
            script.write_text(source)
        return run_command(sys.executable, script, *arguments, directory=directory, **options)

    return run


@pytest.fixture(scope="session")
def program():
    """Finds a program that `make test` cannot install. `.ci/run` does, so nothing is skipped there."""

    def find(*names):
        return next(filter(None, map(shutil.which, names)), None) or pytest.skip(f"needs {names[0]}")

    return find
