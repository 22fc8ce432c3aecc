"""One pass with no epochs. Each step's cycle lives long enough to grow old before it is dropped."""

import collections
import gc
import time

import torch
import toy
from toy import DEVICE


class Episode:
    def __init__(self, output):
        self.output, self.steps = output, [[self] for _ in range(200)]


def main():
    model, optimizer = toy.network()
    x, recent = torch.randn(16, 32, device=DEVICE), collections.deque(maxlen=40)
    gc.set_threshold(700, 10, 10**6)  # The only full collection comes while every episode is in use.
    for step in range(500):
        if step == 30:
            gc.collect()
        output = model(x)
        toy.learn(optimizer, output)
        recent.append(Episode(output.detach()))
        time.sleep(0.005)


main()
