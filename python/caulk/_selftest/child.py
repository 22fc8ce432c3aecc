"""Runs one task: `python -m caulk._selftest.child MODULE.FUNCTION ALLOCATOR SECONDS RESULT_FILE`."""

import faulthandler
import importlib
import json
import os
import sys
import traceback
from pathlib import Path

import caulk
from caulk._selftest import driver
from caulk._selftest.outcome import CannotCheck, CheckFailed, Figures


def require_allocator(wanted: str) -> None:
    """Asks the driver, not the allocator: a caulk that had stepped aside would pass every check."""
    import torch

    is_ours = wanted in ("caulk", "spilling")
    if is_ours:
        caulk.install()  # Under `pip install --target`, CAULK=1 alone does nothing.
    probe = torch.empty(4 << 20, dtype=torch.uint8, device="cuda")
    torch.cuda.synchronize()  # Makes the context current on this thread.
    if is_ours or wanted == "expandable":
        as_wanted = driver.is_mapped(probe.data_ptr())
    else:
        as_wanted = torch.cuda.get_allocator_backend() == wanted
    if not as_wanted:
        raise CheckFailed(f"{wanted} is not the allocator that places tensors here; the log says why")


def run(task: str, allocator: str) -> Figures:
    module, _, function = task.partition(".")
    # Older versions of torch are not deterministic without it.
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    try:
        simulated = driver.is_simulated()
        if allocator != "none":
            require_allocator(allocator)
        figures = getattr(importlib.import_module(f"caulk._selftest.{module}"), function)()
    except CannotCheck as error:
        return {"skipped": str(error)}
    except Exception as error:
        traceback.print_exc()
        kind = "" if isinstance(error, CheckFailed) else f"{type(error).__name__}: "
        return {"failed": kind + str(error).strip().partition("\n")[0]}
    return {"figures": figures, "simulated": simulated}


def main(task: str, allocator: str, seconds: str, result_file: str) -> None:
    faulthandler.enable()
    faulthandler.dump_traceback_later(max(float(seconds) - 1, 1))  # Shows where a task hung.
    Path(result_file).write_text(json.dumps(run(task, allocator)))


if __name__ == "__main__":
    main(*sys.argv[1:])
