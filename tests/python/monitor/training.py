"""The parts that the small jobs are made of."""

import torch
from torch.utils.data import DataLoader, TensorDataset

MIB = 2**20


def loader(batches, **options):
    return DataLoader(TensorDataset(torch.randn(2 * batches, 4)), batch_size=2, **options)


def mebibytes(count=1):
    return torch.ones(int(count * MIB), dtype=torch.uint8)


class Learner:
    def __init__(self):
        self.model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU(), torch.nn.Linear(4, 1))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-3)

    def backward(self, batch=None):
        self.model(torch.ones(2, 4) if batch is None else batch[0]).sum().backward()

    def update(self):
        self.optimizer.step()
        self.optimizer.zero_grad()

    def step(self, batch=None):
        self.backward(batch)
        self.update()

    def train(self, batches):
        for batch in batches:
            self.step(batch)

    def validate(self, batches):
        with torch.no_grad():
            for batch in batches:
                self.model(batch[0])
