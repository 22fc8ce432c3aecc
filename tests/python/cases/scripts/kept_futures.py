"""Finished futures keep their results."""

from concurrent.futures import ThreadPoolExecutor

import toy
from toy import DEVICE, EPOCHS, FIXED


def rescale(output):
    return output * 255  # allocates


def main():
    model, optimizer = toy.network()
    batches, submitted = toy.loader(), []
    with ThreadPoolExecutor(1) as pool:
        for _ in range(EPOCHS):
            for (x,) in batches:
                output = model(x.to(DEVICE))
                toy.learn(optimizer, output)
                submitted.append(pool.submit(rescale, output.detach()))  # change
            for future in submitted:
                future.result()
            if FIXED:
                submitted = []


main()
