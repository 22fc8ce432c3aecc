"""LoRA fine-tuning of a 7B Llama with activation checkpointing and variable sequence length."""

from collections.abc import Iterator
from random import Random

import torch
from torch import nn

from benches.workloads.common import LLAMA_7B, autocast, llama, padded_batch, update


class LoRA(nn.Module):
    def __init__(self, base: nn.Linear, rank: int = 16) -> None:
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, rank, bias=False, device="cuda")
        self.up = nn.Linear(rank, base.out_features, bias=False, device="cuda")

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.base(x) + self.up(self.down(nn.functional.dropout(x, 0.05))) * 2


def steps(rng: Random) -> Iterator[None]:
    model = llama(LLAMA_7B, use_cache=False).requires_grad_(False)
    for layer in model.model.layers:
        for name in ("q_proj", "v_proj"):
            setattr(layer.self_attn, name, LoRA(getattr(layer.self_attn, name)))
    model.gradient_checkpointing_enable({"use_reentrant": False})
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
    for _ in range(60):
        ids, mask = padded_batch(rng, 8, 600, 4096)
        with autocast():
            loss = model(ids, attention_mask=mask, labels=ids).loss
        update(optimizer, loss)
        yield
