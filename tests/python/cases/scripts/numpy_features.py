"""NumPy arrays pile up in a dictionary of lists, which a helper fills under another name."""

import collections

import numpy as np
import toy
from toy import DEVICE, EPOCHS, FIXED


def collect(table, split, output):
    features = output.detach().cpu().numpy().astype(np.float64)  # allocates
    table[split].append(features)  # change


def main():
    model, optimizer = toy.network()
    batches, embeddings = toy.loader(), collections.defaultdict(list)
    for _ in range(EPOCHS):
        for (x,) in batches:
            output = model(x.to(DEVICE))
            toy.learn(optimizer, output)
            collect(embeddings, "train", output)
        if FIXED:
            embeddings.clear()


main()
