"""One caught exception is kept for a summary, and with it a large activation."""

import torch
import toy
from toy import DEVICE, EPOCHS, FIXED


def try_large_batch(model):
    output = model(torch.zeros(2048, 32, device=DEVICE))  # allocates
    raise RuntimeError(f"{len(output)} rows are too many")


def main():
    model, optimizer = toy.network()
    batches, last_error = toy.loader(), None
    for epoch in range(EPOCHS):
        for (x,) in batches:
            toy.learn(optimizer, model(x.to(DEVICE)))
        if epoch == 2:
            try:
                try_large_batch(model)
            except RuntimeError as error:
                last_error = str(error) if FIXED else error
    print(last_error)


main()
