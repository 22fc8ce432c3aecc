import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import simgpu
import torch
from dropin.on_gpu.tools import DEVICE_BYTES, MIB, block, capturing, counting, needs_torch

MOST = DEVICE_BYTES * 3 // 4


def oom_records():
    files = Path("caulk-reports").rglob(f"*{os.getpid()}*.jsonl")
    records = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    return [record for record in records if record["kind"] == "oom"]


def test_the_error_has_the_type_and_the_words_that_libraries_match():
    kept = torch.arange(1000).cuda()
    wording = (
        r"^CUDA out of memory\. Tried to allocate 4096\.00 GiB\. GPU 0 has a total capacity of 2\.00 GiB"
    )
    with pytest.raises(torch.OutOfMemoryError, match=wording):
        block(4 << 40)
    with pytest.raises(torch.OutOfMemoryError, match="Tried to allocate more than 1EB memory"):
        block(1 << 62)
    assert torch.equal(kept.cpu(), torch.arange(1000))


def test_the_error_explains_itself_and_is_recorded_once():
    hog, records, count = block(MOST), len(oom_records()), torch.cuda.memory_stats()["num_ooms"]
    with pytest.raises(torch.OutOfMemoryError, match=r"1\.50 GiB +tools\.py"):
        block(MOST)
    assert len(oom_records()) == records + 1
    assert torch.cuda.memory_stats()["num_ooms"] == count + 1
    del hog


def test_a_retry_succeeds_once_memory_is_freed():
    first = block(DEVICE_BYTES // 2 + MIB)
    with pytest.raises(torch.OutOfMemoryError):
        block(first.nbytes)
    del first
    block(DEVICE_BYTES // 2 + MIB)


def test_the_error_comes_out_of_a_backward_pass():
    weights = torch.empty(200 * MIB, device="cuda", requires_grad=True)
    loss = weights.sin().sum()
    hog = block(600 * MIB)
    with pytest.raises(torch.OutOfMemoryError):
        loss.backward()
    del hog


def test_running_out_in_a_capture_raises():
    with (
        pytest.raises(torch.OutOfMemoryError, match=r"^CUDA out of memory"),
        capturing(torch.cuda.CUDAGraph()),
    ):
        block(2 * DEVICE_BYTES)
    block(MOST)


def test_an_ordinary_request_gets_the_memory_of_dead_graphs():
    with capturing(torch.cuda.CUDAGraph()):
        block(MOST)
    assert simgpu.physical_bytes() >= MOST
    count = torch.cuda.memory_stats()["num_ooms"]
    block(MOST)
    assert torch.cuda.memory_stats()["num_ooms"] == count


@pytest.mark.only("pool", "pluggable")
def test_a_private_pool_gets_the_idle_pages_of_the_ordinary_cache():
    block(MOST)
    records, count, pool = len(oom_records()), torch.cuda.memory_stats()["num_ooms"], torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        block(MOST)
    assert (len(oom_records()), torch.cuda.memory_stats()["num_ooms"]) == (records, count)


def test_running_out_while_another_thread_is_in_a_mem_pool_is_still_that_error():
    with capturing(torch.cuda.CUDAGraph()):
        block(MIB)
    with ThreadPoolExecutor() as threads, torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()):
        error = threads.submit(block, 2 * DEVICE_BYTES).exception()
    assert type(error) is torch.OutOfMemoryError
    del pool


@needs_torch(9)
def test_a_pool_that_offers_its_memory_lends_it():
    pool = torch.cuda.MemPool(use_on_oom=True)
    with torch.cuda.use_mem_pool(pool):
        address = block(MOST).data_ptr()
    assert block(MOST).data_ptr() == address


def test_observers_hear_once_of_each_final_refusal():
    heard = []
    torch._C._cuda_attach_out_of_memory_observer(lambda *figures: heard.append(figures))
    with pytest.raises(torch.OutOfMemoryError):
        block(2 * DEVICE_BYTES)
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool), pytest.raises(torch.OutOfMemoryError):
        block(3 * DEVICE_BYTES)
    free = torch.cuda.mem_get_info()[0]
    assert heard == [(0, 2 * DEVICE_BYTES, DEVICE_BYTES, free), (0, 3 * DEVICE_BYTES, DEVICE_BYTES, free)]


def convolve(side):
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        torch.conv2d(torch.empty(1, 4, side, side, device="cuda"), torch.empty(4, 4, 3, 3, device="cuda"))


@pytest.mark.only("pool", "pluggable")
def test_cudnn_benchmark_does_not_remap_at_each_new_shape():
    def step(side):
        block(200 * MIB)
        convolve(side)

    step(8)
    with counting() as calls:
        for side in range(9, 20):
            step(side)
    assert [name for name in simgpu.MEMORY_CALLS if name in calls] == []
    reserved = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= reserved - 200 * MIB


def test_cudnn_benchmark_gives_its_workspace_back_when_the_device_is_nearly_full():
    hog = block(torch.cuda.mem_get_info()[0] - 80 * MIB)
    torch.cuda.reset_accumulated_memory_stats()
    convolve(30)
    assert torch.cuda.memory_stats()["reserved_bytes.all.freed"] >= 30 * MIB
    del hog
