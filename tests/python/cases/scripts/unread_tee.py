"""A stream of batches is split to peek at the first, and the branch that peeked is never read again."""

import itertools

import torch
import toy
from toy import DEVICE, EPOCHS, FIXED


def stream():
    while True:
        yield torch.randn(2048, 32, device=DEVICE)  # allocates


def main():
    model, optimizer = toy.network()
    preview, batches = itertools.tee(stream())  # change
    print(next(preview).shape)
    if FIXED:
        batches = stream()
    steps = toy.loader()
    for _ in range(EPOCHS):
        for _ in steps:
            toy.learn(optimizer, model(next(batches)[:64]))


main()
