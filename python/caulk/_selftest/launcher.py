"""Starts each task in a process of its own, with a time limit, and keeps its output."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from caulk._selftest.outcome import CannotCheck, CheckFailed, Figures

# `none` is for tasks that call the driver themselves.
ALLOCATORS = {
    "none": {},
    "native": {},
    "expandable": {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"},
    "cudaMallocAsync": {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"},
    "caulk": {"CAULK": "1"},
    "spilling": {"CAULK": "1", "CAULK_SPILL": "4GiB"},
}
UNINHERITED = ("CAULK", "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "CUDA_LAUNCH_BLOCKING")
LEAST_SECONDS, SECONDS_TO_DIE = 3, 5


class Launcher:
    def __init__(self, scratch: Path, log: TextIO, seconds: float) -> None:
        # Once true, nothing in this run counts as a pass.
        self.simulated = False
        self._scratch, self._log, self._log_lock = scratch, log, threading.Lock()
        self._deadline = time.monotonic() + seconds

    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def run(self, task: str, allocator: str, seconds: float) -> Figures:
        """Returns the task's figures, or raises CheckFailed or CannotCheck."""
        allowed = min(seconds, self.seconds_left())
        if allowed < LEAST_SECONDS:
            raise CannotCheck("the run's time was used up")
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        result_file, output_file = folder / "result.json", folder / "output"
        command = [
            sys.executable,
            "-m",
            "caulk._selftest.child",
            task,
            allocator,
            str(allowed),
            str(result_file),
        ]
        began = time.monotonic()
        status = run_to_the_end(command, self._environment(allocator, folder), output_file, allowed)
        with self._log_lock:
            print(
                f"==== {task} on {allocator}: status {status}, {time.monotonic() - began:.1f} s",
                file=self._log,
            )
            print(output_file.read_text(errors="replace"), file=self._log, flush=True)

        if status is None and allowed < seconds:
            raise CannotCheck("the run's time was used up")
        if status is None:
            raise CheckFailed(f"did not finish in {seconds:.0f} s")
        if status != 0:  # Also after a good result: a crash at exit is a fault too.
            raise CheckFailed(f"died of signal {-status}" if status < 0 else f"exited with status {status}")
        result = json.loads(result_file.read_text())
        if "skipped" in result:
            raise CannotCheck(result["skipped"])
        if "failed" in result:
            raise CheckFailed(result["failed"])
        if result["simulated"]:
            self.simulated = True
        figures: Figures = result["figures"]
        return figures

    def _environment(self, allocator: str, folder: Path) -> dict[str, str]:
        return {
            "OMP_NUM_THREADS": "2",
            "NCCL_SOCKET_IFNAME": "lo",
            **{name: value for name, value in os.environ.items() if not name.startswith(UNINHERITED)},
            "CAULK_DIR": str(folder / "reports"),
            # Inductor picks kernels by timing them. Sharing its cache gives both runs the same ones.
            "TORCHINDUCTOR_CACHE_DIR": str(self._scratch / "inductor"),
            "TORCHINDUCTOR_DETERMINISTIC": "1",
            "TORCHINDUCTOR_SHAPE_PADDING": "0",
            "TORCHINDUCTOR_COMPILE_THREADS": "1",
            "SIMGPU_LAG": "100",  # A simulated GPU is otherwise never busy.
            **ALLOCATORS[allocator],
        }


def run_to_the_end(
    command: list[str], environment: dict[str, str], output: Path, seconds: float
) -> int | None:
    """Returns the exit status, or None if time ran out. Leaves no process behind to hold GPU memory."""
    with output.open("wb") as file:
        process = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            start_new_session=True,
        )
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        return None
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):  # One that is stuck in the driver may never end.
            process.wait(SECONDS_TO_DIE)
