"""Builds and drives the C++ program that replays a trace through PyTorch's allocator interface."""

import functools
import gzip
import hashlib
import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import caulk
from benches.compare.common import OUTPUT, SIMULATOR, Figures, Helper

SOURCES = Path(__file__).with_name("cpp")
PAGE, ROOMY = 2 << 20, 512 << 30


@functools.cache
def build() -> Path:
    """Returns the folder that holds the engine and the do-nothing allocator for this Python's torch."""
    found = importlib.util.find_spec("torch")
    assert found and found.origin, "torch is not installed"
    torch = Path(found.origin).parent
    inputs = [*sorted(SOURCES.iterdir()), torch / "version.py"]
    key = hashlib.sha256(b"".join(map(Path.read_bytes, inputs)) + bytes(torch)).hexdigest()[:16]
    folder = OUTPUT / f"engine-{key}"
    if (folder / "engine").exists():
        return folder

    folder.mkdir(parents=True, exist_ok=True)
    compiler, partial = ["g++", "-std=c++20", "-O2"], folder / f"engine.{os.getpid()}"
    subprocess.run(
        [*compiler, "-shared", "-fPIC", SOURCES / "noop.cpp", "-o", folder / "noop.so"], check=True
    )
    ask_for_library = [str(SIMULATOR), sys.executable, "-c", "import os; print(os.environ['LD_PRELOAD'])"]
    simulator = subprocess.check_output(ask_for_library, text=True).strip().split(":")[0]
    headers = [
        torch / "include",
        torch.parent / "nvidia/cu13/include",
        torch.parent / "nvidia/cuda_runtime/include",
    ]
    flags = [
        *(f"-isystem{path}" for path in headers),
        *(f"-idirafter{path}" for path in sorted(torch.parent.glob("nvidia/*/include"))),
        f"-idirafter{torch.parent}/triton/backends/nvidia/include",
        simulator,
        f"-L{torch}/lib",
        *("-lc10", "-lc10_cuda", "-ltorch_cpu", "-ltorch_cuda", "-pthread"),
        f"-Wl,-rpath,{torch}/lib,--allow-shlib-undefined",
    ]
    subprocess.run([*compiler, SOURCES / "engine.cpp", "-o", partial, *flags], check=True)
    partial.rename(folder / "engine")
    return folder


class Engine(Helper):
    """`allocator` is native, expandable, caulk or noop."""

    def __init__(self, allocator: str, **variables: str) -> None:
        folder = build()
        plugins = {
            "caulk": [caulk.library_path(), "caulk_malloc", "caulk_free"],
            "noop": [str(folder / "noop.so"), "noop_alloc", "noop_free"],
        }
        if allocator == "expandable":
            variables["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
        variables |= {"SIMGPU_MEMORY": str(ROOMY), "TORCH_CPP_LOG_LEVEL": "ERROR"}
        super().__init__(allocator, [SIMULATOR, folder / "engine", *plugins.get(allocator, [])], variables)

    def load(self, trace: Path) -> int:
        """Returns the trace's peak of live bytes."""
        with tempfile.NamedTemporaryFile() as plain:
            plain.write(gzip.decompress(trace.read_bytes()))
            plain.flush()
            return int(self.ask("load", plain.name)["peak_live"])

    def run(self, capacity: float, lag: int, audit: bool = True) -> Figures:
        """Replays on a fresh device of this capacity. The result's `ok` is false if it ran out."""
        return self.ask("run", int(capacity) // PAGE * PAGE, lag, int(audit))

    def time(self, threads: int = 1) -> float:
        """Nanoseconds of CPU time for one allocation and its free, on a warm allocator."""
        return float(self.ask("time", threads)["ns_per_pair"])
