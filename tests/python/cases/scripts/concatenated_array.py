"""An array is rebuilt, longer, in every step."""

import numpy as np
import toy
from toy import DEVICE, EPOCHS, FIXED


def main():
    model, optimizer = toy.network()
    batches, predictions = toy.loader(), np.zeros((0, 1024), np.float32)
    for _ in range(EPOCHS):
        if FIXED:
            predictions = predictions[:0]
        for (x,) in batches:
            output = model(x.to(DEVICE))
            toy.learn(optimizer, output)
            predictions = np.concatenate([predictions, output.detach().cpu().numpy()])  # allocates  # change


main()
