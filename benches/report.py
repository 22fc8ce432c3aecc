"""Times `caulk report` on a large run, beside a Python loop that only parses the same lines as JSON.

python -m benches.report [RANKS [EPOCHS]]

The run is a stored record of a real leaking job, repeated for each rank and epoch. It is written to the
temporary folder, which needs about 5 KB for each.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from benches.compare.common import ROOT

STORED = ROOT / "tests/python/reports/format_1/two_ranks"
ROUNDS = 3  # The peer takes minutes, so it runs once.
ODD_RANK = 1
PEER = """
import json, pathlib, sys
for path in pathlib.Path(sys.argv[1]).glob("*.jsonl"):
    with path.open("rb") as file:
        for line in file:
            json.loads(line)
"""


def write_run(folder: Path, ranks: int, epochs: int) -> None:
    *_, record, _, last = map(json.loads, min(STORED.glob("*.jsonl")).read_text().splitlines())
    numbered = {"rank": "RANK", "pid": "RANK", "epoch": "EPOCH"}
    profiled, plain, end = (
        json.dumps(each | numbered, separators=(",", ":")).encode() + b"\n"
        for each in (record, record | {"profile": None}, last | {"epochs": epochs, "exception": "ENDING"})
    )
    lines, last_profiled = [], 0
    for epoch in range(epochs):
        is_due = epoch + 1 - last_profiled >= (epoch + 1) / 8  # As a leaking job spaces them.
        last_profiled = epoch + 1 if is_due else last_profiled
        lines.append((profiled if is_due else plain).replace(b'"EPOCH"', b"%d" % epoch))
    text = b"".join([*lines, end.replace(b'"EPOCH"', b"null")])
    for rank in range(ranks):
        own = text.replace(b'"ENDING"', b'"KeyError"' if rank == ODD_RANK else b"null")
        (folder / f"{rank}.jsonl").write_bytes(own.replace(b'"RANK"', b"%d" % rank))


class Run(NamedTuple):
    wall: float
    cpu: float
    mebibytes: float
    output: str


def measure(*words: str | Path) -> Run:
    began, pipes = time.perf_counter(), {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([sys.executable, *words], text=True, **pipes) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(output)
    return Run(time.perf_counter() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, output)


def row(title: str, runs: list[Run], peer: Run) -> str:
    wall, cpu, mebibytes = (statistics.median(run[index] for run in runs) for index in range(3))
    times = f"{wall / peer.wall:.2f} ({wall:.1f} s) | {cpu / peer.cpu:.2f} ({cpu:.1f} s)"
    return f"| {title} | {times} | {mebibytes:.0f} MiB |"


def main() -> None:
    ranks, epochs = [*map(int, sys.argv[1:]), *[1024, 1000][len(sys.argv) - 1 :]]
    with tempfile.TemporaryDirectory(prefix="caulk-bench-") as name:
        folder = Path(name)
        write_run(folder, ranks, epochs)
        gibibytes = sum(file.stat().st_size for file in folder.iterdir()) / 2**30
        print(f"{ranks:,} ranks of {epochs:,} epochs, {gibibytes:.2f} GiB\n", flush=True)
        peer = measure("-c", PEER, folder)
        print(
            f"| | Wall time | CPU time | Resident |\n|---|---|---|---|\n{row('`json.loads`', [peer], peer)}"
        )
        for title, flags in (("`caulk report`", []), ("With `--html`", ["--html", folder / "page.html"])):
            runs = [measure("-m", "caulk", "report", folder, *flags) for _ in range(ROUNDS)]
            if f"Rank {ODD_RANK} differs" not in runs[0].output:
                sys.exit("the report missed the rank that differs")
            print(row(title, runs, peer), flush=True)


if __name__ == "__main__":
    main()
