"""Failed checks are kept as exceptions, whose tracebacks keep the frames that raised them."""

import toy
from toy import DEVICE, EPOCHS, FIXED

failures = []


def check(model, x):
    probe = model(x).detach()  # allocates
    raise ValueError(f"cannot calibrate {tuple(probe.shape)}")


def main():
    model, optimizer = toy.network()
    batches = toy.loader()
    for _ in range(EPOCHS):
        for (x,) in batches:
            toy.learn(optimizer, model(x.to(DEVICE)))
            try:
                check(model, x.to(DEVICE))
            except ValueError as error:
                failures.append(str(error) if FIXED else error)  # change


main()
