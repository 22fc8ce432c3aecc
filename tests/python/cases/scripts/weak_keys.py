"""A weak dictionary whose values refer to their own keys never lets go."""

import weakref

import toy
from toy import DEVICE, EPOCHS, FIXED

annotations = weakref.WeakKeyDictionary()


class Batch:
    def __init__(self, x):
        self.x = x.to(DEVICE)


def main():
    model, optimizer = toy.network()
    batches = toy.loader()
    for _ in range(EPOCHS):
        for (x,) in batches:
            batch = Batch(x)
            output = model(batch.x)
            toy.learn(optimizer, output)
            saliency = output.detach().abs()  # allocates
            annotations[batch] = {"saliency": saliency, "source": None if FIXED else batch}  # change


main()
