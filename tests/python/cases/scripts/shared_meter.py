"""One class of meter serves several figures, and one caller passes it a loss with its graph."""

import collections

import toy
from toy import DEVICE, EPOCHS, FIXED


class Meter:
    def __init__(self):
        self.last = self.sum = self.count = self.mean = 0

    def update(self, value, count=1):
        self.last = value
        self.sum += value * count
        self.count += count
        self.mean = self.sum / self.count


def main():
    model, optimizer = toy.network()
    batches, meters = toy.loader(steps=40, rows=2), collections.defaultdict(Meter)
    for _ in range(EPOCHS):
        for (x,) in batches:
            loss = toy.learn(optimizer, model(x.to(DEVICE)))
            meters["loss"].update(loss.item() if FIXED else loss, len(x))  # change
            meters["rate"].update(0.1)


main()
