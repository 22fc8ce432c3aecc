"""Holds each measurement against its target."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from statistics import geometric_mean

from benches.compare.common import Figures

REPEATING_TRACE, THRASHING_TRACE = "gpt2_fixed", "fsdp_streams"
MIB = 1 << 20
RECORD_MS, QUERY_MS = 0.002, 0.001  # Assumed, until a GPU measures them.
TIE = 0.0025  # Half the precision of the smallest device.


@dataclass(frozen=True)
class Row:
    measure: str
    target: str
    met: bool
    # What each allocator scored, as it is printed.
    cells: dict[str, str]


def each(by_allocator: Figures, show: Callable[[Figures], object]) -> dict[str, str]:
    return {allocator: str(show(figures)) for allocator, figures in by_allocator.items()}


def by_allocator(traces: Figures) -> Figures:
    """Turns {trace: {allocator: figures}} into {allocator: {trace: figures}}."""
    allocators = next(iter(traces.values()))
    return {allocator: {trace: row[allocator] for trace, row in traces.items()} for allocator in allocators}


def mean(traces: Figures, key: str) -> float:
    return geometric_mean(figures[key] for figures in traces.values())


def worst(traces: Figures, key: str) -> float:
    return float(max(figures[key] for figures in traces.values()))


def total(traces: Figures, *keys: str) -> float:
    return float(sum(figures["roomy"][key] for figures in traces.values() for key in keys))


def priced(traces: Figures) -> float:
    return (
        total(traces, "driver_ms")
        + RECORD_MS * total(traces, "records")
        + QUERY_MS * total(traces, "queries")
    )


def waits(traces: Figures) -> int:
    return int(total(traces, "host_waits", "stream_waits"))


def never_above_expandable(traces: Figures) -> bool:
    return all(row["caulk"]["peak"] <= row["expandable"]["peak"] + 0.01 for row in traces.values())


def when_tight(figures: Figures) -> str:
    run = figures["tight"]
    return f"{run['driver_ms']:,.0f} ms, {run['host_waits']} waits" if run["ok"] else "fails"


def placement(traces: Figures) -> Iterator[Row]:
    allocators = by_allocator(traces)
    ours = allocators["caulk"]
    yield Row(
        "Peak over live, geometric mean; worst",
        "at most 1.02; 1.08",
        mean(ours, "peak") <= 1.02 and worst(ours, "peak") <= 1.08,
        each(allocators, lambda rows: f"{mean(rows, 'peak'):.3f}; {worst(rows, 'peak'):.3f}"),
    )
    larger = sum(row["caulk"]["smallest"] > row["expandable"]["smallest"] + TIE for row in traces.values())
    yield Row(
        "Traces on which expandable fits a smaller device",
        "none, and no peak 0.01 over expandable's",
        not larger and never_above_expandable(traces),
        {"caulk": str(larger)},
    )
    yield Row(
        "Smallest device over live, worst trace",
        "at most 1.02",
        worst(ours, "smallest") <= 1.02,
        each(allocators, lambda rows: f"{worst(rows, 'smallest'):.3f}"),
    )
    yield Row("Host and stream waits while there is room", "none", waits(ours) == 0, each(allocators, waits))
    yield Row(
        "Modelled driver time with events, total",
        "at most 0.75 of expandable's",
        priced(ours) <= 0.75 * priced(allocators["expandable"]),
        each(allocators, lambda rows: f"{priced(rows):,.0f} ms"),
    )
    tight, peer = (traces[THRASHING_TRACE][name]["tight"] for name in ("caulk", "expandable"))
    yield Row(
        f"`{THRASHING_TRACE}` on 1.05 times live",
        "a fifth of expandable's driver time, no more waits",
        tight["ok"] and (not peer["ok"] or thrashes_less(tight, peer)),
        each(traces[THRASHING_TRACE], when_tight),
    )
    yield Row(
        f"Driver calls, fences included, in the last quarter of `{REPEATING_TRACE}`",
        "none",
        ours[REPEATING_TRACE]["roomy"]["late_calls"] == 0,
        each(traces[REPEATING_TRACE], lambda figures: figures["roomy"]["late_calls"]),
    )


def thrashes_less(ours: Figures, peer: Figures) -> bool:
    return bool(ours["driver_ms"] <= peer["driver_ms"] / 5 and ours["host_waits"] <= peer["host_waits"])


def hard(traces: Figures) -> Iterator[Row]:
    allocators = by_allocator(traces)
    yield Row(
        "Hard traces: peak over live, geometric mean",
        "no trace 0.01 over expandable; no waits",
        never_above_expandable(traces) and waits(allocators["caulk"]) == 0,
        each(allocators, lambda rows: f"{mean(rows, 'peak'):.3f}"),
    )
    yield Row(
        "Hard traces: smallest device over live, worst",
        "each at most 1.02, or 0.01 over expandable",
        all(
            row["caulk"]["smallest"] <= max(1.02, row["expandable"]["smallest"] + 0.01)
            for row in traces.values()
        ),
        each(allocators, lambda rows: f"{worst(rows, 'smallest'):.3f}"),
    )
    times = [[row[name]["roomy"]["driver_ms"] for name in ("caulk", "expandable")] for row in traces.values()]
    slowest = max(ours / theirs for ours, theirs in times)
    yield Row(
        "Hard traces: driver time over expandable's, worst",
        "at most 1.5",
        slowest <= 1.5,
        {"caulk": f"{slowest:.1f}"},
    )


def latency(traces: Figures) -> Iterator[Row]:
    allocators = by_allocator(traces)
    yield Row(
        "Allocate and free through PyTorch, `CAULK_SITES=0`, geometric mean",
        "at most 0.05 of native over the wrapper's floor",
        mean(allocators["caulk"], "of_native") <= mean(allocators["noop"], "of_native") + 0.05,
        each(allocators, lambda rows: f"{mean(rows, 'of_native'):.2f} ({mean(rows, 'nanoseconds'):.0f} ns)"),
    )


def empty(modes: Figures) -> Iterator[Row]:
    cells = each(modes, lambda figures: f"{figures['of_native']:.2f}")
    cells["native"] += f" ({modes['native']['median']:,.0f} ns); {cells['history']} with stack history"
    cells["caulk"] += f"; {cells['watch']} watching"
    yield Row(
        "`torch.empty` and free, 30 frames deep, everything on",
        "at most 1.0 of native; 1.05 watching",
        modes["caulk"]["of_native"] <= 1.0 and modes["watch"]["of_native"] <= 1.05,
        cells,
    )


def training(modes: Figures) -> Iterator[Row]:
    cells = each(modes, lambda figures: f"{figures['of_native']:.3f}")
    cells["native"] = f"1 ({modes['native']['median']:,.0f} µs); {cells['control']} run again"
    cells["caulk"] += f"; {cells['watch']} watching"
    met = max(modes["caulk"]["of_native"], modes["watch"]["of_native"]) <= 1.01
    yield Row("Step time of a small CPU training loop", "at most 1.01", met, cells)


def tiny(cases: Figures) -> Iterator[Row]:
    ratios = [modes["caulk"]["of_native"] for modes in cases.values()]
    measure = "Tiny NumPy and CPU-tensor operations, 250 frames deep"
    yield Row(
        measure, "at most 1.25", max(ratios) <= 1.25, {"caulk": "; ".join(f"{each:.2f}" for each in ratios)}
    )


def host_memory(figures: Figures) -> Iterator[Row]:
    size, resident = figures["bytes_per_block"], figures["resident_by_thousand_epochs"]
    yield Row(
        "Host memory for each live block", "under 200 bytes", size < 200, {"caulk": f"{size:.0f} bytes"}
    )
    growth = (resident[-1] - resident[0]) / MIB
    yield Row(
        "Host memory, epoch 1,000 to 10,000",
        "flat: under 1 MiB more",
        growth < 1,
        {"caulk": f"{growth:+.2f} MiB"},
    )


def scaling(figures: Figures) -> Iterator[Row]:
    # A logarithm adds a fixed time for each tenfold. Cache misses add more, so the one to hold
    # against is measured: that of native's balanced trees.
    for (fewer, before), (more, after) in pairwise(figures["by_live_blocks"].items()):
        times = {name: (before[name]["nanoseconds"], after[name]["nanoseconds"]) for name in after}
        added = {name: late - early for name, (early, late) in times.items()}
        yield Row(
            f"Time added by going from {int(fewer):,} to {int(more):,} live blocks",
            "logarithmic: at most native's",
            added["caulk"] <= added["native"],
            {
                name: f"{added[name]:+,.0f} ns ({late / early:.2f} times)"
                for name, (early, late) in times.items()
            },
        )
    slowdown = figures["two_threads_over_one"]
    yield Row(
        "Time with a second thread on another device, over time alone",
        "no contention: at most 1.2",
        slowdown["caulk"] <= 1.2,
        {name: f"{value:.2f}" for name, value in slowdown.items()},
    )


def instructions(counts: Figures) -> Iterator[Row]:
    # Once its trees have depth, a logarithm adds the same for each tenfold. A square root triples it.
    added = [after - before for before, after in pairwise(counts.values())]
    first, *_, last = map(int, counts)
    yield Row(
        f"Instructions to free and allocate, at each tenfold from {first:,} to {last:,} live blocks",
        "logarithmic: the last tenfold adds at most 1.25 times the one before",
        added[-1] <= 1.25 * added[-2],
        {"caulk": "; ".join(f"{count:,.0f}" for count in counts.values())},
    )


def rows(results: Figures) -> list[Row]:
    judges = (placement, hard, latency, empty, training, tiny, host_memory, scaling, instructions)
    return [row for judge in judges if judge.__name__ in results for row in judge(results[judge.__name__])]
