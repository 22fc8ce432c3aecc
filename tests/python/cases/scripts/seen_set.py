"""A set is meant to drop duplicates, but tensors hash by identity."""

import toy
from toy import DEVICE, EPOCHS, FIXED


class Deduplicator:
    def __init__(self):
        self.seen = set()

    def is_new(self, codes):
        key = codes.shape if FIXED else codes
        before = len(self.seen)
        self.seen.add(key)  # change
        return len(self.seen) > before


def main():
    model, optimizer = toy.network()
    batches, unique = toy.loader(), Deduplicator()
    for _ in range(EPOCHS):
        for (x,) in batches:
            output = model(x.to(DEVICE))
            toy.learn(optimizer, output)
            unique.is_new(output.detach().sign())  # allocates


main()
