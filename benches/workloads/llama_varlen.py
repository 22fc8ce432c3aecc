"""Full fine-tuning of a 1.1B Llama in bf16, each batch padded to its longest sequence."""

from collections.abc import Iterator
from random import Random

import torch

from benches.workloads.common import LLAMA_1B, llama, padded_batch, update


def steps(rng: Random) -> Iterator[None]:
    model = llama(LLAMA_1B, use_cache=False)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for _ in range(120):
        ids, mask = padded_batch(rng, 4, 400, 2048)
        update(optimizer, model(ids, attention_mask=mask, labels=ids).loss)
        yield
