"""Buffers that rise for the whole run, whose bounds do not test their length where they store."""

import collections
import random

import torch
import toy
from toy import DEVICE, EPOCHS


class Reservoir:
    def __init__(self, capacity):
        self.capacity, self.items, self.seen = capacity, [], 0

    def offer(self, item):
        self.seen += 1
        if self.seen <= self.capacity:
            self.items.append(item)
        elif (place := random.randrange(self.seen)) < self.capacity:
            self.items[place] = item


class Pool:
    def __init__(self, most):
        self.most, self.count, self.images = most, 0, []

    def swap(self, image):
        if self.count < self.most:
            self.count = self.count + 1
            self.images.append(image)


class Asking:
    def __init__(self, most):
        self.most, self.rows = most, []

    def is_full(self):
        return len(self.rows) >= self.most

    def take(self, row):
        if self.is_full():
            del self.rows[0]
        self.rows.append(row)


class ByPosition:
    def __init__(self, most):
        self.most, self.table, self.position = most, {}, 0

    def write(self, value):
        self.table[self.position] = value
        self.position = (self.position + 1) % self.most


class Flagged:
    def __init__(self, most):
        self.most, self.slots, self.cursor, self.full = most, [], 0, False

    def fill(self, value):
        if self.full:
            self.slots[self.cursor] = value
        else:
            self.slots.append(value)
        self.cursor += 1
        if self.cursor == self.most:
            self.cursor, self.full = 0, True


class Budgeted:
    def __init__(self, budget):
        self.budget, self.used, self.values = budget, 0, {}

    def admit(self, key, value):
        if self.used + value.nbytes > self.budget:
            return
        self.values[key] = value
        self.used += value.nbytes


class Newest(collections.OrderedDict):
    most = 400

    def __setitem__(self, key, value):
        super().__setitem__(key, value)
        while len(self) > self.most:
            self.popitem(last=False)


class Bank:
    def __init__(self, rows):
        self.most, self.keys = rows, torch.empty(0, 1024, device=DEVICE)

    def enqueue(self, keys):
        self.keys = torch.cat([keys, self.keys])[: self.most]


def main():
    model, optimizer = toy.network()
    reservoir, pool, asking, by_position = Reservoir(500), Pool(200), Asking(300), ByPosition(1000)
    flagged, budgeted, newest, bank = Flagged(500), Budgeted(1 << 30), Newest(), Bank(65536)
    window, lagging, expiring = collections.deque(), {}, {}
    capped, calibration, filtered, joined = [], [], [], []
    batches, step = toy.loader(), 0
    for epoch in range(EPOCHS):
        for (x,) in batches:
            output = model(x.to(DEVICE))
            toy.learn(optimizer, output)
            output = output.detach()[:16]
            step += 1
            reservoir.offer(output.clone())
            pool.swap(output.clone())
            asking.take(output.clone())
            by_position.write(output.clone())
            flagged.fill(output.clone())
            budgeted.admit(step, output.clone())
            newest[step] = output.clone()
            bank.enqueue(output)
            window.append((step, output.clone()))
            while window[0][0] < step - 500:
                window.popleft()
            lagging[step] = output.clone()
            lagging.pop(step - 500, None)
            expiring[step] = output.clone()
            for born in list(expiring):
                if step - born > 500:
                    del expiring[born]
            capped.append(output.clone())
            for _ in range(len(capped) - 400):
                capped.pop(0)
            if epoch < 20:
                calibration.append(output.clone())
            filtered.append((epoch, output.clone()))
            joined = [*joined, output.clone()][-100:]
        filtered = [entry for entry in filtered if entry[0] > epoch - 20]


main()
