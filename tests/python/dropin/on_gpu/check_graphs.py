import os
import threading

import pytest
import simgpu
import torch
from dropin.on_gpu.tools import MIB, block, capturing, counting, extent, overlap

import caulk


def replayed(graph, source, result, value):
    """What `result` holds after the graph has run on `source` filled with `value`."""
    source.copy_(torch.full(source.shape, value, dtype=source.dtype))
    graph.replay()
    return result.cpu().unique().tolist()


def test_a_graphs_temporaries_are_never_handed_out_again():
    source, graph = block(4 * MIB), torch.cuda.CUDAGraph()
    with capturing(graph):
        stream = torch.cuda.current_stream()
        temporary = source.clone()
        place, result = extent(temporary), temporary.clone()
        del temporary
    torch.cuda.empty_cache()
    with torch.cuda.stream(stream):
        later = [block(4 * MIB) for _ in range(8)]
    assert not any(overlap(extent(tensor), place) for tensor in later)
    assert replayed(graph, source, result, 7) == [7]


def test_successive_graphs_can_share_a_pool():
    source, graphs = block(4 * MIB), [torch.cuda.CUDAGraph() for _ in range(3)]
    value, reserved, stream = source, [], torch.cuda.Stream()
    for graph in graphs:
        with capturing(graph, stream, pool=graphs[0].pool() if reserved else None):
            value = value.clone().clone()
        reserved.append(torch.cuda.memory_reserved())
    source.copy_(torch.full(source.shape, 9, dtype=torch.uint8))
    for graph in graphs:
        graph.replay()
    assert value.cpu().unique().tolist() == [9]
    assert reserved[0] == reserved[-1]


def test_graphs_with_pools_of_their_own_replay_on_different_streams():
    sources, graphs, results = [block(MIB), block(MIB)], [torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()], []
    for source, graph in zip(sources, graphs, strict=True):
        with capturing(graph):
            results.append(source.clone().clone())
    for value in range(2):
        with torch.cuda.stream(torch.cuda.Stream()):
            assert replayed(graphs[value], sources[value], results[value], value + 1) == [value + 1]
    assert results[0].cpu().unique().tolist() == [1]


def test_a_result_outlives_its_graph_and_its_memory_goes_with_it():
    source, graph = block(40 * MIB), torch.cuda.CUDAGraph()
    with capturing(graph):
        result = source.clone()
    replayed(graph, source[:100], result[:100], 5)
    del graph
    torch.cuda.empty_cache()
    assert result[:100].cpu().unique().tolist() == [5]
    reserved = torch.cuda.memory_reserved()
    del result
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == simgpu.physical_bytes() == reserved - 40 * MIB


def test_blocks_can_be_recorded_and_freed_during_a_capture():
    simgpu.set_lag(1000)
    side, graph, earlier = torch.cuda.Stream(), torch.cuda.CUDAGraph(), block(8 * MIB)
    earlier.record_stream(side)
    with capturing(graph):
        main, inside = torch.cuda.current_stream(), block(8 * MIB)
        side.wait_stream(main)
        with torch.cuda.stream(side):
            inside.add_(1)
        inside.record_stream(side)
        place = extent(inside)
        del inside, earlier
        assert not overlap(extent(block(8 * MIB)), place)
        main.wait_stream(side)
    graph.replay()


@pytest.mark.only("pool", "pluggable")
def test_another_thread_can_allocate_and_free_during_a_capture():
    def churn():
        for size in range(1, 12):
            with torch.cuda.stream(streams[size % 2]):
                block(size * 10 * MIB).record_stream(streams[1 - size % 2])
        finished.append(True)

    finished, streams = [], [torch.cuda.Stream(), torch.cuda.Stream()]
    with capturing(torch.cuda.CUDAGraph()), counting() as calls:
        block(MIB).add_(1)
        thread = threading.Thread(target=churn)
        thread.start()
        thread.join()
    assert finished
    assert not calls.keys() & {"cuMemUnmap", "cuEventQuery", "cuCtxRecordEvent", *simgpu.SYNC_CALLS}


def test_random_numbers_and_dropout_can_be_captured():
    graph, source = torch.cuda.CUDAGraph(), torch.empty(1000, device="cuda")
    with capturing(graph):
        torch.nn.functional.dropout(source, 0.5) + torch.rand_like(source)
    offset = torch.cuda.default_generators[0].get_offset()
    graph.replay()
    assert torch.cuda.default_generators[0].get_offset() > offset


def test_capturing_products_again_and_again_takes_no_more_memory():
    def capture():
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            matrix @ matrix
        torch.cuda.empty_cache()
        return simgpu.physical_bytes()

    matrix = torch.empty(64, 64, device="cuda")
    matrix @ matrix
    held = [capture() for _ in range(6)]
    assert held[1] == held[-1]


def test_graph_trees_branch_through_checkpoint_restores(monkeypatch):
    def branchy(values, left):
        shared = values.sin()
        torch._dynamo.graph_break()
        return (shared.cos() if left else shared.exp() * 2) + shared

    def restore(*arguments):
        restores.append(original(*arguments))

    restores, original = [], torch._C._cuda_setCheckpointPoolState
    monkeypatch.setattr(torch._C, "_cuda_setCheckpointPoolState", restore)
    weights = torch.empty(1000, device="cuda", requires_grad=True)
    compiled = torch.compile(branchy, backend="cudagraphs")
    for left in [True] * 4 + [False] * 4 + [True, False] * 2:
        torch.compiler.cudagraph_mark_step_begin()
        compiled(weights, left).sum().backward()
        weights.grad = None
    assert restores
    assert torch.cuda.memory_reserved() == simgpu.physical_bytes()
    if os.environ["WAY_IN"] != "pluggable":  # Whose snapshots lack the pool.
        live = sum(segment["allocated_size"] for segment in torch.cuda.memory_snapshot())
        assert torch.cuda.memory_allocated() == live
    torch._dynamo.reset()


def test_a_mem_pool_gets_only_the_allocations_of_its_own_thread():
    pool, elsewhere = torch.cuda.MemPool(), []
    with torch.cuda.use_mem_pool(pool):
        inside = block(MIB)
        thread = threading.Thread(target=lambda: elsewhere.append(block(MIB)))
        thread.start()
        thread.join()
    outside = block(MIB)
    (segment,) = pool.snapshot()
    place = segment["address"], segment["total_size"]
    assert [overlap(extent(tensor), place) for tensor in (inside, *elsewhere, outside)] == [
        True,
        False,
        False,
    ]


@pytest.mark.only("pool", "pluggable")
def test_caulk_can_be_the_source_of_a_mem_pool():
    source = torch.cuda.memory.CUDAPluggableAllocator(caulk.library_path(), "caulk_malloc", "caulk_free")
    pool, values = torch.cuda.MemPool(source.allocator()), torch.arange(100)
    before = torch.cuda.memory_allocated()
    with torch.cuda.use_mem_pool(pool):
        first, second = block(1000), values.cuda()
    del first  # It starts its segment, which must outlive it.
    torch.cuda.empty_cache()
    assert torch.equal(second.cpu(), values)
    assert torch.cuda.memory_allocated() == before + 1024
    del second, pool
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == simgpu.physical_bytes()
