"""Tensors, graph nodes, objects and an exception are kept for five epochs, and then let go for good."""

import torch
import toy
from toy import DEVICE, EPOCHS


def fail():
    ballast = torch.zeros(1 << 20, device=DEVICE)
    raise ValueError(len(ballast))


def main():
    model, optimizer = toy.network()
    batches = toy.loader(steps=40, rows=8)
    outputs, total, notes, problem = [], 0, [], None
    for epoch in range(EPOCHS):
        if epoch == 2:
            try:
                fail()
            except ValueError as error:
                problem = error
        for (x,) in batches:
            output = model(x.to(DEVICE))
            loss = toy.learn(optimizer, output)
            if epoch in range(5):  # `epoch < 5` would be read as a bound.
                outputs.append(output.detach())
                total += loss
                notes.append(f"{epoch} " * 10_000)
        if epoch == 4:
            outputs, total, notes, problem = [], 0, [], None
    print(problem)


main()
