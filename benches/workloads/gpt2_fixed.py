"""GPT-2 medium pre-training: every batch is 8 x 1024 tokens."""

from collections.abc import Iterator
from random import Random

import torch

from benches.workloads.common import autocast, hf, tokens, update


def steps(rng: Random) -> Iterator[None]:
    with torch.device("cuda"):
        model = hf().GPT2LMHeadModel(hf().GPT2Config(n_embd=1024, n_layer=24, n_head=16, use_cache=False))
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(24):
        ids = tokens(8, 1024)
        with autocast():
            loss = model(ids, labels=ids).loss
        update(optimizer, loss)
        yield
