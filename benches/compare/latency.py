"""The time of an allocation and its free through PyTorch's C++ interface."""

import random
import statistics
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

from benches.compare.common import OUTPUT, TRACES, Figures, ratio, take_turns, trace_name
from benches.compare.engine import Engine
from benches.workloads.hostile import Trace

ALLOCATORS = ("native", "expandable", "caulk")
ROUNDS = 5
LIVE_BLOCKS, REPLACEMENTS = (1_000, 10_000, 100_000), 100_000


@contextmanager
def engines(allocators: Sequence[str]) -> Iterator[dict[str, Engine]]:
    with ExitStack() as stack:
        yield {
            name: stack.enter_context(closing(Engine(name, CAULK_SITES="0", SIMGPU_DEVICES="2")))
            for name in allocators
        }


def time_trace(all_engines: dict[str, Engine], trace: Path) -> Figures:
    for engine in all_engines.values():
        engine.load(trace)
    samples = take_turns({name: engine.time for name, engine in all_engines.items()}, ROUNDS)
    return {
        name: {"nanoseconds": statistics.median(times), "of_native": ratio(times, samples["native"])}
        for name, times in samples.items()
    }


def recorded() -> Figures:
    with engines([*ALLOCATORS, "noop"]) as all_engines:
        return {trace_name(trace): time_trace(all_engines, trace) for trace in TRACES}


def steady_trace(live_blocks: int) -> Path:
    """Blocks of 512 bytes to 4 MiB, of which a random one is replaced again and again."""
    trace, generator = Trace(), random.Random(0)

    def allocate() -> int:
        return trace.alloc(int(2 ** generator.uniform(9, 22)))

    blocks = [allocate() for _ in range(live_blocks)]
    for _ in range(REPLACEMENTS):
        index = generator.randrange(live_blocks)
        trace.free(blocks[index])
        blocks[index] = allocate()
    return trace.save(OUTPUT / "traces", f"steady_{live_blocks}")


def scaling() -> Figures:
    traces = {count: steady_trace(count) for count in LIVE_BLOCKS}
    with engines(ALLOCATORS) as all_engines:
        by_blocks = {str(count): time_trace(all_engines, trace) for count, trace in traces.items()}
        two_threads = {}
        for name, engine in all_engines.items():
            engine.load(traces[LIVE_BLOCKS[0]])
            samples = take_turns({"one": engine.time, "two": partial(engine.time, 2)}, 2 * ROUNDS)
            two_threads[name] = ratio(samples["two"], samples["one"])
    return {"by_live_blocks": by_blocks, "two_threads_over_one": two_threads}
