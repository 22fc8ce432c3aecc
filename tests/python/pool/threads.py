"""Drives the C interface from several threads on two simulated devices, with real bytes in each block."""

import ctypes
import json
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import simgpu

import caulk

DEVICES, THREADS, STREAMS, STEPS = 2, 6, 3, 1500
EDGE = 512
pointer, size_t = ctypes.c_void_p, ctypes.c_size_t

cuda = ctypes.CDLL("libcuda.so.1")
library = ctypes.CDLL(caulk.library_path())
library.caulk_malloc.restype = pointer
streams = [[] for _ in range(DEVICES)]
live, live_lock = [], threading.Lock()


def make_streams():
    for device in range(DEVICES):
        assert cuda.cudaSetDevice(device) == 0
        for _ in range(STREAMS):
            streams[device].append(pointer())
            assert cuda.cudaStreamCreateWithFlags(ctypes.byref(streams[device][-1]), 1) == 0


def edges(block, size):
    return [block.value, block.value + size - EDGE]


def allocate(rng):
    device, size, mark = rng.randrange(DEVICES), int(2 ** rng.uniform(10, 26)), rng.randrange(256)
    stream = rng.choice(streams[device])
    block = pointer(library.caulk_malloc(size_t(size), device, stream))
    if not block:
        return
    cuda.simgpu_block_allocated(block, size_t(size), stream)
    for edge in edges(block, size):
        assert cuda.cuMemsetD8Async(pointer(edge), mark, size_t(EDGE), stream) == 0
    if rng.random() < 0.3:
        reader = rng.choice(rng.choice(streams))
        library.caulk_record_stream(pointer(block.value + rng.randrange(size)), reader)
        cuda.simgpu_block_shared(block, reader)
        assert cuda.cuMemsetD8Async(block, mark, size_t(EDGE), reader) == 0
    with live_lock:
        live.append((block, size, device, stream, mark))


def free(rng):
    with live_lock:
        if not live:
            return
        block, size, device, stream, mark = live.pop(rng.randrange(len(live)))
    assert all(ctypes.string_at(edge, EDGE) == bytes([mark]) * EDGE for edge in edges(block, size))
    cuda.simgpu_block_freeing(block)
    library.caulk_free(block, size_t(size), device, stream)


def work(seed):
    """Runs on a new thread, which has no current context."""
    rng = random.Random(seed)
    for _ in range(STEPS):
        if rng.random() < 0.002:
            library.caulk_empty_cache()
        (allocate if rng.randrange(160) > len(live) else free)(rng)


make_streams()
for name in sys.argv[1:]:
    simgpu.fail(name, nth=1, error=801)
with ThreadPoolExecutor(THREADS) as pool:
    list(pool.map(work, range(THREADS)))
while live:
    free(random.Random(0))
library.caulk_empty_cache()
held = [simgpu.physical_bytes(device) for device in range(DEVICES)]
print(json.dumps({"fault": simgpu.fault(), "held": held, "counts": simgpu.counts()}))
