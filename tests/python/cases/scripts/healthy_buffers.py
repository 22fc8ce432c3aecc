"""Buffers that rise for the whole run, each with a bound of another kind."""

import collections
import functools
import heapq
import queue

import toy
from toy import DEVICE, EPOCHS

KEEP = 200


class Ring:
    def __init__(self, capacity):
        self.capacity = capacity
        self.memory = []
        self.position = 0

    def push(self, item):
        if len(self.memory) < self.capacity:
            self.memory.append(None)
        self.memory[self.position] = item
        self.position = (self.position + 1) % self.capacity


class Evicting:
    def __init__(self, most):
        self.most = most
        self.items = collections.OrderedDict()

    def put(self, key, value):
        self.items[key] = value
        while len(self.items) > self.most:
            self.items.popitem(last=False)


@functools.lru_cache(maxsize=128)
def doubled(output):
    return output * 2


def main(limit):
    model, optimizer = toy.network()
    batches, ring, evicting = toy.loader(), Ring(100), Evicting(300)
    recent, waiting = collections.deque(maxlen=120), queue.Queue(maxsize=500)
    slots, sliding, hardest, periodic = [None] * 1000, [], [], []
    step = 0
    for epoch in range(EPOCHS):
        for (x,) in batches:
            output = model(x.to(DEVICE))
            toy.learn(optimizer, output)
            output = output.detach()[:16]
            ring.push((output.clone(), step))
            evicting.put(step, output.clone())
            recent.append(output.clone())
            waiting.put(output.clone())
            doubled(output.clone())
            slots[step] = output.clone()
            sliding.append(output.clone())
            sliding = sliding[-KEEP:]
            heapq.heappush(hardest, (step, output.clone()))
            if len(hardest) > limit:
                heapq.heappop(hardest)
            periodic.append(output.clone())
            step += 1
        if epoch % 10 == 9:
            periodic.clear()


main(limit=90)
