"""How much memory each allocator needs for a trace, and what it asks of the driver."""

import hashlib
import json
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from benches.compare import engine
from benches.compare.common import OUTPUT, SIMULATOR, TRACES, Figures, MeasurementFailed, trace_name
from benches.compare.engine import ROOMY, Engine
from benches.workloads import hostile

LAG, OTHER_LAGS = 100, (0, 1000)
SEVERAL_STREAMS = ("fsdp_streams", "serving")
TIGHT, PRECISION = 1.05, 0.005


def measure(allocator: str, trace: Path, lag: int) -> Figures:
    with closing(Engine(allocator)) as replay:
        live = replay.load(trace)
        roomy = replay.run(ROOMY, lag)
        if not roomy["ok"]:
            raise MeasurementFailed(f"{allocator} ran out of memory on {trace.name} with {ROOMY >> 30} GiB")
        low, high = float(live), float(roomy["peak"])
        while not replay.run(high, lag, audit=False)["ok"]:  # Requests may depend on the capacity.
            low, high = high, min(ROOMY, high * 1.1)
        while high - low > PRECISION * live:
            middle = (low + high) / 2
            low, high = (low, middle) if replay.run(middle, lag, audit=False)["ok"] else (middle, high)
        replay.run(high, lag)  # For the audit: a full device is where mistakes are made.
        return {
            "live": live,
            "peak": roomy["peak"] / live,
            "smallest": high / live,
            "roomy": roomy,
            "tight": replay.run(TIGHT * live, lag),
        }


def measure_once(allocator: str, trace: Path, lag: int) -> Figures:
    """PyTorch's allocators give the same figures every time, so theirs are kept beside the engine."""
    if allocator == "caulk":
        return measure(allocator, trace, lag)
    inputs = [trace, Path(__file__), *sorted(SIMULATOR.parent.glob("src/*"))]
    key = hashlib.sha256(b"".join(map(Path.read_bytes, inputs))).hexdigest()[:16]
    saved = engine.build() / f"{allocator}-{lag}-{key}.json"
    if not saved.exists():
        saved.write_text(json.dumps(measure(allocator, trace, lag)))
    figures: Figures = json.loads(saved.read_text())
    return figures


def measure_all(cases: dict[str, tuple[Path, int]], allocators: Sequence[str]) -> Figures:
    engine.build()
    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 8)) as pool:
        jobs = {
            name: {allocator: pool.submit(measure_once, allocator, *case) for allocator in allocators}
            for name, case in cases.items()
        }
    return {name: {allocator: job.result() for allocator, job in row.items()} for name, row in jobs.items()}


def recorded() -> Figures:
    return measure_all(
        {trace_name(trace): (trace, LAG) for trace in TRACES}, ("native", "expandable", "caulk")
    )


def hard() -> Figures:
    cases = {trace_name(trace): (trace, LAG) for trace in hostile.write_all(OUTPUT / "traces")}
    for trace in TRACES:
        if trace_name(trace) in SEVERAL_STREAMS:
            cases |= {f"{trace_name(trace)}, lag {lag}": (trace, lag) for lag in OTHER_LAGS}
    return measure_all(cases, ("expandable", "caulk"))
