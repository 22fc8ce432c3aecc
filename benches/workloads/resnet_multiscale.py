"""ResNet-50 on detection-style batches whose height and width change every step."""

from collections.abc import Iterator
from random import Random

import torch
import torchvision

from benches.workloads.common import autocast, tokens, update


def steps(rng: Random) -> Iterator[None]:
    model = torchvision.models.resnet50().cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(200):
        height, width = rng.randrange(480, 801, 32), rng.randrange(640, 1345, 32)
        images = torch.empty(16, 3, height, width, device="cuda")
        with autocast():
            loss = torch.nn.functional.cross_entropy(model(images), tokens(16))
        update(optimizer, loss)
        yield
