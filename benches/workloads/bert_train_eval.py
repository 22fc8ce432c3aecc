"""BERT-large masked LM: training alternates with evaluation at a larger batch that keeps its predictions."""

from collections.abc import Iterator
from random import Random

import torch

from benches.workloads.common import autocast, hf, padded_batch, update


def steps(rng: Random) -> Iterator[None]:
    config = hf().BertConfig(
        hidden_size=1024, intermediate_size=4096, num_hidden_layers=24, num_attention_heads=16
    )
    with torch.device("cuda"):
        model = hf().BertForMaskedLM(config)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(6):
        model.train()
        for _ in range(12):
            ids, mask = padded_batch(rng, 32, 70, 512)
            with autocast():
                loss = model(ids, attention_mask=mask, labels=ids).loss
            update(optimizer, loss)
            yield
        model.eval()
        predictions = []
        for batch in [96] * 7 + [rng.randrange(1, 96)]:
            ids, mask = padded_batch(rng, batch, 70, 512)
            with torch.no_grad(), autocast():
                predictions.append(model(ids, attention_mask=mask).logits.argmax(-1).flatten())
            yield
        torch.cat(predictions).cpu()
