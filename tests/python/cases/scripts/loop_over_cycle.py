"""`itertools.cycle` is held only by the `for` loop that runs over it."""

import itertools

import torch
import toy
from toy import DEVICE, EPOCHS, FIXED


def noise():
    while True:
        yield torch.rand(64, 1024, device=DEVICE)  # allocates


def main():
    model, optimizer = toy.network()
    batches = toy.loader()
    for _, mask in zip(range(EPOCHS), noise() if FIXED else itertools.cycle(noise()), strict=False):  # change
        for (x,) in batches:
            toy.learn(optimizer, model(x.to(DEVICE)) * mask)


main()
