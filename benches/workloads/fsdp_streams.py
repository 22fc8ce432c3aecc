"""One rank of 8 in FSDP-like training of a 7B Llama, with copies in place of collectives.

Weights are gathered one layer ahead on a side stream and freed after use; gradients are
reduced on another. Every hand-over between streams uses record_stream.
"""

from collections.abc import Iterator
from random import Random
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from benches.workloads.common import LLAMA_7B, LLAMA_VOCAB, hf, lognormal, tokens

WORLD = 8


class ShardedLayers:
    def __init__(self) -> None:
        config = hf().LlamaConfig(**LLAMA_7B, attn_implementation="sdpa")
        modeling = hf().models.llama.modeling_llama
        with torch.device("meta"):
            self.layer = modeling.LlamaDecoderLayer(config, 0)
        self.rotary = modeling.LlamaRotaryEmbedding(config).cuda()
        self.shapes = {name: p.shape for name, p in self.layer.named_parameters()}
        size = sum(shape.numel() for shape in self.shapes.values()) // WORLD
        self.shards = [torch.zeros(size, device="cuda") for _ in range(config.num_hidden_layers)]
        self.gather_stream, self.reduce_stream = torch.cuda.Stream(), torch.cuda.Stream()

    def gather(self, shard: Tensor) -> Tensor:
        with torch.cuda.stream(self.gather_stream):
            return shard.bfloat16().repeat(WORLD)

    def prefetched(self, shards: list[Tensor]) -> Iterator[Tensor]:
        upcoming = self.gather(shards[0])
        for following in [*shards[1:], None]:
            torch.cuda.current_stream().wait_stream(self.gather_stream)
            flat, upcoming = upcoming, None
            flat.record_stream(torch.cuda.current_stream())
            if following is not None:
                upcoming = self.gather(following)
            yield flat

    def apply(self, flat: Tensor, x: Tensor) -> Any:
        pieces = flat.split([shape.numel() for shape in self.shapes.values()])
        weights = {
            name: piece.view(shape) for (name, shape), piece in zip(self.shapes.items(), pieces, strict=True)
        }
        angles = self.rotary(x, torch.arange(x.shape[1], device="cuda")[None])
        return torch.func.functional_call(self.layer, weights, x, {"position_embeddings": angles})

    @torch.no_grad()
    def forward(self, x: Tensor) -> Tensor:
        self.gather_stream.wait_stream(torch.cuda.current_stream())
        self.inputs = []
        for flat in self.prefetched(self.shards):
            self.inputs.append(x)
            x = self.apply(flat, x)
        return x

    def backward(self, grad: Tensor) -> Tensor:
        for shard, flat in zip(self.shards[::-1], self.prefetched(self.shards[::-1]), strict=False):
            x = self.inputs.pop().detach().requires_grad_()
            grad, full = torch.autograd.grad(self.apply(flat.requires_grad_(), x), (x, flat), grad)
            self.reduce_stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.reduce_stream):
                shard.grad = full.view(WORLD, -1).sum(0).float()
            full.record_stream(self.reduce_stream)
            shard.grad.record_stream(torch.cuda.current_stream())
            del full
        torch.cuda.current_stream().wait_stream(self.reduce_stream)
        return grad


def steps(rng: Random) -> Iterator[None]:
    layers = ShardedLayers()
    table = torch.zeros(
        LLAMA_VOCAB, LLAMA_7B["hidden_size"], dtype=torch.bfloat16, device="cuda", requires_grad=True
    )
    optimizer = torch.optim.AdamW([*layers.shards, table], fused=True)
    for _ in range(40):
        ids = tokens(4, lognormal(rng, 1800, 0.5, 256, 4096))
        embedded = F.embedding(ids, table)
        hidden = layers.forward(embedded).requires_grad_()
        loss = F.cross_entropy(F.linear(hidden, table).float().flatten(0, 1), ids.flatten())
        loss.backward()
        embedded.backward(layers.backward(hidden.grad))
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        del embedded, hidden, loss
        yield
