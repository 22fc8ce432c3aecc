"""A child inherits the loader's lock from a thread that it lacks, and then leaks through `malloc`."""

import ctypes
import gc
import os
import threading
import time

import torch

# harm: any_torch


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p)
def visit(*_):
    """As threadpoolctl does, for scikit-learn."""
    is_listing.set()
    has_forked.wait()
    return 1


def epoch():
    for batch in loader:
        model(batch)
        optimizer.step()
        ctypes.memset(malloc(8 << 20), 1, 8 << 20)


libc, is_listing, has_forked = ctypes.CDLL(None), threading.Event(), threading.Event()
malloc, iterate = libc.malloc, libc.dl_iterate_phdr
malloc.restype = ctypes.c_void_p
model, loader = torch.nn.Linear(16, 16), torch.utils.data.DataLoader(torch.ones(16, 16), batch_size=4)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
torch.set_num_threads(1)
epoch()  # torch's own late imports are over.
threading.Thread(target=iterate, args=(visit, None)).start()
is_listing.wait()
if not (child := os.fork()):
    for _ in range(12):
        epoch()
    deadline = time.monotonic() + 10
    before, kept = gc.get_stats(), []
    while gc.get_stats() == before and time.monotonic() < deadline:
        kept += [[] for _ in range(10_000)]
        time.sleep(0.1)
    os._exit(gc.get_stats() == before)
has_forked.set()
assert os.waitpid(child, 0)[1] == 0, "the child's collector was left paused"
