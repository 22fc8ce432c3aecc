"""A handler of the user's own keeps every message, and only `logging` refers to it."""

import logging

import toy
from toy import DEVICE, EPOCHS, FIXED


class Recorder(logging.Handler):
    def __init__(self):
        super().__init__()
        self.messages = []

    def emit(self, record):
        self.messages.append(record.getMessage())  # change
        if FIXED:
            del self.messages[:-4]


def main():
    logging.getLogger("job").addHandler(Recorder())
    model, optimizer = toy.network()
    batches = toy.loader()
    for epoch in range(EPOCHS):
        for (x,) in batches:
            toy.learn(optimizer, model(x.to(DEVICE)))
            logging.getLogger("job").warning("epoch %d: %s", epoch, "0.125 " * 20_000)


main()
