"""A monitor with slots keeps a copy of every gradient, under each parameter's name."""

from collections import defaultdict
from dataclasses import dataclass, field

import torch
import toy
from toy import DEVICE, EPOCHS, FIXED


@dataclass(slots=True)
class GradientMonitor:
    by_name: dict = field(default_factory=lambda: defaultdict(list))

    def observe(self, model):
        for name, parameter in model.named_parameters():
            gradient = parameter.grad.norm().item() if FIXED else parameter.grad.clone()  # allocates
            self.by_name[name].append(gradient)  # change


def main():
    model, optimizer = toy.network()
    batches, monitor = toy.loader(), GradientMonitor()
    for _ in range(EPOCHS):
        for (x,) in batches:
            toy.learn(optimizer, model(x.to(DEVICE)))
            with torch.no_grad():
                monitor.observe(model)


main()
