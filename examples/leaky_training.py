"""An ordinary training script with an ordinary leak. It knows nothing of caulk.

    CAULK=1 python examples/leaky_training.py
    CAULK=1 python examples/leaky_training.py --fixed

It uses the GPU if there is one, and CPU tensors if not.
"""

import sys

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FIXED = "--fixed" in sys.argv
EPOCHS = 6


def main() -> None:
    torch.manual_seed(0)
    points = torch.randn(3072, 64)
    labels = points[:, :10].argmax(dim=1)
    loader = DataLoader(TensorDataset(points[:2048], labels[:2048]), batch_size=128, shuffle=True)
    held_out, answers = points[2048:].to(DEVICE), labels[2048:].to(DEVICE)
    model = nn.Sequential(nn.Linear(64, 1024), nn.GELU(), nn.Linear(1024, 10)).to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters())

    validation_losses = []
    for epoch in range(EPOCHS):
        for inputs, targets in loader:
            optimizer.zero_grad()
            cross_entropy(model(inputs.to(DEVICE)), targets.to(DEVICE)).backward()
            optimizer.step()
        with torch.set_grad_enabled(not FIXED):
            loss = cross_entropy(model(held_out), answers)
        validation_losses.append(loss)
        print(f"epoch {epoch}: validation loss {loss.item():.3f}", flush=True)


if __name__ == "__main__":
    main()
