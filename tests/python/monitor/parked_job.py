"""Tries each rule of parking on a bare interpreter, and prints which held. An argument picks an ending."""

import atexit
import ctypes
import functools
import gc
import itertools
import json
import math
import os
import signal
import sys
import threading
import time
import warnings
from xml.parsers import expat

from caulk._interruptions import attempt
from caulk._native import library, parking, slices


class Dispatcher:
    is_behind = False

    def hear(self, arrival):
        for _ in range(len(wishes)):
            wishes.pop(0)()
        return 0

    def plan(self):
        pass

    def failed(self, error):
        faults.append(type(error).__name__)


def park(task, *, takes_time=True):
    """Gives the task's result, if it came before the job was let go."""
    results = []
    wishes.append(lambda: (takes_time and slices.take_time(), slices.later(lambda: results.append(task()))))
    parking.park(takes_time)
    return results[0] if results else None


def spin(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        pass


def check_exceptions_wait_for_the_job():
    def interrupted():
        if number:
            os.kill(os.getpid(), number)
        else:
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(job), ctypes.py_object(KeyboardInterrupt)
            )
        time.sleep(0.02)
        order.append("analysed")

    order, job = [], threading.get_ident()
    for number in (signal.SIGTERM, signal.SIGALRM, None):
        if number:
            signal.signal(number, signal.default_int_handler)
        try:
            park(interrupted)
            time.sleep(0)
        except KeyboardInterrupt:
            order.append("raised")
    return order == ["analysed", "raised"] * 3


def check_a_fault_stays_in_the_analysis():
    return park(lambda: 1 / 0) is None and faults.pop() == "ZeroDivisionError" and park(lambda: 1) == 1


def check_an_error_from_a_native_frame_is_not_the_jobs():
    def fail(handler):
        parser = expat.ParserCreate()  # Like Cython, it adds a frame of its own to a traceback.
        parser.StartElementHandler = handler
        return attempt(lambda: parser.Parse("<a/>"))

    raise_bare = ctypes.PYFUNCTYPE(None, *[ctypes.py_object] * 3)(("PyErr_SetNone", ctypes.pythonapi))
    return type(fail(int)) is TypeError and type(fail(functools.partial(raise_bare, OSError))) is OSError


def check_threading_counts_no_thread():
    parking.watch(False, math.inf)
    return park(threading.active_count) == 1 and len(os.listdir("/proc/self/task")) > 1


def check_a_fork_meets_no_thread_and_the_watcher_comes_back():
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        for _ in range(50):
            park(int)
            os.waitpid(os.fork() or os._exit(0), 0)
    struck = threading.Event()
    wishes.append(struck.set)
    parking.watch(False, 0)
    return not warned and struck.wait(60)


def check_a_fork_waits_for_an_analysis_that_rests():
    def search():
        while not slices.is_awaited():
            slices.rest()
        order.append("analysed")

    order = []
    park(search, takes_time=False)
    order.append("let go")
    os.waitpid(os.fork() or os._exit(park(lambda: 7)), 0)
    return order == ["let go", "analysed"]


def check_a_child_can_park():
    return os.waitstatus_to_exitcode(os.waitpid(os.fork() or os._exit(park(lambda: 7)), 0)[1]) == 7


def check_the_job_goes_on_beside_an_analysis_that_overruns():
    def overrun():
        while not has_gone_on:
            pass
        return "late"

    has_gone_on = []
    has_gone_on.append(park(overrun, takes_time=False))
    return has_gone_on == [None] and park(lambda: 1) == 1


def check_finalizers_run_on_the_jobs_thread():
    class Bound:
        def __del__(self):
            places.append(threading.get_ident())

    places, thresholds = [], gc.get_threshold()
    for _ in range(300):
        garbage = Bound()
        garbage.cycle = garbage
        park(lambda: len([[] for _ in range(3000)]))
    del garbage
    gc.collect()
    return places == [threading.get_ident()] * 300 and gc.get_threshold() == thresholds


def check_a_collection_that_is_due_waits_for_the_job():
    def note(phase, info):
        places.add(threading.get_ident())

    places, before = set(), gc.get_threshold()
    gc.set_threshold(5, 0)
    gc.callbacks.append(note)
    for _ in range(50):  # No bytecode runs between the allocations and the parking.
        list(itertools.chain(map(set, [()] * 20), map(parking.park, [True])))
    gc.callbacks.remove(note)
    gc.set_threshold(*before)
    return places <= {threading.get_ident()}  # A free-threaded build puts off small collections.


def is_collecting():
    before = gc.get_stats()
    kept = [[] for _ in range(200_000)]
    return bool(kept) and gc.get_stats() != before


def check_the_job_reads_and_sets_its_own_threshold():
    def tune():
        saved = gc.get_threshold()
        gc.set_threshold(*(each * 100 for each in saved))
        raised = gc.get_threshold()
        gc.set_threshold(0)
        off = gc.get_threshold()
        gc.set_threshold(*saved)
        return saved, raised, off, gc.get_threshold()

    return park(tune) == tune() and is_collecting()


def check_a_threshold_that_is_set_does_not_end_the_pause():
    before = gc.get_threshold()
    held = park(lambda: gc.set_threshold(7) or is_collecting()) is False
    held &= gc.get_threshold() == (7, *before[1:])
    gc.set_threshold(*before)
    return held


def check_no_threshold_of_the_jobs_is_taken_for_the_pause():
    before = gc.get_threshold()
    gc.set_threshold(2**31 - 2)
    gc.set_threshold(*before)
    return is_collecting()


def check_a_bad_threshold_is_refused():
    def refusals():
        return [type(attempt(functools.partial(gc.set_threshold, *each))) for each in bad]

    bad, before = [(), ("5",), (1, 2, 3, 4), (2**31,)], gc.get_threshold()
    return park(refusals) == refusals() == [TypeError] * 3 + [OverflowError] and gc.get_threshold() == before


def check_a_thread_may_tune_the_collector_beside_analyses():
    def tune():
        for young in itertools.cycle(range(50, 60)):
            gc.set_threshold(young)
            if gc.get_threshold()[0] != young or not gc.isenabled():
                surprises.append("threshold")
            gc.disable()
            if gc.isenabled():
                surprises.append("switch")
            gc.enable()
            if is_over:
                return

    def note(phase, info):
        if threading.get_ident() not in ours:
            surprises.append("collection")

    surprises, is_over, before = [], False, gc.get_threshold()
    (tuner := threading.Thread(target=tune)).start()
    ours = {threading.get_ident(), tuner.ident}
    gc.callbacks.append(note)
    for _ in range(40):
        park(lambda: len([[] for _ in range(20_000)]))
    is_over = True
    tuner.join()
    gc.callbacks.remove(note)
    gc.set_threshold(*before)
    return not surprises and is_collecting()


def check_the_collector_is_the_jobs_to_switch():
    before = gc.get_threshold()
    held = [park(gc.isenabled) is True, park(gc.disable) is None and not gc.isenabled()]
    park(lambda: (gc.enable(), gc.set_threshold(1234)))
    held += [gc.isenabled(), gc.get_threshold()[0] == 1234]
    gc.set_threshold(*before)
    return all(held)


def check_a_rest_gives_the_collector_back():
    def search():
        while not is_seen:
            slices.rest()

    is_seen, deadline = False, time.monotonic() + 60
    park(search, takes_time=False)
    while not is_collecting() and time.monotonic() < deadline:
        time.sleep(0.001)
    is_seen = True
    return time.monotonic() < deadline and park(is_collecting) is False


def check_a_profiler_hears_nothing_of_the_analysis():
    import cProfile
    import pstats

    with cProfile.Profile() as profile:
        park(lambda: spin(0.001))
    return {"park", "spin"} & {name for _, _, name in pstats.Stats(profile).stats} == {"park"}


def check_the_recursion_depth_is_the_analysis_own():
    def descend(levels, then):
        return descend(levels - 1, then) if levels else then()

    return descend(900, lambda: park(lambda: descend(900, lambda: True)))


def check_files_are_opened_apart_from_the_jobs():
    def open_one():
        with open(os.devnull) as file:
            return os.path.exists(f"/proc/{os.getpid()}/fd/{file.fileno()}")

    return park(open_one) is True and park(lambda: parking.apart(open_one)) is False


def end_epochs_through_exit():
    """With the GIL and without, on daemon threads that Python ends as it finalises."""

    def end_epochs(end):
        while True:
            wishes[1:] = [lambda: spin(0.001)]
            end()

    parking.watch(False, math.inf)
    for end in (library.load().caulk_epoch, ctypes.PyDLL(library.load()._name).caulk_epoch) * 2:
        threading.Thread(target=end_epochs, args=(end,), daemon=True).start()
    time.sleep(0.02)


def fork_beside_a_stuck_analysis():
    park(threading.Event().wait, takes_time=False)
    child = os.fork() or os._exit(not is_collecting())
    os._exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))


def tune_through_forks_and_exit():
    """A child, or a finalizer at exit, sets the threshold that a thread was setting when it was stopped."""

    class Restorer:
        def __del__(self, restore=gc.set_threshold):
            restore(700)

    exec("def tune(set_threshold):\n while True: set_threshold(700)", apart := {})
    for _ in range(2):
        threading.Thread(target=apart["tune"], args=(gc.set_threshold,), daemon=True).start()
    wishes.append(Restorer())
    warnings.simplefilter("ignore")
    for _ in range(10):
        os.waitpid(os.fork() or os._exit(0), 0)


def outlive_python():
    """The clock strikes after Python has gone, and nothing has told the library."""
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc.usleep, ctypes.c_void_p(400_000), None)
    atexit.unregister(parking.close)
    parking.watch(False, 0.2)


wishes, faults, dispatcher = [], [], Dispatcher()
os.register_at_fork(after_in_child=lambda: gc.set_threshold(*gc.get_threshold()))
os.register_at_fork(
    before=parking.before_fork,
    after_in_parent=parking.after_fork_in_parent,
    after_in_child=parking.after_fork_in_child,
)
atexit.register(parking.close)
parking.open_to(lambda: slices.analyse(dispatcher))
if sys.argv[1:]:
    {
        "exit": end_epochs_through_exit,
        "outlive": outlive_python,
        "stuck": fork_beside_a_stuck_analysis,
        "tune": tune_through_forks_and_exit,
    }[sys.argv[1]]()
else:
    checks = {name[6:]: check for name, check in globals().copy().items() if name.startswith("check_")}
    print(json.dumps({name: check() for name, check in checks.items()} | {"no_other_fault": not faults}))
