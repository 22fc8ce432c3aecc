"""Writes synthetic traces that attack a page pool: `python -m benches.workloads.hostile FOLDER`.

They are seeded and need only the standard library. None resembles a real job; each isolates one weakness.
"""

import gzip
import random
import sys
from pathlib import Path

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30


class Trace:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.count = 0

    def alloc(self, size: int, stream: int = 0) -> int:
        self.lines.append(f"a {size} {stream} 0")
        self.count += 1
        return self.count - 1

    def free(self, *blocks: int) -> None:
        self.lines.extend(f"f {self.count - block}" for block in blocks)

    def record_stream(self, block: int, stream: int) -> None:
        self.lines.append(f"r {self.count - block} {stream}")

    def step(self) -> None:
        self.lines.append("s")

    def save(self, folder: Path, name: str) -> Path:
        text = "\n".join([f"# alloc-trace 1 {name} synthetic", "S 0 hostile.py:1", *self.lines, ""])
        folder.mkdir(parents=True, exist_ok=True)
        path = folder / f"{name}.trace.gz"
        path.write_bytes(gzip.compress(text.encode(), compresslevel=1, mtime=0))
        return path


def ratchet(trace: Trace, rng: random.Random) -> None:
    """A block is replaced by ever larger ones, and small survivors pin the pages that it left."""
    block = trace.alloc(64 * MIB)
    for size in range(80 * MIB, 4 * GIB, 16 * MIB):
        old, block = block, trace.alloc(size + rng.randrange(MIB))
        trace.alloc(rng.randrange(MIB + 1, 3 * MIB))
        trace.alloc(rng.randrange(1, 64 * KIB))
        trace.free(old)
        trace.step()


def tiny_blocks(trace: Trace, rng: random.Random) -> None:
    """Two million tiny blocks. Half die at random, others refill the holes, then large blocks follow."""
    blocks = [trace.alloc(rng.randrange(4, 2 * KIB)) for _ in range(1_500_000)]
    rng.shuffle(blocks)
    trace.free(*blocks[750_000:])
    trace.step()
    blocks[750_000:] = [trace.alloc(rng.randrange(4, 2 * KIB)) for _ in range(500_000)]
    trace.free(*blocks)
    trace.step()
    for _ in range(12):
        trace.alloc(128 * MIB)
    trace.step()


def many_streams(trace: Trace, rng: random.Random) -> None:
    """Each of 40 streams keeps a little state and takes turns at bursts, some shared with the next stream."""
    streams = 40
    trace.alloc(4 * GIB)
    for stream in range(streams):
        trace.alloc(4 * KIB, stream)
        trace.alloc(2 * MIB, stream)
    for _ in range(100):
        for stream in rng.sample(range(streams), streams):
            burst = [trace.alloc(int(2 ** rng.uniform(10, 28)), stream) for _ in range(16)]
            trace.record_stream(burst[0], (stream + 1) % streams)
            trace.free(*burst)
        trace.step()


def one_per_page(trace: Trace, rng: random.Random) -> None:
    """Survivors of 1 to 4 MiB are left 64 MiB apart, and then blocks too large for the gaps arrive."""
    gaps = []
    for _ in range(256):
        survivor = rng.randrange(MIB + 1, 4 * MIB)
        trace.alloc(survivor)
        gaps.append(trace.alloc(64 * MIB - survivor))
    trace.step()
    trace.free(*gaps)
    for _ in range(8):
        trace.free(*[trace.alloc(256 * MIB) for _ in range(62)])
        trace.step()


def address_hunger(trace: Trace, rng: random.Random) -> None:
    """Each turn pins a hole that never fits again: 17 GiB of blocks walk through 1 TiB of addresses."""
    pin = 16 * MIB
    for size in range(4 * GIB, 7 * GIB, pin):
        first, second = trace.alloc(size), trace.alloc(size)
        trace.free(first)
        filler = trace.alloc(size - pin)  # Leaves a gap that best fit gives to the pin.
        trace.alloc(pin)
        trace.free(filler, second)
        trace.step()


def alias_churn(trace: Trace, rng: random.Random) -> None:
    """A long run at a steady 8 GiB whose sizes and lifetimes never repeat."""
    blocks: list[tuple[int, int]] = []
    live = 0
    for turn in range(200_000):
        size = int(2 ** rng.uniform(20, 30))
        while live + size > 8 * GIB:
            block, freed = blocks.pop(rng.randrange(len(blocks)))
            trace.free(block)
            live -= freed
        blocks.append((trace.alloc(size), size))
        live += size
        if turn % 500 == 499:
            trace.step()


GENERATORS = (ratchet, tiny_blocks, many_streams, one_per_page, address_hunger, alias_churn)


def write_all(folder: Path) -> list[Path]:
    paths = []
    for generator in GENERATORS:
        trace = Trace()
        generator(trace, random.Random(0))
        paths.append(trace.save(folder, generator.__name__))
    return paths


if __name__ == "__main__":
    write_all(Path(sys.argv[1]))
