"""A nested function that calls itself is a cycle, which keeps what it closes over."""

import toy
from toy import DEVICE, EPOCHS, FIXED


def pyramid(output):
    levels = []

    def descend(level, depth):
        levels.append(level.detach() * 2)  # allocates
        if depth:
            descend(level, depth - 1)

    descend(output, 1)
    count = len(levels)
    if FIXED:
        levels.clear()
    return count


def main():
    model, optimizer = toy.network()
    batches = toy.loader()
    for _ in range(EPOCHS):
        for (x,) in batches:
            output = model(x.to(DEVICE))
            toy.learn(optimizer, output / pyramid(output))


main()
