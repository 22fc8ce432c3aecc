"""Draws memory and time for each recorded trace."""

from collections.abc import Callable
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benches.compare.common import Figures

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = {"caulk": "#0072B2", "expandable": "#E69F00", "native": "#999999"}
LABELS = {"caulk": "caulk", "expandable": "expandable_segments", "native": "PyTorch's default"}
BAR = 0.27


def panel(axes: Axes, title: str, traces: Figures, value: Callable[[Figures], float], digits: int) -> None:
    for offset, (allocator, colour) in enumerate(COLOURS.items(), start=-1):
        values = [value(row[allocator]) for row in traces.values()]
        places = [index + offset * BAR for index in range(len(values))]
        bars = axes.barh(places, values, BAR, color=colour, label=LABELS[allocator])
        axes.bar_label(bars, fmt=f"%.{digits}f", padding=2, fontsize=8)
    axes.set_title(title, fontsize=10, loc="left")
    axes.set_yticks(range(len(traces)), list(traces))
    axes.margins(x=0.14, y=0.02)
    axes.set_xticks([])
    axes.tick_params(left=False)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def draw(results: Figures, path: Path) -> None:
    placement = results["placement"]
    panels: list[tuple[str, Figures, Callable[[Figures], float], int]] = [
        ("Peak memory above live bytes, %", placement, lambda figures: 100 * (figures["peak"] - 1), 1),
        (
            "Smallest device above live bytes, %",
            placement,
            lambda figures: 100 * (figures["smallest"] - 1),
            1,
        ),
    ]
    if "latency" in results:
        panels.append(
            ("Allocate and free, ns", results["latency"], lambda figures: figures["nanoseconds"], 0)
        )
    figure = Figure(figsize=(11, 6), layout="constrained")
    all_axes = figure.subplots(1, len(panels), sharey=True)
    for axes, arguments in zip(all_axes, panels, strict=True):
        panel(axes, *arguments)
    all_axes[0].invert_yaxis()
    figure.suptitle("Traces replayed through PyTorch on the simulated GPU (shorter is better)")
    figure.legend(
        *all_axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False
    )
    figure.savefig(path, dpi=110)
