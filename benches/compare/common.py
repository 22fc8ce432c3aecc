"""Paths, and the helper processes that measurements talk to."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
OUTPUT = ROOT / "build/bench"
SIMULATOR = ROOT / "cuda/sim/run"
TRACES = sorted((ROOT / "benches/traces").glob("*.trace.gz"))
UNINHERITED = ("CAULK", "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")

Figures = dict[str, Any]


class MeasurementFailed(Exception):
    """A helper crashed, or the simulator's audit found a misuse of memory."""


def trace_name(path: Path) -> str:
    return path.name.partition(".")[0]


class Helper:
    """A process that answers each line on its input with one line of JSON."""

    def __init__(self, name: str, command: Sequence[str | Path], variables: Mapping[str, str]) -> None:
        self.name = name
        self._folder = tempfile.TemporaryDirectory(prefix="caulk-bench-")
        self._log = Path(self._folder.name, "log")
        environment = {
            **{key: value for key, value in os.environ.items() if not key.startswith(UNINHERITED)},
            "CAULK_DIR": self._folder.name,
            "OMP_NUM_THREADS": "1",
            "PYTHONHASHSEED": "0",
            "SIMGPU_BACKING": "0",
            "SIMGPU_PYTHON": sys.executable,
            **variables,
        }
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                command, env=environment, text=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log
            )

    def ask(self, *words: object) -> Figures:
        assert self._process.stdin and self._process.stdout
        try:
            print(*words, file=self._process.stdin, flush=True)
            answer = self._process.stdout.readline()
        except BrokenPipeError:
            answer = ""
        reply: Figures = json.loads(answer) if answer else {"error": "the process ended"}
        if "error" in reply:
            raise MeasurementFailed(f"{self._log.read_text()[-2000:]}{self.name}: {reply['error']}")
        return reply

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()
        self._folder.cleanup()


def take_turns(measures: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Each round starts with another measure, so that noise and warm caches reach all of them alike."""
    names = list(measures)
    samples: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds):
        start = turn % len(names)
        for name in names[start:] + names[:start]:
            samples[name].append(measures[name]())
    return samples


def ratio(samples: Sequence[float], baseline: Sequence[float]) -> float:
    """The median over rounds of one measure divided by another in the same round."""
    return statistics.median(sample / base for sample, base in zip(samples, baseline, strict=True))
