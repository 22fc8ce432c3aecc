"""A layer notes auxiliary outputs in thread-local storage, and nothing takes them out."""

import threading

import toy
from toy import DEVICE, EPOCHS, FIXED

_context = threading.local()


def note_auxiliary(value):
    if not hasattr(_context, "auxiliary"):
        _context.auxiliary = []
    _context.auxiliary.append(value)  # change


def main():
    model, optimizer = toy.network()
    batches = toy.loader()
    for _ in range(EPOCHS):
        for (x,) in batches:
            output = model(x.to(DEVICE))
            note_auxiliary(output.detach().softmax(-1))  # allocates
            toy.learn(optimizer, output)
            if FIXED:
                _context.auxiliary = []


main()
