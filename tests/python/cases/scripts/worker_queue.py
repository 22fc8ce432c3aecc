"""A dataset hands each raw sample to a library's queue that nothing reads, inside a worker."""

import queue

import numpy as np
import torch
import toy
from torch.utils.data import DataLoader, Dataset


class Scans(Dataset):
    def __init__(self):
        self.seen = queue.Queue()
        self.note = self.seen.put

    def __len__(self):
        return 32

    def __getitem__(self, index):
        self.note(np.ones(1 << 16))  # change
        return torch.ones(32)


model, optimizer = toy.network()
batches = DataLoader(
    Scans(), batch_size=8, num_workers=1, persistent_workers=True, multiprocessing_context="fork"
)
for _ in range(9):
    for x in batches:
        toy.learn(optimizer, model(x))
