"""Compares captured stacks with the interpreter's own. It needs no torch, so any Python can run it."""

import asyncio
import atexit
import ctypes
import gc
import json
import os
import sys
import threading
import time

from caulk._native import ledger, library

results = {}
capture = library.function("caulk_private_current_site", ctypes.c_uint32)  # Releases the GIL.


def here():
    site, frame, expected = capture(), sys._getframe(1), []
    while frame:
        expected.append((frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name))
        frame = frame.f_back
    return site, expected


def matches(site, expected):
    return [(frame.file, frame.line, frame.function) for frame in ledger.site(site).frames[1:]] == expected


def nest(depth, call):
    return nest(depth - 1, call) if depth else call()


class Odd:
    """A hot `__init__`, a generator and a callback from C each add unusual frames."""

    def __init__(self):
        self.seen = next(map(lambda _: next(here() for _ in [1]), [1]))


async def coroutine():
    await asyncio.sleep(0)
    return here()


def in_handler():
    try:
        raise ValueError
    except ValueError:
        return [
            here()
            # Far from the line before, and then back, as the line table sees it.
            for _ in range(1)
        ][-1]


def run_source(source, name):
    scope = {"here": here}
    exec(compile(source, name, "exec"), scope)
    return scope["seen"]


def under_load():
    seen, stop = [], threading.Event()

    def walk():
        seen.extend(nest(turn % 20, Odd).seen for turn in range(400))

    def churn():
        while not stop.is_set():
            run_source("seen = here()", "churn.py")
            gc.collect(0)

    sys.setswitchinterval(1e-5)
    walkers, churner = [threading.Thread(target=walk) for _ in range(3)], threading.Thread(target=churn)
    for thread in [churner, *walkers]:
        thread.start()
    for thread in walkers:
        thread.join()
    stop.set()
    churner.join()
    sys.setswitchinterval(5e-3)
    return [matches(*pair) for pair in seen]


def keep_capturing():
    depth = 0
    while True:
        depth = (depth + 1) % 100
        nest(depth, capture)


def in_forked_children():
    """Another thread is in and out of the library's locks all the while."""
    statuses = []
    for _ in range(10):
        if (child := os.fork()) == 0:
            os._exit(0 if matches(*run_source("seen = here()", "child.py")) else 1)
        statuses.append(os.waitpid(child, 0)[1])
        time.sleep(0.001)
    return statuses


def report():
    results["after_exit"] = capture()
    print(json.dumps(results))


atexit.register(report)  # Runs after the library's own, which is registered later.
results["refusal"] = ledger.start_attribution()["sites"]
results["shapes"] = {
    "plain": matches(*here()),
    "nested": matches(*nest(30, here)),
    "odd": all(matches(*Odd().seen) for _ in range(100)),
    "coroutine": matches(*asyncio.run(coroutine())),
    "handler": matches(*in_handler()),
    "long file": matches(*run_source("x = 1\n" * 400 + "\n" * 5000 + "seen = here()", "long.py")),
    "wide names": matches(*run_source("def 訓練(): return here()\nseen = 訓練()", "/données/🐍.py")),
}
results["short_lived"] = [matches(*run_source("\n" * n + "seen = here()", f"{n}.py")) for n in range(300)]
results["recompiled_sites"] = len({run_source("seen = here()", "same.py")[0] for _ in range(100)})
results["under_load"] = under_load()

sys.setrecursionlimit(10_000)
deep = ledger.site(nest(5000, capture))
results["deep"] = {"frames": len(deep.frames), "truncated": deep.truncated}

threading.Thread(target=keep_capturing, daemon=True).start()
results["forks"] = in_forked_children()
