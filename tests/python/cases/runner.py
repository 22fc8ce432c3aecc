"""Runs many scripts under caulk for the price of one `import torch`, by forking for each.

    python runner.py DEVICE SCRIPT:FIXED...

Each run writes its report, and its output as `log`, into a folder named `SCRIPT-FIXED`.
"""

import atexit
import os
import runpy
import sys
from pathlib import Path

import torch
import torch._dynamo  # The first optimizer would import it in every child.

import caulk


def run(script, fixed, device):
    folder = Path(f"{script.stem}-{fixed}").resolve()
    folder.mkdir()
    log = os.open(folder / "log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.environ.update(CAULK_DIR=str(folder), CASE_DEVICE=device, CASE_FIXED=fixed)
    sys.path[0] = str(script.parent)
    caulk.install()
    torch.manual_seed(0)
    runpy.run_path(str(script), run_name="__main__")
    # Tearing torch's modules down would take longer than the script did.
    atexit._run_exitfuncs()
    sys.stdout.flush()
    os._exit(0)


def main(device, *runs):
    failed = False
    for each in runs:
        script, fixed = each.rsplit(":", 1)
        if (child := os.fork()) == 0:
            run(Path(script), fixed, device)
        if os.waitpid(child, 0)[1] != 0:
            print(f"{each} failed:\n{Path(f'{Path(script).stem}-{fixed}/log').read_text()}")
            failed = True
    return failed


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
