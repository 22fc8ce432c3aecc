"""A thread keeps a lock of the loader's while it waits for the GIL, and others train, fail and fork."""

import contextlib
import ctypes
import os
import subprocess
import threading
import time

import torch

SOURCE = r"""
#include <unistd.h>
extern "C" int PyGILState_Ensure();
extern "C" void PyGILState_Release(int);
__attribute__((constructor)) static void start() {
    usleep(20000);
    PyGILState_Release(PyGILState_Ensure());
}
"""


def load_and_unload():
    while not stop.wait(0.001):
        close(ctypes.c_void_p(load(b"./slow.so", os.RTLD_NOW)))
        with no_throwing:
            iterate(visit_slowly, None)


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p)
def visit_slowly(*_):
    """As threadpoolctl does, for scikit-learn."""
    time.sleep(0.02)
    return 1


def fork():
    if not (child := os.fork()):
        os._exit(0)
    statuses.append(os.waitpid(child, 0)[1])


def step(batch):
    model(batch).sum().backward()
    optimizer.step()
    kept.append(torch.ones(1 << 18))
    with no_throwing, contextlib.suppress(torch.OutOfMemoryError):
        storage.resize_(1 << 40)  # It keeps the GIL.


subprocess.run(
    ["g++", "-shared", "-fPIC", "-o", "slow.so", "-xc++", "-"], input=SOURCE, text=True, check=True
)
libc, stop, kept, statuses = ctypes.CDLL(None), threading.Event(), [], []
load, close, iterate = libc.dlopen, libc.dlclose, libc.dl_iterate_phdr
load.restype = ctypes.c_void_p
no_throwing = threading.Lock()  # Some builds of libgcc list the libraries to unwind, even without caulk.
model, loader = torch.nn.Linear(16, 16), torch.utils.data.DataLoader(torch.ones(16, 16), batch_size=4)
optimizer, storage = torch.optim.SGD(model.parameters(), 0.1), torch.empty(1, device="cuda").untyped_storage()
step(next(iter(loader)))  # torch's own late imports are over.
loading = threading.Thread(target=load_and_unload)
loading.start()
for _ in range(8):
    for batch in loader:
        step(batch)
    forking = threading.Thread(target=fork)
    forking.start()
    forking.join()
stop.set()
loading.join()
assert statuses == [0] * 8
