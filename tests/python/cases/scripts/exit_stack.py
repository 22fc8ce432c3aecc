"""Clean-up for each step is pushed onto a stack that lasts the whole job."""

from contextlib import ExitStack

import toy
from toy import DEVICE, EPOCHS, FIXED


def release(scratch):
    scratch.zero_()


def main():
    model, optimizer = toy.network()
    batches = toy.loader()
    with ExitStack() as cleanup:
        for _ in range(EPOCHS):
            for (x,) in batches:
                output = model(x.to(DEVICE))
                scratch = output.detach() + 1  # allocates
                cleanup.callback(release, scratch)  # change
                toy.learn(optimizer, output)
                if FIXED:
                    cleanup.close()


main()
