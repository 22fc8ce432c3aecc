"""The hardest examples go onto a heap that is read but never trimmed."""

import heapq
import itertools

import toy
from toy import DEVICE, EPOCHS, FIXED


def main():
    model, optimizer = toy.network()
    batches, hardest, order = toy.loader(), [], itertools.count()
    for _ in range(EPOCHS):
        for (x,) in batches:
            output = model(x.to(DEVICE))
            loss = toy.learn(optimizer, output).item()
            errors = output.detach().square()  # allocates
            heapq.heappush(hardest, (loss, next(order), errors))  # change
        print([entry[0] for entry in heapq.nlargest(3, hardest)])
        if FIXED:
            hardest = heapq.nsmallest(3, hardest)


main()
