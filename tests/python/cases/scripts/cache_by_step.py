"""A cache is keyed by something that never comes again."""

import torch
import toy
from toy import DEVICE, EPOCHS, FIXED

_MASKS = {}


def mask_for(shape, step):
    key = shape if FIXED else (shape, step)
    if key not in _MASKS:
        _MASKS[key] = torch.ones(shape, device=DEVICE)  # allocates  # change
    return _MASKS[key]


model, optimizer = toy.network()
batches = toy.loader()
for epoch in range(EPOCHS):
    for index, (x,) in enumerate(batches):
        output = model(x.to(DEVICE))
        toy.learn(optimizer, output * mask_for(output.shape, epoch * len(batches) + index))
