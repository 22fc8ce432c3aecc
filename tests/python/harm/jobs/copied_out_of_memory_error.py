"""A framework that copies an error in its handler, or sends it to another process, gets the same text."""

# harm: any_torch
import copy
import pickle

import torch


def attempt():
    first = torch.empty(5 << 30, dtype=torch.uint8, device="cuda")
    return first, torch.empty_like(first)


for _ in range(2):
    try:
        attempt()
    except torch.OutOfMemoryError as error:
        assert str(copy.copy(error)) == str(pickle.loads(pickle.dumps(error))) == str(error)
    else:
        raise AssertionError("the GPU did not fill")
