"""A suspended generator averages the last four outputs, and keeps them all."""

import torch
import toy
from toy import DEVICE, EPOCHS, FIXED


def moving_average():
    window, mean = [], None
    while True:
        window.append((yield mean))  # change
        if FIXED:
            del window[:-4]
        mean = torch.stack(window[-4:]).mean()


def main():
    model, optimizer = toy.network()
    batches, smoother = toy.loader(), moving_average()
    next(smoother)
    for _ in range(EPOCHS):
        for (x,) in batches:
            output = model(x.to(DEVICE))  # allocates
            toy.learn(optimizer, output)
            smoother.send(output.detach())


main()
