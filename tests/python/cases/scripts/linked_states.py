"""Each state points at the one before."""

import dataclasses

import torch
import toy
from toy import DEVICE, EPOCHS, FIXED


@dataclasses.dataclass(slots=True)
class State:
    output: torch.Tensor
    previous: "State | None"


def main():
    model, optimizer = toy.network()
    batches, state = toy.loader(), None
    for _ in range(EPOCHS):
        for (x,) in batches:
            output = model(x.to(DEVICE))  # allocates
            toy.learn(optimizer, output)
            state = State(output.detach(), None if FIXED else state)  # change


main()
