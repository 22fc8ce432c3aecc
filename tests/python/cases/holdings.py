"""Arrays for a search to find, and objects to hold them."""

import collections
import dataclasses

import numpy as np

from caulk._holders.search import Question, search
from caulk._native.ledger import Block

NOW = 5
BUDGET = 30  # Ample, so that a slow machine finds the same.


class Batches:
    """Makes arrays, and describes them as the ledger would, without keeping them."""

    def __init__(self):
        self.blocks = []

    def one(self, epoch=NOW):
        array = np.zeros(512)
        self.blocks.append(Block(array.ctypes.data, array.nbytes, site=1, line=1, epoch=epoch))
        return array

    def each_epoch(self):
        return [self.one(epoch) for epoch in range(1, NOW + 1)]

    def search(self, seconds=BUDGET, **more):
        return search(Question(blocks={"python": self.blocks}, epoch=NOW, **more), seconds)

    def holders(self):
        return [holding.holder for holding in self.search().holdings if holding.blocks]

    def paths(self):
        return sorted(holder.path for holder in self.holders())


@dataclasses.dataclass(slots=True)
class Slotted:
    items: object


class Plain:
    def __init__(self, items):
        self.items = items


Pair = collections.namedtuple("Pair", "left right")
