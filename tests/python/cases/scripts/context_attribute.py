"""A custom function keeps a mask on `ctx`, which backward does not free, and the losses are kept."""

import torch
import toy
from toy import DEVICE, EPOCHS, FIXED


class Clip(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.inside = (x.abs() < 1).float()  # allocates
        return x.clamp(-1, 1)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.inside


def main():
    model, optimizer = toy.network()
    batches, losses = toy.loader(), []
    for _ in range(EPOCHS):
        for (x,) in batches:
            loss = toy.learn(optimizer, Clip.apply(model(x.to(DEVICE))))
            losses.append(loss.item() if FIXED else loss)  # change


main()
