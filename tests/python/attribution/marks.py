"""Finds the lines of a job that end in `at: NAME`."""

import re
from pathlib import Path

JOBS = Path(__file__).parent / "jobs"


def marked_lines(path):
    lines = enumerate(path.read_text().splitlines(), 1)
    return {mark[1]: number for number, line in lines if (mark := re.search(r" at: (\w+)$", line))}
