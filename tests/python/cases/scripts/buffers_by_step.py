"""A module registers a buffer under a new name at every step."""

import toy
from torch import nn
from toy import DEVICE, EPOCHS, FIXED


class Remembering(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.steps = body, 0

    def forward(self, x):
        output = self.body(x)
        self.steps += 1
        prototype = output.detach().tanh()  # allocates
        self.register_buffer("prototype" if FIXED else f"prototype_{self.steps}", prototype)  # change
        return output


def main():
    body, optimizer = toy.network()
    model, batches = Remembering(body), toy.loader()
    for _ in range(EPOCHS):
        for (x,) in batches:
            toy.learn(optimizer, model(x.to(DEVICE)))


main()
