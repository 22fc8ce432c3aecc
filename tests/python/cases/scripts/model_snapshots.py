"""A copy of the model is kept after every epoch, to pick the best at the end."""

import copy

import toy
from torch import nn
from toy import DEVICE, EPOCHS, FIXED


class Selector:
    def __init__(self):
        self.candidates = {}

    def offer(self, epoch, model):
        if FIXED:
            self.candidates.clear()
        self.candidates[f"epoch_{epoch}"] = copy.deepcopy(model)  # allocates  # change


def main():
    model, optimizer = toy.network()
    batches, selector = toy.loader(), Selector()
    whole = nn.ModuleDict({"body": model, "head": nn.Linear(512, 512, bias=False)}).to(DEVICE)
    for epoch in range(EPOCHS):
        for (x,) in batches:
            toy.learn(optimizer, model(x.to(DEVICE)))
        selector.offer(epoch, whole)


main()
