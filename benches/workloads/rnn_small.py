"""A two-layer LSTM language model unrolled in Python: many small tensors, variable length."""

from collections.abc import Iterator
from random import Random

import torch
from torch import nn

from benches.workloads.common import lognormal, tokens, update

WIDTH, VOCAB, BATCH = 650, 10000, 64


def steps(rng: Random) -> Iterator[None]:
    embedding, head = nn.Embedding(VOCAB, WIDTH), nn.Linear(WIDTH, VOCAB)
    cells = [nn.LSTMCell(WIDTH, WIDTH) for _ in range(2)]
    optimizer = torch.optim.Adam(nn.ModuleList([embedding, *cells, head]).cuda().parameters())
    for _ in range(80):
        ids = tokens(lognormal(rng, 70, 0.5, 10, 250), BATCH)
        states, outputs = [None] * len(cells), []
        for x in embedding(ids):
            for index, cell in enumerate(cells):
                states[index] = cell(x, states[index])
                x = nn.functional.dropout(states[index][0], 0.3)
            outputs.append(x)
        update(optimizer, nn.functional.cross_entropy(head(torch.cat(outputs)), ids.flatten()))
        yield
