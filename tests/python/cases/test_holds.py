"""A hold keeps every other Python thread out, on each CPython."""

import os
import sys
from pathlib import Path

import pytest

import caulk

pytestmark = pytest.mark.any_torch

OTHER_PYTHONS = filter(None, os.environ.get("TEST_PYTHONS", "").split(os.pathsep))
JOB = """
import gc, json, sys, threading, time, weakref
from caulk._native import heap

def spin():
    global turns
    while not is_over:
        turns += 1

def work(seconds):
    until = time.perf_counter() + seconds
    while time.perf_counter() < until:
        pass

def fail():
    local = threading.Event()
    witnesses.append(weakref.ref(local))
    raise ValueError

if not heap.SUPPORTED:
    sys.exit(print("null"))
turns, is_over, intrusions, intervals, witnesses = 0, False, 0, [], []
threads = [threading.Thread(target=spin) for _ in range(2)]
for thread in threads:
    thread.start()
for interval in (0.005, 0.0002, 0.000001):
    sys.setswitchinterval(interval)
    expected = sys.getswitchinterval(), gc.get_threshold()
    for attempt in range(12):
        sum(range(50_000 * (attempt % 6)))  # Native, so that a request for the GIL may be pending.
        with heap.held():
            before = turns
            with heap.held():
                work(0.002)
            work(0.01)
            collections = gc.get_stats()
            [[] for _ in range(10_000)]
            intrusions += turns != before or gc.get_stats() != collections
        while turns == before:  # The others get their turn again, though this thread never yields.
            pass
    [[] for _ in range(10_000)]
    is_collecting = gc.get_stats() != collections
    intervals.append((sys.getswitchinterval(), gc.get_threshold()) == expected and is_collecting)
is_over = True
try:
    heap.held()(fail)()
except ValueError:
    print(json.dumps([heap.can_hold(), intrusions, all(intervals), witnesses[0]() is None]))
"""


@pytest.mark.parametrize("python", [sys.executable, *OTHER_PYTHONS])
def test_no_other_thread_runs_in_a_hold(run_command, python):
    package = Path(caulk.__file__).parents[1]
    result = run_command(python, "-c", JOB, caulk=None, env={"PYTHONPATH": package}, timeout=60).result()
    if result is None:
        pytest.skip("a free-threaded build has no GIL to hold")
    assert result == [True, 0, True, True]


LINKED_LIST = """
import json, sys
from caulk._native import heap

class Wanted:
    pass

def last_walk(chain):
    with heap.held(), heap.Walker([]) as walker:
        if sys.argv[1] == "sliced":
            walker.survey([Wanted], [[chain]], 60)
            walker.end_survey()
        forest = walker.walk([Wanted], [[chain]], 60)
        return len(forest.objects), forest.counts[0], forest.complete

plain, wanted = None, Wanted()
for _ in range(50_000):
    plain, wanted = [plain], [wanted]
print(json.dumps([last_walk(plain), last_walk(wanted)]))
"""


@pytest.mark.parametrize(("search", "most"), [("sliced", 3000), ("whole", 33_000)])
def test_a_search_is_handed_only_the_start_of_a_linked_list(run_command, search, most):
    plain, wanted = run_command(sys.executable, "-c", LINKED_LIST, search, caulk=None).result()
    assert plain[0] == wanted[0] < most
    assert plain[1] >= 50_000
    assert (plain[2], wanted[2]) == (True, False)
