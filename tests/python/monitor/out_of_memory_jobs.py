"""Jobs that run out of a 256 MiB device, each for another reason. Each returns the error's text."""

import code
import ctypes
import sys

import torch
from torch.utils.data import DataLoader

MIB = 2**20


def mebibytes(count):
    return torch.empty(count * MIB, dtype=torch.uint8, device="cuda")


def failure(action):
    try:
        action()
    except torch.OutOfMemoryError as error:
        return str(error)
    return "it fitted"


def train(batches):
    history = []
    model = torch.nn.Linear(4, 4).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(100):
        for batch in DataLoader(torch.ones(batches, 4)):
            model(batch.cuda()).sum().backward()
            optimizer.step()
            history.append(mebibytes(4))


def job_leak():
    return failure(lambda: train(batches=4))


def job_leak_within_the_first_epoch():
    return failure(lambda: train(batches=1000))


def job_one_step_is_too_large():
    def step():
        weights = torch.ones(20 * MIB, device="cuda", requires_grad=True)
        weights.exp().exp().sum().backward()

    return failure(step)


def job_crowded_card():
    """To the allocator, memory taken from the driver behind its back is the same as another process's."""
    kept = mebibytes(20)
    torch.cuda.synchronize()  # Gives this thread the context.
    driver = ctypes.CDLL("libcuda.so.1")
    assert driver.cuMemAlloc_v2(ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(200 * MIB)) == 0
    return failure(lambda: [kept, mebibytes(100)])


def job_notebook():
    def project():
        embedded = mebibytes(160)
        raise ValueError(embedded.shape)

    code.InteractiveInterpreter({"project": project}).runsource("project()")
    message = failure(lambda: mebibytes(160))
    sys.last_value = sys.last_traceback = sys.last_exc = None
    return [message, failure(lambda: mebibytes(160))]
