"""A memory of recent states is cut to length, but never detached."""

import torch
import toy
from toy import DEVICE, EPOCHS, FIXED


def main():
    model, optimizer = toy.network()
    batches, memory = toy.loader(), torch.zeros(64, 1024, device=DEVICE)
    for _ in range(EPOCHS):
        for (x,) in batches:
            toy.learn(optimizer, model(x.to(DEVICE)))
            with torch.set_grad_enabled(not FIXED):
                state = model(x.to(DEVICE)).tanh()  # allocates
            memory = torch.cat([memory, state])[-64:]  # change


main()
