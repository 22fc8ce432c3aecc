"""Print the findings of the latest run in a folder, and each epoch's peak by site."""

import argparse
import os
import sys
from pathlib import Path

from caulk._report import reading, summary


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path",
        metavar="DIR",
        type=Path,
        nargs="?",
        default=os.environ.get("CAULK_DIR") or "caulk-reports",
        help="a report folder, or one file in it (default: CAULK_DIR, or caulk-reports)",
    )


def main(arguments: argparse.Namespace) -> int:
    try:
        for index, file in enumerate(reading.latest_run(arguments.path, complain)):
            lines = summary.lines(file.origin, reading.records(file.path, complain))
            report = "\n" * bool(index) + "\n".join(lines)
            # A path or a source line may have letters that this terminal's encoding lacks.
            encoding = sys.stdout.encoding
            print(report.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:  # `head` has seen enough. Python would complain again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (reading.ReportError, OSError) as error:
        complain(str(error))
        return 1
    return 0


def complain(message: str) -> None:
    print(f"caulk report: {message}", file=sys.stderr)
