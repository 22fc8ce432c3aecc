"""A monitor's recurrent state is carried from step to step with its graph."""

import torch
import toy
from torch import nn
from toy import DEVICE, EPOCHS, FIXED


class Tracker(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(1))

    def forward(self, output, state):
        state = torch.tanh(self.gain * (state.mean() + output.mean()) + output)  # allocates
        return state.mean(), state


def main():
    model, optimizer = toy.network()
    batches, tracker = toy.loader(), Tracker().to(DEVICE)
    memory = torch.zeros(64, 1024, device=DEVICE)
    for _ in range(EPOCHS):
        for (x,) in batches:
            output = model(x.to(DEVICE))
            toy.learn(optimizer, output)
            drift, memory = tracker(output.detach(), memory)  # change
            if FIXED:
                memory = memory.detach()
        print(drift.item())


main()
