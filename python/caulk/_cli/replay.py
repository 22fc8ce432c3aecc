"""Say what a job would need under caulk, from a trace or a PyTorch memory snapshot. Needs no GPU."""

import argparse
import signal
import sys
from pathlib import Path


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path",
        metavar="FILE",
        type=Path,
        help="a trace that CAULK_TRACE=1 recorded, or a pickle from torch.cuda.memory._dump_snapshot()",
    )


def main(arguments: argparse.Namespace) -> int:
    from caulk._replay import text
    from caulk._replay.estimate import ReplayError, estimate

    # Python would not see Ctrl-C until the library returns.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        estimates = estimate(arguments.path)
    except ReplayError as error:
        print(f"caulk replay: {arguments.path}: {error}", file=sys.stderr)
        return 1
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    print(*("\n".join(text.lines(each)) for each in estimates), text.MODELLED, sep="\n\n")
    return 0
