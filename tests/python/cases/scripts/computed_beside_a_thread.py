"""A tensor is replaced by a longer one, and at every other step another thread runs during that line."""

import threading
from queue import SimpleQueue
from time import sleep

import torch
import toy
from toy import EPOCHS


class Bank:
    def __init__(self):
        self.keys = torch.zeros(0, 1024)


def serve():
    while True:
        requests.get()


requests = SimpleQueue()
threading.Thread(target=serve, daemon=True).start()
model, optimizer = toy.network()
batches, bank = toy.loader(), Bank()
for _ in range(EPOCHS):
    for step, (x,) in enumerate(batches):
        output = model(x)
        parts = [bank.keys, output.detach()]
        vars(bank)["keys"] = (step % 2 and (requests.put(0) or sleep(0.02))) or torch.cat(parts)  # change
        del parts
        toy.learn(optimizer, output)
