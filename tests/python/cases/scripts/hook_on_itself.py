"""A gradient hook closes over its own tensor, in a cycle that passes through C++."""

import toy
from toy import DEVICE, EPOCHS, FIXED


def step(model, optimizer, x):
    hidden = model(x.to(DEVICE)) * 2  # allocates
    hidden_or_copy = hidden.detach() if FIXED else hidden
    hidden.register_hook(lambda gradient: gradient * (hidden_or_copy > 0))  # change
    toy.learn(optimizer, hidden + 1)


def main():
    model, optimizer = toy.network()
    batches = toy.loader()
    for _ in range(EPOCHS):
        for (x,) in batches:
            step(model, optimizer, x)


main()
