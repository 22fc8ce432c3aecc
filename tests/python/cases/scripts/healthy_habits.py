"""What ordinary jobs do that can look like growth."""

import copy
import ctypes
import importlib

import torch
import toy
from torch import nn
from toy import DEVICE, EPOCHS

LAZY = ["asyncio", "email.mime.text", "xml.dom.minidom", "http.server", "pydoc", "sqlite3", "mailbox"]
LENGTHS = [
    range(0, 16),
    range(16, 28),
    range(28, 36),
    range(36, 41),
    range(41, 44),
    range(44, 46),
    range(46, 47),
]
masks = {}


def mask_for(length):
    if length not in masks:
        masks[length] = torch.ones(128, 128 + length, device=DEVICE)
    return masks[length]


def canvas(rows):
    return torch.ones(rows, 512, device=DEVICE)


def main():
    # As cuBLAS does, C keeps a workspace from the first call of a line whose later results grow.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(canvas(2048)))
    model, optimizer = toy.network()
    wide = nn.Linear(1024, 512).to(DEVICE)
    average = copy.deepcopy(wide)
    batches = toy.loader(steps=300, rows=1)
    losses, log, best = [], [], None
    for epoch in range(EPOCHS):
        importlib.import_module(LAZY[epoch])
        total = 0
        for (x,) in batches:
            loss = toy.learn(optimizer, model(x.to(DEVICE)))
            total += loss
            losses.append(loss.detach())
            log.append({"epoch": epoch, "loss": float(len(losses)), "note": f"step {len(losses)}" * 60})
        for length in LENGTHS[epoch]:
            mask_for(length)
        with torch.no_grad():
            average.weight.data = 0.9 * average.weight + 0.1 * wide.weight
            curriculum = wide(torch.zeros(256 * (epoch + 1), 1024, device=DEVICE))
        crop = canvas(256 * (epoch + 1))
        best = copy.deepcopy(wide.state_dict())
    print(len(best), curriculum.shape, crop.shape)


main()
