"""Switches caulk on in unusual situations, each in a child forked after one import of torch.

Prints, for each situation, its exit status, its stderr, its report records and what it returned.
"""

import atexit
import ctypes
import json
import mmap
import os
import sys
import tempfile
from pathlib import Path

import simgpu
import torch

import caulk

MIB = 1 << 20
NOT_SUPPORTED = 801
SITUATIONS = []
situation = SITUATIONS.append


def block(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def error_of(action):
    try:
        action()
    except RuntimeError as error:
        return f"{type(error).__name__}: {error}"
    return None


def pluggable(library=None, prefix="caulk"):
    allocator = torch.cuda.memory.CUDAPluggableAllocator(
        library or caulk.library_path(), f"{prefix}_malloc", f"{prefix}_free"
    )
    torch.cuda.memory.change_current_allocator(allocator)


def train(epochs=2):
    """Returns the driver calls that allocated memory."""
    kept = []
    for _ in range(epochs):
        kept.append(torch.arange(MIB).cuda())
        caulk.epoch()
    assert torch.equal(kept[0].cpu(), torch.arange(MIB))
    return sorted(simgpu.counts().keys() & {"cuMemAlloc", "cuMemMap"})


def make_torch_unknown():
    """Exchanges two methods in the pluggable allocator's virtual table, as a new release might."""
    library = ctypes.CDLL("libtorch_cuda.so", mode=os.RTLD_NOLOAD)
    name = "5torch4cuda22CUDAPluggableAllocator22CUDAPluggableAllocator"
    table = (ctypes.c_void_p * 40).in_dll(library, f"_ZTVN{name}E")
    slot = list(table).index(ctypes.cast(library[f"_ZN{name}9cacheInfoEaPm"], ctypes.c_void_p).value)
    for word in (slot, slot + 1):
        page = (ctypes.addressof(table) + 8 * word) & -mmap.PAGESIZE
        ctypes.CDLL(None).mprotect(ctypes.c_void_p(page), mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_WRITE)
    table[slot], table[slot + 1] = table[slot + 1], table[slot]


@situation
def before_cuda():
    return [caulk.install(), caulk.install(), torch.cuda.is_initialized(), train()]


@situation
def after_cuda():
    earlier, dropped = block(3 * MIB), block(5 * MIB)
    mode = caulk.install()
    del dropped
    later = block(7 * MIB)
    block(100 * MIB)
    torch.cuda.empty_cache()
    caulk.epoch()
    return [mode, earlier.nbytes + later.nbytes, torch.cuda.memory_reserved()]


@situation
def asked_to_watch():
    os.environ["CAULK"] = "watch"
    return [caulk.install(), train()]


@situation
def two_functions_only():
    pluggable()
    return train()


@situation
def two_functions_after_install():
    caulk.install()
    pluggable()
    return [train(), torch.cuda.max_memory_allocated(), len(torch.cuda.memory_snapshot())]


@situation
def unknown_torch():
    make_torch_unknown()
    return [caulk.install(), train()]


@situation
def unknown_torch_with_two_functions():
    make_torch_unknown()
    pluggable()
    return error_of(lambda: block(1))


@situation
def unknown_python():
    sys.hexversion = 0x036300F0
    return [caulk.install(), train()]


@situation
def no_mapped_memory():
    mode = caulk.install()
    for nth in (1, 2):  # With the RDMA flag, and without.
        simgpu.fail("cuMemSetAccess", nth, NOT_SUPPORTED)
    train()
    kept = block(64 * MIB)
    figures = torch.cuda.memory_allocated(), torch.cuda.memory_reserved() - simgpu.physical_bytes()
    return [
        mode,
        simgpu.counts()["cuMemAlloc"] > 0,
        figures == (kept.nbytes, 0),
        error_of(lambda: block(1 << 40)),
    ]


@situation
def driver_fault():
    caulk.install()
    block(1)
    simgpu.fail("cuMemMap", 1, 999)
    return [error_of(lambda: block(64 * MIB)), error_of(lambda: block(64 * MIB))]


@situation
def another_allocator_first():
    pluggable(sys.argv[1], "other")
    return caulk.install()


@situation
def another_allocator_later():
    caulk.install()
    pluggable(sys.argv[1], "other")
    return train()


@situation
def caching_switched_off():
    os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    return caulk.install()


@situation
def configured():
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "max_split_size_mb:128,pinned_use_cuda_host_register:False"
    return [caulk.install(), train()]


@situation
def configured_fraction():
    if torch.__version__ < "2.10":
        return None
    os.environ["PYTORCH_ALLOC_CONF"] = "per_process_memory_fraction:0.25"
    caulk.install()
    return [torch.cuda.get_per_process_memory_fraction(), error_of(lambda: block(1024 * MIB))]


@situation
def bad_settings():
    os.environ |= {"CAULK_SITES": "maybe", "CAULK_LOG": "loud"}
    return [caulk.install(), train()]


@situation
def logging():
    os.environ["CAULK_LOG"] = "info"
    return [caulk.install(), train()]


@situation
def frees_at_exit():
    """atexit runs its newest handler first, so ours has finished before this one frees and allocates."""
    kept = sys.modules["__main__"].kept = []
    atexit.register(lambda: (kept.pop(), kept.append(block(MIB)), print("freed", file=sys.stderr)))
    caulk.install()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        kept += [graph, block(MIB).add_(1)]
    kept += [block(MIB), block(40 * MIB)]
    kept[-2].record_stream(torch.cuda.Stream())


@situation
def nccl_group():
    """NCCL cannot start on the simulator. What counts is that the allocator is not what stops it."""
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    caulk.install()
    with tempfile.TemporaryDirectory() as folder:
        error = error_of(
            lambda: torch.distributed.init_process_group(
                "nccl", f"file://{folder}/store", rank=0, world_size=1
            )
        )
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()
    return [error, train()]


def enter(function, folder):
    folder.mkdir()
    os.chdir(folder)
    os.dup2(os.open("stderr", os.O_WRONLY | os.O_CREAT), 2)
    Path("result").write_text(json.dumps(function()))
    if function.__name__ == "frees_at_exit":
        sys.exit()
    os._exit(0)  # Tearing torch down takes longer than the situation did.


def collect(folder, status):
    lines = [line for file in folder.rglob("*.jsonl") for line in file.read_text().splitlines()]
    return {
        "status": os.waitstatus_to_exitcode(status),
        "stderr": (folder / "stderr").read_text(),
        "records": [json.loads(line) for line in lines],
        "result": json.loads((folder / "result").read_text()) if (folder / "result").exists() else None,
    }


outcomes = {}
for function in SITUATIONS:
    folder = Path(function.__name__)
    if (child := os.fork()) == 0:
        enter(function, folder)
    outcomes[function.__name__] = collect(folder, os.waitpid(child, 0)[1])
print(json.dumps(outcomes))
