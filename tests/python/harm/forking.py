"""Runs many jobs for the price of one `import torch`, by forking for each.

    python forking.py SECONDS JOB...

It starts without caulk, and each child switches that on as the end of `import torch` would. A job runs in
a folder of its name, which also gets its `log` and `status`. It ends after the last `atexit` handler, since
tearing torch's modules down would take longer than most jobs.
"""

import atexit
import contextlib
import os
import runpy
import signal
import site
import sys
import sysconfig
import time
from pathlib import Path

has_passed = False


def leave():
    if has_passed:
        os._exit(0)


def become(job, folder):
    global has_passed
    os.setsid()
    os.chdir(folder)
    with open("log", "wb") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    sys.argv[:], sys.path[0] = [str(job)], str(job.parent)
    os.environ["CAULK"] = "1"
    site.addpackage(sysconfig.get_path("purelib"), "caulk.pth", None)
    assert "libcaulk.so" in Path("/proc/self/maps").read_text(), "caulk did not start"
    try:
        runpy.run_path(str(job), run_name="__main__")
    except SystemExit as request:
        if request.code:
            raise
    has_passed = True
    sys.exit()


def wait(child, seconds):
    deadline = time.monotonic() + seconds
    while (
        not os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT) and time.monotonic() < deadline
    ):
        time.sleep(0.02)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(child, signal.SIGKILL)  # A job that hangs, or the workers that one has left.
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


if __name__ == "__main__":
    atexit.register(leave)  # The first handler is the last to run.
    import torch._dynamo  # noqa: F401  (The first optimizer would import it in every child.)

    seconds = float(sys.argv[1])
    for job in map(Path, sys.argv[2:]):
        folder = Path(job.stem)
        folder.mkdir()
        if (child := os.fork()) == 0:
            become(job, folder)
        (folder / "status").write_text(str(wait(child, seconds)))
