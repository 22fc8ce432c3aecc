"""Runs the Rust microbenchmarks."""

import re
import subprocess

from benches.compare.common import ROOT, Figures, MeasurementFailed

RESULT = re.compile(r"^test (.+?) \.\.\. bench:\s+([\d,.]+) ns/iter", re.MULTILINE)


def nanoseconds() -> Figures:
    command = ["cargo", "bench", "--locked", "--quiet", "--", "--output-format", "bencher"]
    output = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout
    if not (results := RESULT.findall(output)):
        raise MeasurementFailed(f"cargo bench printed no result:\n{output}")
    return {name: float(time.replace(",", "")) for name, time in results}
