"""A mutable default argument collects every call's outputs."""

import toy
from toy import DEVICE, EPOCHS, FIXED


def train(model, optimizer, batches, outputs=[]):  # noqa: B006  # change
    for (x,) in batches:
        output = model(x.to(DEVICE))  # allocates
        toy.learn(optimizer, output)
        outputs.append(output.detach())
    return outputs[-1].mean().item()


def main():
    model, optimizer = toy.network()
    batches = toy.loader()
    for _ in range(EPOCHS):
        print(train(model, optimizer, batches, []) if FIXED else train(model, optimizer, batches))


main()
