"""Follows loops over epochs on a bare interpreter, and prints what was heard in each."""

import json
import sys

from caulk._epochs import callers, loops
from caulk._native import ledger, parking, slices
from caulk._native.parking import Cause


class Dispatcher:
    is_behind = False

    def hear(self, arrival):
        if arrival.cause != Cause.STEP:
            heard.append(Cause(arrival.cause).name.lower())
        elif not heard:
            loop = loops.on_stack(callers.stack_of_thread(arrival.thread))
            heard.append("one pass" if loop and loops.is_one_pass(loop, arrival.thread) else "many")
            heard.append(bool(loop) and loops.follow(loop, arrival.thread, iterations=True, end=True))
        return 0

    def plan(self):
        parking.STEPS.due = parking.ITERATIONS.due = 0

    def failed(self, error):
        heard.append(repr(error))


def steps():
    for _ in range(2):
        parking.stepped(None)


def bar(items):
    for item in items:  # noqa: UP028 (as tqdm has it)
        yield item


def in_local():
    for epoch in range(1000, 1003):
        for _ in range(2):
            steps()
        if epoch % 2:
            continue
        steps()


def in_cell():
    for epoch in range(3):
        steps()
        (lambda: epoch)()


def in_global():
    exec("for epoch in range(3):\n steps()", {"steps": steps})


def in_bar():
    with open(__file__):
        for _, epoch in enumerate(bar(range(3))):  # noqa: B007
            steps()


def in_one(first=1, epochs=1):
    for _ in range(first, epochs + 1):
        steps()


def in_stream(first=0, epochs=sys.maxsize):
    for epoch in range(first, epochs):
        steps()
        if epoch == first:
            return


def in_none(steps_per_epoch=3):
    for _ in range(steps_per_epoch):
        epoch_loss = steps()
    return epoch_loss


ledger.start_attribution()
dispatcher, results = Dispatcher(), {}
parking.open_to(lambda: slices.analyse(dispatcher))
for name, job in [(name, job) for name, job in globals().items() if name.startswith("in_")]:
    heard = results[name] = []
    parking.STEPS.due = 0
    job()
parking.close()
print(json.dumps(results))
