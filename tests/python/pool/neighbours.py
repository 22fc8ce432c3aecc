"""The pool beside other users of the driver. Each situation runs in a child forked after one import of torch.

Runs those that are named, or all. Prints, for each, what it returned or raised, and its stderr.
"""

import ctypes
import json
import os
import random
import sys
import threading
import traceback
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

import simgpu
import torch

import caulk

MIB, GIB = 1 << 20, 1 << 30
GLOBAL, RELAXED, BLOCKING, NON_BLOCKING = 0, 2, 0, 1
NOT_READY, WRONG_THREAD = 600, 908
PER_THREAD = 2
SITUATIONS = []
driver, libc = ctypes.CDLL("libcuda.so.1"), ctypes.CDLL(None)
libc.getenv.restype = ctypes.c_char_p


def situation(function):
    SITUATIONS.append(function)
    return function


def block(size, device="cuda"):
    return torch.empty(size, dtype=torch.uint8, device=device)


def count(name):
    return simgpu.counts().get(name, 0)


def on_a_thread(function):
    results = []
    thread = threading.Thread(target=lambda: results.append(function()), daemon=True)
    thread.start()
    thread.join(30)
    return results


def churn():
    """Makes the pool want fences, and returns how many it recorded."""
    before, rng, live = count("cuCtxRecordEvent"), random.Random(0), []
    streams = [torch.cuda.Stream() for _ in range(3)]
    for _ in range(100):
        with torch.cuda.stream(rng.choice(streams)):
            live.append(block(rng.randint(8, 96) * MIB).zero_())
        if len(live) > 8:
            live.pop(rng.randrange(len(live)))
    return count("cuCtxRecordEvent") - before


def foreign_stream(flags=NON_BLOCKING, device=0):
    stream, context = ctypes.c_void_p(), ctypes.c_void_p()
    assert not driver.cuInit(0) and not driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
    driver.cuCtxPushCurrent_v2(context)
    assert not driver.cuStreamCreate(ctypes.byref(stream), flags)
    driver.cuCtxPopCurrent_v2(ctypes.byref(context))
    return stream


def end_capture(stream):
    return driver.cuStreamEndCapture(stream, ctypes.byref(ctypes.c_void_p()))


@contextmanager
def capture(stream, mode=RELAXED, begin=driver.cuStreamBeginCapture_v2):
    """The default `begin` was looked up before caulk was switched on."""
    assert not begin(stream, mode)
    yield
    assert not end_capture(stream), "the capture was broken"


@situation
def foreign_captures():
    caulk.install()
    fences = []
    for flags, mode, begin in [
        (NON_BLOCKING, RELAXED, driver.cuStreamBeginCapture_v2),  # Before the first tensor.
        (NON_BLOCKING, GLOBAL, driver.cudaStreamBeginCapture),
        (BLOCKING, RELAXED, driver.cuStreamBeginCapture_v2),
    ]:
        with capture(foreign_stream(flags), mode, begin):
            during = churn()
            torch.cuda.empty_cache()
        fences.append([during, churn() > 0])
    return fences


@situation
def captures_that_fail():
    caulk.install()
    stream = foreign_stream()
    with capture(stream, GLOBAL):
        assert driver.cuStreamBeginCapture_v2(stream, GLOBAL)
        assert on_a_thread(lambda: end_capture(stream)) == [WRONG_THREAD]
        still_open = churn()
    assert not driver.cuStreamBeginCapture_v2(stream, RELAXED)
    assert driver.cuStreamSynchronize(stream) and end_capture(stream)
    with capture(foreign_stream(device=1)):
        beside_another_device = churn()
    assert not driver.cuStreamBeginCapture_v2(stream, RELAXED)
    assert not driver.cuStreamDestroy_v2(stream)
    return [still_open, beside_another_device, churn() > 0]


@situation
def a_reader_destroyed_during_a_capture():
    caulk.install()
    tensor, reader, capturing = block(64 * MIB), foreign_stream(), foreign_stream()
    tensor.record_stream(torch.cuda.ExternalStream(reader.value))
    assert not driver.cuStreamBeginCapture_v2(capturing, GLOBAL)
    del tensor
    before = count("cuEventRecord")
    assert not driver.cuStreamDestroy_v2(reader)
    recorded, status = count("cuEventRecord") - before, end_capture(capturing)
    torch.cuda.empty_cache()
    return recorded, status, torch.cuda.memory_reserved()


@situation
def a_capture_at_every_step():
    caulk.install()
    stream, reserved = foreign_stream(), []
    with torch.cuda.stream(torch.cuda.ExternalStream(stream.value)):
        for _ in range(10):
            activations = [block(size * MIB) for size in (1, 40, 64)]
            with capture(stream):
                pass
            del activations
            reserved.append(torch.cuda.memory_reserved())
    return reserved


def reserved_beside_other_blocks():
    """The MiB reserved, and those of new blocks that would take any idle page."""
    torch.cuda.synchronize()
    others = [block(32 * MIB) for _ in range(8)]
    return [torch.cuda.memory_reserved() // MIB, len(others) * 32]


@situation
def tensors_in_a_foreign_graph():
    caulk.install()
    stream = foreign_stream()
    with torch.cuda.stream(torch.cuda.ExternalStream(stream.value)):
        earlier = block(64 * MIB)
        with capture(stream):
            addresses = [earlier.data_ptr(), block(64 * MIB).zero_().data_ptr()]
    del earlier
    for address in addresses:
        assert not driver.cuMemsetD8_v2(ctypes.c_uint64(address), 7, ctypes.c_size_t(1))
    return reserved_beside_other_blocks()


@situation
def a_workspace_on_a_stream_that_joins():
    caulk.install()
    origin, branch = torch.cuda.Stream(), torch.cuda.Stream()
    with torch.cuda.stream(branch):
        workspace = block(64 * MIB)
    with capture(ctypes.c_void_p(origin.cuda_stream)), torch.cuda.stream(branch):
        branch.wait_stream(origin)
        workspace.zero_()
        origin.wait_stream(branch)
    del workspace
    return reserved_beside_other_blocks()


@situation
def a_capture_beside_another_devices_mapping():
    """The mapping ends only after the capture, as if it waited for the capturing thread's collective."""
    caulk.install()
    block(MIB, "cuda:1")
    stream, reader, done = foreign_stream(), foreign_stream(), []

    def capture_and_destroy():
        with capture(stream):
            assert not driver.cuStreamDestroy_v2(reader)

    @ctypes.CFUNCTYPE(None)
    def meanwhile():
        done[:] = done or [bool(on_a_thread(capture_and_destroy))]

    driver.simgpu_observe_mappings(meanwhile)
    block(64 * MIB, "cuda:1")
    driver.simgpu_observe_mappings(None)
    torch.cuda.empty_cache()
    return [*done, torch.cuda.memory_reserved(1)]


@situation
def a_reader_on_another_devices_per_thread_stream():
    caulk.install()
    block(64 * MIB).record_stream(torch.cuda.ExternalStream(PER_THREAD, device=1))
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


@situation
def frees_beside_mapping():
    caulk.install()
    spare, freed = [block(MIB) for _ in range(64)], []

    @ctypes.CFUNCTYPE(None)
    def free_one():
        freed.append(on_a_thread(lambda: spare.pop() is None) == [False])

    driver.simgpu_observe_mappings(free_one)
    block(64 * MIB)
    granted = len(freed)
    torch.cuda.empty_cache()
    driver.simgpu_observe_mappings(None)
    return [0 < granted < len(freed), all(freed), torch.cuda.memory_allocated() == len(spare) * MIB]


def registration():
    caulk.install()
    return (libc.getenv(b"NCCL_GRAPH_REGISTER") or b"unset").decode()


situation(registration)


@situation
def registration_chosen():
    os.environ["NCCL_GRAPH_REGISTER"] = "1"
    return registration()


@situation
def registration_in_a_file():
    Path("nccl.conf").write_text("NCCL_DEBUG=WARN\nNCCL_GRAPH_REGISTER=1\n")
    os.environ["NCCL_CONF_FILE"] = "nccl.conf"
    return registration()


@situation
def registration_when_watching():
    os.environ["CAULK"] = "watch"
    return registration()


@situation
def contexts():
    def can_call_the_driver():
        kept = block(64 * MIB)
        return kept, driver.cuMemAlloc_v2(ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(MIB)) == 0

    caulk.install()
    return [can for _, can in [can_call_the_driver(), *on_a_thread(can_call_the_driver)]]


@situation
def many_streams():
    def addresses_after(streams):
        for _ in range(streams):
            with torch.cuda.stream(torch.cuda.Stream()):
                kept.extend([block(100), block(4 * MIB)])
        held = (ctypes.c_uint64 * 4)()
        driver.simgpu_inventory(held)
        return held[2] / GIB

    caulk.install()
    kept = []
    first = addresses_after(4)
    return (addresses_after(28) - first) / 28


@situation
def not_ready():
    def error_of(size):
        try:
            block(size)
        except RuntimeError as error:
            return type(error).__name__
        return None

    caulk.install()
    block(MIB)
    simgpu.set_capacity(64 * MIB)
    errors = [error_of(96 * MIB)]
    driver.simgpu_keep_failing(b"cuMemSetAccess", ctypes.c_uint64(1), NOT_READY)
    errors.append(error_of(32 * MIB))
    simgpu.clear_failures()
    return [*errors, error_of(32 * MIB)]


def peaks_of_sizes_that_never_repeat():
    """Gives the most that was reserved on one stream, and on four. Each has a device to itself."""
    simgpu.set_lag(100)
    for device, width in enumerate([1, 4]):
        torch.cuda.set_device(device)
        rng, live, streams = random.Random(0), [], [torch.cuda.Stream() for _ in range(width)]
        for _ in range(10_000):
            torch.cuda.set_stream(rng.choice(streams))
            live.append(block(int(2 ** rng.uniform(20, 29))).zero_())
            if len(live) > 60:
                live.pop(rng.randrange(len(live)))
    return [torch.cuda.max_memory_reserved(device) for device in range(2)]


@situation
def wandering():
    caulk.install()
    return peaks_of_sizes_that_never_repeat()


@situation
def wandering_expandable():
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    peaks = peaks_of_sizes_that_never_repeat()
    assert count("cuMemMap")
    return peaks


def served_by():
    tensor = block(8 * MIB)
    assert torch.cuda.memory_allocated() == tensor.nbytes
    return sorted(simgpu.counts().keys() & {"cuMemAlloc", "cuMemMap"})


@situation
def engine_before_torch():
    sys.modules["vllm"] = ModuleType("vllm")
    return [caulk.install(), served_by()]


@situation
def engine_after_torch():
    mode = caulk.install()
    sys.modules["sglang"] = ModuleType("sglang")
    return [mode, served_by()]


outcomes = {}
for function in [globals()[name] for name in sys.argv[1:]] or SITUATIONS:
    result, stderr = Path(f"{function.__name__}.json"), Path(f"{function.__name__}.txt")
    if (child := os.fork()) == 0:
        os.dup2(os.open(stderr, os.O_WRONLY | os.O_CREAT), 2)
        try:
            result.write_text(json.dumps(function()))
        except Exception:
            traceback.print_exc()
        os._exit(0)
    os.waitpid(child, 0)
    outcomes[function.__name__] = [
        stderr.read_text(),
        *map(json.loads, result.read_text().splitlines() if result.exists() else []),
    ]
print(json.dumps(outcomes))
