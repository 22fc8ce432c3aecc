"""Runs last: older releases go on believing that a failed capture is open."""

import pytest
import torch
from dropin.on_gpu.tools import DEVICE_BYTES, block


@pytest.mark.only("pool", "pluggable")
def test_the_pool_goes_on_after_a_capture_that_failed():
    graph = torch.cuda.CUDAGraph()
    with pytest.raises(RuntimeError, match="captur"), torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        with pytest.raises(RuntimeError):
            torch.cuda.synchronize()
        graph.capture_end()
    for _ in range(3):
        with torch.cuda.stream(torch.cuda.Stream()):
            block(DEVICE_BYTES * 3 // 4)
    reserved = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= reserved - DEVICE_BYTES * 3 // 4
