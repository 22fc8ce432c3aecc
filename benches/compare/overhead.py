"""What leaving caulk on costs a Python job, in time and in host memory."""

import statistics
import sys
from contextlib import ExitStack, closing
from pathlib import Path

from benches.compare.common import SIMULATOR, Figures, Helper, ratio, take_turns

# `control` is `native` again, and shows the noise of the measurement.
MODES = {"native": {}, "control": {}, "caulk": {"CAULK": "1"}, "watch": {"CAULK": "watch"}}
# A process keeps the luck of its memory layout for life, so each mode gets several.
PROCESSES, WARM_UP, ROUNDS = 5, 3, 15


class Job(Helper):
    def __init__(self, name: str, gpu: bool, variables: dict[str, str]) -> None:
        command = [sys.executable, str(Path(__file__).with_name("jobs.py")), name]
        if gpu:
            super().__init__(name, [SIMULATOR, *command], variables)
        else:
            super().__init__(name, command, {**variables, "CUDA_VISIBLE_DEVICES": ""})

    def sample(self) -> float:
        return float(self.ask()["sample"])


def compare(name: str, gpu: bool, modes: dict[str, dict[str, str]]) -> Figures:
    samples: dict[str, list[float]] = {mode: [] for mode in modes}
    for _ in range(PROCESSES):
        with ExitStack() as stack:
            jobs = {
                mode: stack.enter_context(closing(Job(name, gpu, variables)))
                for mode, variables in modes.items()
            }
            for mode, times in take_turns(
                {mode: job.sample for mode, job in jobs.items()}, WARM_UP + ROUNDS
            ).items():
                samples[mode] += times[WARM_UP:]
    return {
        mode: {"median": statistics.median(times), "of_native": ratio(times, samples["native"])}
        for mode, times in samples.items()
    }


def empty() -> Figures:
    expandable = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    return compare("empty", True, {**MODES, "expandable": expandable, "history": {"STACK_HISTORY": "1"}})


def training() -> Figures:
    return compare("training", False, MODES)


def tiny() -> Figures:
    modes = {mode: MODES[mode] for mode in ("native", "caulk")}
    return {name: compare(name, False, modes) for name in ("tiny_arrays", "tiny_tensors")}


def host_memory() -> Figures:
    with closing(Job("bytes_per_block", True, {})) as job:
        bytes_per_block = job.sample()
    with closing(Job("thousand_epochs", True, {"CAULK": "1"})) as job:
        resident = [job.sample() for _ in range(10)]
    return {"bytes_per_block": bytes_per_block, "resident_by_thousand_epochs": resident}
