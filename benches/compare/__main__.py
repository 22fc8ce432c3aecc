"""Measures caulk beside PyTorch's allocators, and writes a table and a chart under build/bench."""

import argparse
import hashlib
import json
import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path

import caulk
from benches.compare import chart, criterion, latency, overhead, placement, tables
from benches.compare.common import OUTPUT, ROOT, Figures, MeasurementFailed

PARTS: dict[str, Callable[[], Figures]] = {
    "placement": placement.recorded,
    "hard": placement.hard,
    "latency": latency.recorded,
    "scaling": latency.scaling,
    "empty": overhead.empty,
    "training": overhead.training,
    "host_memory": overhead.host_memory,
    "criterion": criterion.nanoseconds,
}
RESULTS, CHART, PAGE = OUTPUT / "results.json", "performance.png", ROOT / "docs/performance.md"
BEGIN, END = "<!-- make bench-docs writes from here -->\n", "<!-- to here -->\n"


def fingerprint() -> str:
    """Names this build of caulk and the Python that runs it."""
    library = Path(caulk.library_path())
    files = [library, *sorted(library.parent.rglob("*.py"))]
    return hashlib.sha256(b"".join(map(Path.read_bytes, files)) + sys.executable.encode()).hexdigest()


def measure(parts: list[str]) -> Figures:
    """Parts that are not asked for are kept from earlier runs, if those measured the same build."""
    saved = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    if saved.get("build") != (build := fingerprint()):
        saved = {"build": build, "results": {}}
    results: Figures = saved["results"]
    for name in parts:
        began = time.monotonic()
        results[name] = PARTS[name]()
        RESULTS.write_text(json.dumps(saved, indent=1))
        print(f"measured {name} in {time.monotonic() - began:.0f} s", file=sys.stderr)
    return results


def update_docs(text: str) -> None:
    before, rest = PAGE.read_text().split(BEGIN)
    PAGE.write_text(before + BEGIN + text + END + rest.split(END)[1])
    shutil.copy(OUTPUT / CHART, PAGE.with_name(CHART))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benches.compare", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)} (default: all)")
    parser.add_argument(
        "--update-docs", action="store_true", help="also put the figures in docs/performance.md"
    )
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.parts if name not in PARTS]:
        parser.error(f"{unknown[0]} is not one of {', '.join(PARTS)}")

    OUTPUT.mkdir(parents=True, exist_ok=True)
    try:
        results = measure(arguments.parts or list(PARTS))
    except MeasurementFailed as error:
        sys.exit(str(error))
    text = tables.render(results, CHART)
    (OUTPUT / "results.md").write_text(text)
    if "placement" in results:
        chart.draw(results, OUTPUT / CHART)
    print(f"{text}\nThe figures and the chart are in {OUTPUT}.")
    if arguments.update_docs:
        if missing := [name for name in PARTS if name not in results]:
            sys.exit(f"the docs were left alone, because this build has no figures for {', '.join(missing)}")
        update_docs(text)


main()
