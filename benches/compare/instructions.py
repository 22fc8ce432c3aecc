"""Counts the pool's instructions for one free and one allocation, by the number of live blocks."""

import json
import re
import shutil
import subprocess

from benches.compare.common import ROOT, Figures, MeasurementFailed

LIVE_BLOCKS, REPLACEMENTS = (1_000, 10_000, 100_000, 1_000_000), 100_000


def by_live_blocks() -> Figures:
    if not shutil.which("valgrind"):
        raise MeasurementFailed("the part `instructions` needs valgrind; install it, or name the other parts")
    build = [
        "cargo",
        "bench",
        "--locked",
        "--quiet",
        "--no-run",
        "--bench=instructions",
        "--message-format=json",
    ]
    messages = subprocess.run(build, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout
    (program,) = filter(None, (json.loads(line).get("executable") for line in messages.splitlines()))
    return {str(blocks): count(program, blocks) for blocks in LIVE_BLOCKS}


def count(program: str, blocks: int) -> float:
    callgrind = [
        "valgrind",
        "--tool=callgrind",
        "--callgrind-out-file=/dev/null",
        "--toggle-collect=*::counted",
    ]
    command = [*callgrind, program, str(blocks), str(REPLACEMENTS)]
    output = subprocess.run(command, check=True, stderr=subprocess.PIPE, text=True).stderr
    if not (collected := re.search(r"Collected : ([1-9]\d*)", output)):
        raise MeasurementFailed(f"callgrind counted nothing:\n{output}")
    return int(collected[1]) / REPLACEMENTS
