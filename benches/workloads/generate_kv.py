"""Batched generation with a 7B Llama whose KV cache is regrown by torch.cat for every token."""

from collections.abc import Iterator
from random import Random

from benches.workloads.common import LLAMA_7B, decode, llama, tokens

BATCHES = [(16, 300, 128), (32, 90, 160), (8, 1500, 64), (24, 500, 96)]  # rows, prompt, new tokens


def steps(rng: Random) -> Iterator[None]:
    model = llama(LLAMA_7B).eval()
    for rows, prompt, new in BATCHES:
        ids, cache = tokens(rows, prompt), None
        for _ in range(new):
            ids, cache = decode(model, ids, cache)
            yield
