import collections
import json

import pytest
import simgpu
import torch
from dropin.on_gpu.tools import DEVICE_BYTES, MIB, block, capturing, needs_torch


def stat(name):
    return torch.cuda.memory_stats()[name]


def test_raw_allocations_are_counted_in_rounded_bytes():
    before = torch.cuda.memory_allocated()
    address = torch.cuda.caching_allocator_alloc(1)
    assert torch.cuda.memory_allocated() == before + 512
    torch.cuda.caching_allocator_delete(address)
    assert torch.cuda.memory_allocated() == before


def test_zero_bytes_are_a_null_pointer_that_can_be_freed():
    allocations = stat("allocation.all.allocated")
    assert block(0).data_ptr() == torch.cuda.caching_allocator_alloc(0) == 0
    torch.cuda.caching_allocator_delete(0)
    assert stat("allocation.all.allocated") == allocations


def test_freeing_a_bad_pointer_raises_and_harms_nothing():
    kept = block(1024)
    before = torch.cuda.memory_allocated()
    for address in (kept.data_ptr() + 512, 4096):
        with pytest.raises(RuntimeError, match="invalid device pointer"):
            torch._C._cuda_cudaCachingAllocator_raw_delete(address)
    assert torch.cuda.memory_allocated() == before


def test_each_gauge_follows_small_and_large_blocks():
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.reset_accumulated_memory_stats()
    before = torch.cuda.memory_stats()
    small, large = block(1000), block(64 * MIB)
    del large
    change = {name: value - before[name] for name, value in torch.cuda.memory_stats().items()}
    for gauge, one_small, one_large in [
        ("allocation", 1, 1),
        ("active", 1, 1),
        ("allocated_bytes", 1024, 64 * MIB),
        ("active_bytes", 1024, 64 * MIB),
        ("requested_bytes", small.nbytes, 64 * MIB),
    ]:
        figures = {
            pool: [change[f"{gauge}.{pool}.{figure}"] for figure in ("current", "peak", "allocated", "freed")]
            for pool in ("small_pool", "large_pool", "all")
        }
        assert figures == {
            "small_pool": [one_small, one_small, one_small, 0],
            "large_pool": [0, one_large, one_large, one_large],
            "all": [one_small, one_small + one_large, one_small + one_large, one_large],
        }, gauge
    assert change["num_device_alloc"] > 0


def test_peaks_last_until_they_are_reset():
    block(100 * MIB)
    torch.cuda.empty_cache()
    assert torch.cuda.max_memory_allocated() >= torch.cuda.memory_allocated() + 100 * MIB
    assert torch.cuda.max_memory_reserved() >= torch.cuda.memory_reserved() + 100 * MIB
    torch.cuda.reset_peak_memory_stats()
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()
    assert torch.cuda.max_memory_reserved() == torch.cuda.memory_reserved()


def test_reserved_is_what_the_driver_has_given_to_both_caches():
    kept, graph = [block(1), block(30 * MIB)], torch.cuda.CUDAGraph()
    before = torch.cuda.memory_allocated()
    with capturing(graph):
        kept += [block(999), block(64 * MIB)]
    assert torch.cuda.memory_allocated() >= before + 1024 + 64 * MIB
    assert torch.cuda.memory_reserved() == simgpu.physical_bytes()
    held = simgpu.physical_bytes()
    del kept, graph
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == simgpu.physical_bytes() <= held - 94 * MIB


def test_devices_are_counted_apart():
    before = [torch.cuda.memory_allocated(device) for device in range(2)]
    kept = block(2 * MIB, "cuda:1")
    assert [torch.cuda.memory_allocated(device) for device in range(2)] == [
        before[0],
        before[1] + kept.nbytes,
    ]


def test_a_device_that_does_not_exist_is_refused():
    for call in (torch.cuda.memory_stats, torch.cuda.reset_peak_memory_stats):
        with pytest.raises(RuntimeError, match="Invalid device"):
            call(5)


@pytest.mark.only("pool", "watch")
def test_statistics_agree_with_the_snapshot():
    simgpu.set_lag(1000)
    kept, side = [block(size) for size in (1, 700, MIB, 3 * MIB, 50 * MIB)], torch.cuda.Stream()
    with capturing(torch.cuda.CUDAGraph()):
        kept += [block(10), block(5 * MIB)]
    # The pool withholds the few scalars that torch made for the graph, and has freed again.
    withheld = stat("active_bytes.all.current") - stat("allocated_bytes.all.current")
    assert 0 <= withheld <= 16 * 512
    with torch.cuda.stream(side):
        kept[3].add_(1)
    kept.pop(3).record_stream(side)
    expected = collections.Counter()
    for segment in torch.cuda.memory_snapshot():
        states = [part["state"] for part in segment["blocks"]]
        assert sum(part["size"] for part in segment["blocks"]) == segment["total_size"]
        figures = {
            "reserved_bytes": segment["total_size"],
            "allocated_bytes": segment["allocated_size"],
            "active_bytes": segment["active_size"],
            "requested_bytes": segment["requested_size"],
            "allocation": states.count("active_allocated"),
            "active": len(states) - states.count("inactive"),
            "segment": int(not segment["is_expandable"]),
        }
        for pool in ("all", segment["segment_type"] + "_pool") if segment["device"] == 0 else ():
            expected.update({f"{name}.{pool}.current": value for name, value in figures.items()})
    assert {name: stat(name) for name in expected} == expected
    assert stat("active_bytes.all.current") == stat("allocated_bytes.all.current") + withheld + 3 * MIB


def test_the_summary_shows_the_figures():
    kept = block(300 * MIB)
    lines = torch.cuda.memory_summary().splitlines()
    row = next(line for line in lines if "Allocated memory" in line)
    assert f"{torch.cuda.memory_allocated() // 1024} KiB" in row
    assert torch.cuda.memory_allocated() >= kept.nbytes


@needs_torch(9)
def test_the_accelerator_twins_agree_and_act():
    kept = block(MIB)
    block(64 * MIB)
    assert torch.accelerator.memory_allocated() == torch.cuda.memory_allocated() >= kept.nbytes
    assert torch.accelerator.memory_stats().items() <= torch.cuda.memory_stats().items()
    reserved = torch.accelerator.memory_reserved()
    torch.accelerator.empty_cache()
    torch.accelerator.reset_peak_memory_stats()
    torch.accelerator.reset_accumulated_memory_stats()
    assert torch.cuda.max_memory_reserved() == simgpu.physical_bytes() <= reserved - 64 * MIB
    assert stat("allocation.all.freed") == 0


def test_a_matrix_product_keeps_only_its_result_and_a_workspace_that_can_be_cleared():
    left, right = torch.empty(512, 256, device="cuda"), torch.empty(256, 128, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    product = left @ right
    peak = torch.cuda.max_memory_allocated()
    assert peak > before + product.nbytes
    del product
    product = left @ right
    assert torch.cuda.max_memory_allocated() == peak
    torch._C._cuda_clearCublasWorkspaces()
    assert torch.cuda.memory_allocated() == before + product.nbytes


def test_the_fraction_reads_back_for_its_own_device():
    for fraction in (0.0, 0.25, 0.75, 1.0):
        torch.cuda.set_per_process_memory_fraction(fraction, 0)
        assert torch.cuda.get_per_process_memory_fraction(0) == fraction
        assert torch.cuda.get_per_process_memory_fraction(1) == 1.0
    torch.cuda.set_device(0)


def test_the_fraction_is_a_limit_that_can_be_reached():
    kept = block(1)
    torch.cuda.set_per_process_memory_fraction(0.5)
    block(int(DEVICE_BYTES * 0.499) - torch.cuda.memory_reserved())
    torch.cuda.empty_cache()
    with pytest.raises(torch.OutOfMemoryError, match=r"1024\.00 MiB allowed"):
        block(DEVICE_BYTES // 2)
    del kept


def test_the_fraction_binds_the_sum_of_both_caches():
    torch.cuda.set_per_process_memory_fraction(0.25)
    pool = torch.cuda.MemPool()
    ordinary = block(300 * MIB)
    with torch.cuda.use_mem_pool(pool), pytest.raises(torch.OutOfMemoryError):
        block(300 * MIB)
    del ordinary
    torch.cuda.empty_cache()
    with torch.cuda.use_mem_pool(pool):
        private = block(300 * MIB)
    with pytest.raises(torch.OutOfMemoryError):
        block(300 * MIB)
    assert simgpu.physical_bytes() <= DEVICE_BYTES // 4
    del private


def test_the_profiler_sees_each_block_with_the_totals_of_both_caches(tmp_path):
    pool, before = torch.cuda.MemPool(), torch.cuda.memory_allocated()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as run:
        ordinary = block(1000)
        with torch.cuda.use_mem_pool(pool):
            private = block(4096)
        reserved = torch.cuda.memory_reserved()
        del ordinary, private
    run.export_chrome_trace(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    seen = [event["args"] for event in events if event.get("name") == "[memory]"]
    changes = [(event["Bytes"], event["Total Allocated"] - before) for event in seen]
    assert changes == [(1024, 1024), (4096, 5120), (-1024, 4096), (-4096, 0)]
    assert seen[1]["Total Reserved"] == reserved
    assert {row.key: row.self_device_memory_usage for row in run.key_averages()}["aten::empty"] == 5120
