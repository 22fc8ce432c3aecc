"""Has stores watched on a bare interpreter, and prints which checks held. `python watched_job.py`

A line that should be caught ends in `# stores`.
"""

import _thread
import atexit
import collections
import ctypes
import dataclasses
import functools
import gc
import heapq
import json
import os
import queue
import signal
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

from caulk._diagnosis.advice.adviser import Adviser
from caulk._holders.search import weigh
from caulk._native import heap, ledger, parking, slices, stores
from caulk._stores import watcher

BULK = 100_000
SLOT = {10: 64, 11: 72, 12: 72}.get(sys.version_info.minor, 88)


class Dispatcher:
    is_behind = False

    def hear(self, arrival):
        slices.take_time()
        while wishes:
            slices.later(wishes.pop())
        return 0

    def plan(self):
        pass

    def failed(self, error):
        sys.excepthook(type(error), error, error.__traceback__)


def park(task):
    results = []
    wishes.append(lambda: results.append(task()))
    parking.park(True)
    return results[0]


class Watch:
    """On whatever `grow` makes grow."""

    def __init__(self, grow, steps=0):
        self.adviser, self.steps = Adviser(), steps
        grow()
        counts = park(lambda: weigh({})[0])
        grow()
        (mass,) = park(lambda: weigh(counts)[1])
        self.holder = mass.holder
        assert self.advice().store is None

    def advice(self):
        def read():
            with self.adviser.open(self.steps):
                return self.adviser.read(self.holder)

        return park(read)

    def is_caught(self):
        fix = self.advice().observed_fix
        return fix is not None and fix.evidence == "observed" and fix.source.endswith("# stores")

    def end(self):
        return park(self.adviser.watcher.collect)


def caught(grow):
    watch = Watch(grow)
    grow()
    return watch.is_caught()


def entry():
    return bytes(BULK) + os.urandom(8)


def is_traced():
    ctypes.pythonapi.PyThreadState_Get.restype = ctypes.c_size_t
    return ctypes.c_size_t.from_address(ctypes.pythonapi.PyThreadState_Get() + SLOT).value != 0


def spin(lines):
    for _ in range(lines // 2):
        pass


class Box:
    pass


@dataclasses.dataclass(slots=True)
class Slotted:
    rows: tuple = ()


class Rows(list):
    def __len__(self):
        raise AssertionError("the job's code was run")


def check_each_kind_of_container():
    box, verdicts = Box(), []

    def append(kept):
        kept.append(entry())  # stores
        spin(4)

    def prepend(kept):
        kept.appendleft(entry())  # stores

    def push(kept):
        heapq.heappush(kept, entry())  # stores

    def add(kept):
        return kept.add(entry())  # stores

    def put(kept):
        kept[os.urandom(8)] = entry()  # stores
        spin(4)

    kinds = [(list, append), (Rows, append), (list, push), (collections.deque, prepend), (set, add)]
    for kind, store in [*kinds, (dict, put), (collections.OrderedDict, put), (collections.Counter, put)]:
        box.kept = kind()
        verdicts.append(caught(lambda store=store: store(box.kept)))
    return all(verdicts) or verdicts


def check_a_functions_variable():
    kept = []
    watch = Watch(functools.partial(lambda rows: rows.append(entry()), kept))
    kept.append(entry())  # stores
    return watch.holder.path == "kept[*]" and watch.is_caught()


class Holder:
    rows = None


def check_a_global():
    def grow():
        GLOBAL["rows"].append(entry())  # stores

    return caught(grow)


def check_a_tuple_that_is_replaced():
    box = Slotted()

    def grow():
        box.rows += (entry(), entry())  # stores
        spin(4)

    return caught(grow)


def check_an_owner_that_is_replaced():
    def grow():
        later = Box()
        later.rows = [*Holder.rows.rows, entry()]
        Holder.rows = later  # stores

    Holder.rows = Box()
    Holder.rows.rows = []
    return caught(grow)


def check_a_librarys_line_is_named_beside_the_users():
    waiting = queue.Queue()

    def grow():
        waiting.put(entry())  # stores

    watch = Watch(grow)
    grow()
    store = watch.advice().observed_fix.store
    return watch.is_caught() and (store.file, store.function) == (queue.__file__, "_put")


def check_with_no_line_of_the_users_the_librarys_is_named():
    waiting = queue.Queue()
    with ThreadPoolExecutor(1) as pool:
        watch = Watch(lambda: pool.submit(waiting.put, entry()).result())
        pool.submit(waiting.put, entry()).result()
    fix = watch.advice().observed_fix
    return (fix.file, fix.source, fix.store) == (queue.__file__, "self.queue.append(item)", None)


def check_threads_old_and_new():
    kept = []

    def grow():
        kept.append(entry())  # stores

    def on_a_new_thread():
        thread = threading.Thread(target=grow)
        thread.start()
        thread.join()

    with ThreadPoolExecutor(1) as pool:
        return caught(lambda: pool.submit(grow).result()) and caught(on_a_new_thread)


def check_an_entry_that_leaves_does_not_count():
    kept = []

    def grow():
        kept.append(entry())  # stores

    watch = Watch(grow)
    for turn in range(2):
        kept.append(Box())
        kept.pop()
        spin(100_000)
        if turn == 0 and watch.advice().store is not None:
            return False
    grow()
    return watch.is_caught()


def check_tracing_ends_with_the_answer_and_with_the_budget():
    kept = []
    watch = Watch(lambda: kept.append(entry()))
    states = [is_traced()]
    spin(watcher._BURST + 1000)
    states.append(is_traced())
    watch.advice()
    states.append(is_traced())
    kept.append(entry())
    spin(50_000)
    return [*states, is_traced()] == [True, False, True, False]


def check_the_step_that_stores_is_learnt_between_bursts():
    kept, traced = [], []

    def grow():
        kept.append(entry())  # stores

    watch = Watch(grow)
    for step in range(1, 13):
        if step % 4 == 0:
            grow()
            spin(50_000)
        parking.stepped(None)
        traced += [step] * is_traced()
    return traced == [1, 2, 7] and watch.is_caught()


def check_nothing_is_kept_alive_or_read_after_its_death():
    box = Box()
    box.kept = collections.deque()
    watch = Watch(lambda: box.kept.append(entry()))
    dead = [weakref.ref(box), weakref.ref(box.kept)]
    box = None
    if any(each() is not None for each in dead):
        return False
    for number in range(20_000):
        others = [[number], {number: 0}, Box(), collections.deque([number])]
        others[0].append(others)
    return is_traced() and watch.end() == []


def check_a_path_may_be_torn_up_in_any_way():
    box = Box()
    box.table = {"rows": [[]]}
    watch = Watch(lambda: box.table["rows"][0].append(entry()))
    for other in (None, 7, "text", (), [], [0], {}, {"rows": 0}, {"rows": []}, {"rows": [Box]}, Box, box):
        box.table = other
        del box.table
        box.__dict__ = {"other": other, "table": other}
    return is_traced() and watch.end() == []


def check_the_job_cannot_tell():
    kept, heard = [], []
    watch = Watch(lambda: kept.append(entry()))
    sys.setprofile(lambda frame, event, _: heard.append(frame.f_code.co_name))
    kept.append(entry())
    seen = is_traced(), sys.gettrace(), sys._getframe().f_trace
    spin(50_000)
    spin(2)
    sys.setprofile(None)
    return seen == (True, None, None) and heard.count("spin") == 4 and len(watch.end()) == 1


def check_the_jobs_tracer_comes_first():
    kept, lines = [], []

    def tracer(frame, event, _):
        lines.append(event)
        return tracer if frame.f_code is spin.__code__ else None

    def events():
        lines.clear()
        spin(6)
        return lines.count("line")

    watch = Watch(lambda: kept.append(entry()))
    sys.settrace(tracer)
    counts = [events()]
    watch.advice()
    kept.append(entry())
    counts.append(events())
    caught_any = watch.end()
    counts.append(events())
    still = sys.gettrace()
    sys.settrace(None)
    return counts == [7] * 3 and still is tracer and not caught_any and not is_traced()


def check_a_child_is_not_watched():
    kept = []
    watch = Watch(lambda: kept.append(entry()))
    if (child := os.fork()) == 0:
        os._exit(is_traced())
    kept.append(entry())  # stores
    return os.waitpid(child, 0)[1] == 0 and watch.is_caught()


def check_text_is_not_built_in_quadratic_time():
    kept, text = [], ""
    watch = Watch(lambda: kept.append(entry()))
    for _ in range(1000):
        text += "more" * 25
    return is_traced() == (sys.version_info[:2] != (3, 11)) and watch.end() == []


def check_a_dictionary_with_gaps_costs_no_more():
    kept = dict.fromkeys(range(600_000))
    for number in range(300_000):
        del kept[number]

    def grow():
        kept[os.urandom(8)] = entry()  # stores

    watch = Watch(grow)
    grow()
    looks = park(lambda: heap.held()(stores.end)().looks)
    watch.end()
    return looks < 50_000 or looks


def check_an_audit_hook_costs_no_signal_and_no_thread():
    """From 3.12 it runs whenever tracing is switched, where exceptions are dropped and threads may end."""
    kept, caught = [], []

    def interrupt(*_):
        raise KeyboardInterrupt

    class Signaller:
        # An operator, unlike a call, is followed by no look for signals.
        __matmul__ = staticmethod(ctypes.pythonapi["raise"])

    def signalled():
        Signaller() @ signal.SIGUSR1.value
        kept.clear()

    sys.addaudithook(lambda event, _: event == "sys.settrace" and spin(3000))
    signal.signal(signal.SIGUSR1, interrupt)
    watch, interval = Watch(lambda: kept.append(entry())), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    for _ in range(20):
        try:
            _thread.start_new_thread(kept.count, (None,))
            signalled()
            spin(100)
        except KeyboardInterrupt:
            caught.append(True)
    sys.setswitchinterval(interval)
    watch.end()
    return len(caught) == 20 or len(caught)


def check_an_audit_hook_that_refuses_is_asked_once():
    """It is the last, since a hook stays."""
    kept, refusals, unraised = [], [], []

    def refuse(event, _):
        if event == "sys.settrace":
            refusals.append(event)
            raise RuntimeError("no tracing here")

    watch = Watch(lambda: kept.append(entry()))
    sys.unraisablehook = unraised.append
    sys.addaudithook(refuse)
    kept.append(entry())
    spin(50_000)
    watch.advice()
    return (len(refusals) <= 1 and not unraised) or [len(refusals), len(unraised)]


def run(check):
    Holder.rows = None
    gc.collect()
    return check()


wishes, dispatcher, GLOBAL = [], Dispatcher(), {"rows": []}
os.register_at_fork(
    before=parking.before_fork,
    after_in_parent=parking.after_fork_in_parent,
    after_in_child=parking.after_fork_in_child,
)
atexit.register(parking.close)
ledger.start_attribution()
parking.open_to(lambda: slices.analyse(dispatcher))
checks = {name[6:]: check for name, check in globals().copy().items() if name.startswith("check_")}
print(json.dumps({name: run(check) for name, check in checks.items()}))
Watch(lambda: GLOBAL["rows"].append(entry()))  # It is still on at exit.
