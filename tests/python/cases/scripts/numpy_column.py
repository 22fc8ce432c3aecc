"""One column of each output is kept as a NumPy view, which keeps the whole tensor."""

import toy
from toy import DEVICE, EPOCHS, FIXED


def main():
    model, optimizer = toy.network()
    batches, scores = toy.loader(), []
    for _ in range(EPOCHS):
        for (x,) in batches:
            output = model(x.to(DEVICE))
            toy.learn(optimizer, output)
            table = output.detach().sigmoid().cpu().numpy()  # allocates
            scores.append(table[:, 0].copy() if FIXED else table[:, 0])  # change
    print(len(scores))


main()
