"""The results as Markdown."""

import os
import platform
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from benches.compare import targets
from benches.compare.common import Figures

ALLOCATORS = ("caulk", "expandable", "native")
GIB = 1 << 30


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def conditions(origins: dict[str, str]) -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    host = f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}"
    lines = [
        f"- {', '.join(f'`{name}`' for name in origins if origins[name] == origin)}: {origin}"
        for origin in dict.fromkeys(origins.values())
    ]
    return "\n".join([f"The GPU is simulated, and the host has {host}.", "", *lines])


def against_targets(results: Figures) -> str:
    return table(
        ["Measure", "Target", "Met", *ALLOCATORS],
        (
            [
                row.measure,
                row.target,
                "yes" if row.met else "**no**",
                *(row.cells.get(name, "") for name in ALLOCATORS),
            ]
            for row in targets.rows(results)
        ),
    )


def side_by_side(row: Figures, template: str) -> str:
    return " / ".join(template.format(**row[name]) for name in ALLOCATORS if name in row)


def by_trace(traces: Figures, latencies: Figures) -> str:
    allocators = " / ".join(name for name in ALLOCATORS if name in next(iter(traces.values())))
    header = ["Trace", "Live GiB", "Peak over live", "Smallest device over live", "Driver ms"]
    rows = [
        [
            f"`{name}`",
            f"{row['caulk']['live'] / GIB:.1f}",
            *(
                side_by_side(row, cell)
                for cell in ("{peak:.3f}", "{smallest:.3f}", "{roomy[driver_ms]:,.0f}")
            ),
            *([side_by_side(latencies[name], "{nanoseconds:.0f}")] if latencies else []),
        ]
        for name, row in traces.items()
    ]
    return f"Each cell is {allocators}.\n\n" + table(
        header + ["Allocate and free, ns"] * bool(latencies), rows
    )


def render(results: Figures, origins: dict[str, str], chart: str) -> str:
    parts = [against_targets(results), conditions(origins)]
    if "placement" in results:
        parts += [f"![Memory and time by trace]({chart})", "### Recorded traces"]
        parts.append(by_trace(results["placement"], results.get("latency", {})))
    if "latency" in results:
        floor = targets.mean(targets.by_allocator(results["latency"])["noop"], "of_native")
        parts.append(
            f"PyTorch's pluggable wrapper around an empty allocator takes {floor:.2f} of native's time."
        )
    if "hard" in results:
        parts += ["### Hard traces", by_trace(results["hard"], {})]
    if "criterion" in results:
        rows = ([f"`{name}`", f"{time:,.0f}"] for name, time in results["criterion"].items())
        parts += ["### Microbenchmarks", table(["Benchmark", "ns"], rows)]
    return "\n\n".join(parts) + "\n"
