"""The thread that should empty a queue waits for a signal that never comes."""

import queue
import threading

import toy
from toy import DEVICE, EPOCHS, FIXED


class Writer(threading.Thread):
    def __init__(self):
        super().__init__(daemon=True)
        self.inbox = queue.Queue()
        self.ready = threading.Event()

    def run(self):
        self.ready.wait()
        while True:
            self.inbox.get()
            self.inbox.task_done()


def main():
    model, optimizer = toy.network()
    batches, writer = toy.loader(), Writer()
    writer.start()
    for epoch in range(EPOCHS):
        for (x,) in batches:
            output = model(x.to(DEVICE))  # allocates
            toy.learn(optimizer, output)
            writer.inbox.put((epoch, output.detach()))  # change
        if FIXED:
            writer.ready.set()
            writer.inbox.join()


main()
