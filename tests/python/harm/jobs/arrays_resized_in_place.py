"""NumPy resizes an array only if nothing else refers to it, and until Python 3.11 a tracer does."""

# harm: any_torch

import sys
import threading
import time

import greenlet
import numpy as np
import torch

import caulk


def grown():
    buffer = np.zeros(8)
    buffer.resize(16)
    return buffer


def serve():
    """It is in mid-statement when the watch for stores begins."""
    while not stop.is_set():
        buffer = np.zeros(8)
        # On Python 3.14, NumPy refuses such a call even without caulk.
        buffer.resize(time.sleep(0.002) or 16, refcheck=sys.version_info < (3, 14))
    served.set()


def take_turns():
    """It is in no thread's stack when the watch begins."""
    while True:
        other.parent.switch()
        buffer = np.zeros(8)
        buffer.resize(16)


other = greenlet.greenlet(take_turns)
model, kept, stop, served = torch.nn.Linear(16, 16), [], threading.Event(), threading.Event()
optimizer, thread = torch.optim.SGD(model.parameters(), 0.1), threading.Thread(target=serve, daemon=True)
thread.start()
for _ in range(8):
    for _ in range(4):
        model(torch.from_numpy(grown()).float()).sum().backward()
        other.switch()
        kept.append(torch.ones(1 << 18))
        optimizer.step()
        time.sleep(0.005)
    caulk.epoch()
stop.set()
thread.join()
assert served.is_set()
