"""Records a workload's allocation trace. README.md has the command and the format."""

import ctypes
import gc
import gzip
import importlib
import os
import random
import sys
import threading
from pathlib import Path
from types import FrameType

import torch

SITE_DEPTH = 3
PLUMBING = {"module.py", "container.py", "generic.py", "_contextlib.py", "_device.py", "record.py"}


class Recorder:
    """A pluggable allocator that passes each request to the driver and logs it."""

    def __init__(self) -> None:
        self.count = 0
        self.lines: list[str] = []
        self.live: dict[int, int] = {}
        self.streams: dict[int | None, int] = {None: 0}
        self.sites: dict[str, int] = {}
        self.lock = threading.RLock()
        self.driver = ctypes.CDLL("libcuda.so.1")
        self.hooks = [
            ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p)(self.allocate),
            ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p)(
                self.free
            ),
            ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(self.record_stream),
        ]

    def install(self) -> None:
        allocate, free, record_stream = (ctypes.cast(hook, ctypes.c_void_p).value for hook in self.hooks)
        allocator = torch._C._cuda_customAllocator(allocate, free)
        allocator.set_record_stream_fn(record_stream)
        torch._C._cuda_changeCurrentAllocator(allocator)

    def stream(self, handle: int | None) -> int:
        return self.streams.setdefault(handle, len(self.streams))

    def site(self, frame: FrameType | None) -> int:
        parts: list[str] = []
        while frame and len(parts) < SITE_DEPTH:
            name = frame.f_code.co_filename.rpartition("/")[2]
            if name not in PLUMBING:
                parts.append(f"{name}:{frame.f_lineno}")
            frame = frame.f_back
        if not parts:  # The autograd thread has no Python stack.
            node = torch._C._current_autograd_node()
            parts = ["backward:" + (node.name().replace(" ", "") if node else "engine")]
        return self.sites.setdefault(";".join(parts), len(self.sites))

    def allocate(self, size: int, _device: int, stream: int | None) -> int | None:
        pointer = ctypes.c_void_p()
        if size and self.driver.cudaMalloc(ctypes.byref(pointer), ctypes.c_size_t(size)) == 0:
            with self.lock:
                self.lines.append(f"a {size} {self.stream(stream)} {self.site(sys._getframe().f_back)}")
                self.live[pointer.value] = self.count
                self.count += 1
        return pointer.value

    def free(self, pointer: int | None, _size: int, _device: int, _stream: int | None) -> None:
        if pointer:
            with self.lock:
                self.lines.append(f"f {self.count - self.live.pop(pointer)}")
            self.driver.cudaFree(ctypes.c_void_p(pointer))

    def record_stream(self, pointer: int | None, stream: int | None) -> None:
        if pointer:
            with self.lock:
                self.lines.append(f"r {self.count - self.live[pointer]} {self.stream(stream)}")


def main(name: str, output: str | None = None) -> None:
    os.environ["HF_HUB_OFFLINE"] = "1"
    workload = importlib.import_module(f"benches.workloads.{name}")
    recorder = Recorder()
    recorder.install()
    torch.manual_seed(0)
    gc.disable()  # Cycles are collected at step marks, so the recorder's own garbage cannot shift a free.
    for _ in workload.steps(random.Random(0)):
        gc.collect(0)
        recorder.lines.append("s")
        end = len(recorder.lines)
    header = [f"# alloc-trace 1 {name} torch={torch.__version__}"]
    header += [f"S {index} {text}" for text, index in recorder.sites.items()]
    text = "\n".join(header + recorder.lines[:end]) + "\n"
    path = Path(output or Path(__file__).parents[1] / "traces" / f"{name}.trace.gz")
    path.write_bytes(gzip.compress(text.encode(), mtime=0))
    print(f"{name}: {end} events, {len(recorder.sites)} sites, {path.stat().st_size} bytes", flush=True)
    os._exit(0)  # The hooks are Python code and cannot serve frees at interpreter shutdown.


if __name__ == "__main__":
    main(*sys.argv[1:])
