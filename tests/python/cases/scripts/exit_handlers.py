"""Each epoch registers one more exit handler, with that epoch's weights as its argument."""

import atexit

import torch
import toy
from toy import DEVICE, EPOCHS, FIXED


def save_at_exit(weights):
    print(weights.shape)


def main():
    model, optimizer = toy.network()
    batches, table = toy.loader(), torch.randn(512, 1024, device=DEVICE)
    for _ in range(EPOCHS):
        for (x,) in batches:
            toy.learn(optimizer, model(x.to(DEVICE)))
        weights = table.clone()  # allocates
        if FIXED:
            atexit.unregister(save_at_exit)
        atexit.register(save_at_exit, weights)  # change


main()
