"""A 7B Llama serving up to 12 requests in turn on 4 streams, each with its own growing KV cache."""

from collections.abc import Iterator
from dataclasses import dataclass
from random import Random

import torch

from benches.workloads.common import LLAMA_7B, decode, llama, lognormal, tokens


@dataclass
class Request:
    stream: torch.cuda.Stream
    ids: torch.Tensor
    remaining: int
    cache: object = None


def steps(rng: Random) -> Iterator[None]:
    model = llama(LLAMA_7B).eval()
    streams, active = [torch.cuda.Stream() for _ in range(4)], []
    for _ in range(80):
        if len(active) < 12 and rng.random() < 0.7:
            with torch.cuda.stream(stream := rng.choice(streams)):
                active.append(
                    Request(
                        stream, tokens(1, lognormal(rng, 700, 0.9, 16, 4000)), lognormal(rng, 10, 0.7, 2, 40)
                    )
                )
        for request in active:
            with torch.cuda.stream(request.stream):
                request.ids, request.cache = decode(model, request.ids, request.cache)
            request.remaining -= 1
        active = [request for request in active if request.remaining]
        yield
