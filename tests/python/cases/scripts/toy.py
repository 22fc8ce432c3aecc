"""What the scripts share. Each step's output takes 256 KiB, and an epoch has eight steps.

In the scripts, `# change` marks the line that a report should ask to change, and `# allocates` a line
that it should name as a site. `CASE_FIXED=1` applies the real fix.
"""

import os

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

DEVICE = torch.device(os.environ.get("CASE_DEVICE", "cpu"))
FIXED = os.environ.get("CASE_FIXED") == "1"
EPOCHS = 7


def loader(steps=8, rows=64):
    return DataLoader(TensorDataset(torch.randn(steps * rows, 32)), batch_size=rows)


def network():
    model = nn.Sequential(nn.Linear(32, 16), nn.ReLU(), nn.Linear(16, 1024)).to(DEVICE)
    return model, torch.optim.SGD(model.parameters(), lr=1e-3)


def learn(optimizer, output):
    loss = output.square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss
