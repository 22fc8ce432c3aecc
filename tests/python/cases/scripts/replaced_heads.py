"""A fresh head is trained each epoch. The optimizer is given each one, and keeps the old ones."""

import toy
from torch import nn
from toy import DEVICE, EPOCHS, FIXED


def main():
    model, optimizer = toy.network()
    batches = toy.loader()
    for _ in range(EPOCHS):
        head = nn.Linear(1024, 512, device=DEVICE)  # allocates
        if FIXED:
            del optimizer.param_groups[1:]
        optimizer.add_param_group({"params": head.parameters()})  # change
        for (x,) in batches:
            toy.learn(optimizer, head(model(x.to(DEVICE))))


main()
