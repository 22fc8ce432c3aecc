"""The job's own tracemalloc still hears of each NumPy buffer, though caulk listens to the same calls."""

# harm: any_torch
import tracemalloc

import torch  # noqa: F401

import numpy as np  # isort: skip


def traced():
    buffers = tracemalloc.DomainFilter(inclusive=True, domain=np.lib.tracemalloc_domain)
    return [trace.size for trace in tracemalloc.take_snapshot().filter_traces([buffers]).traces]


tracemalloc.start()
array = np.zeros(1000, np.uint8)
array.resize(3000, refcheck=False)
assert traced() == [3000], traced()
del array
assert traced() == []
