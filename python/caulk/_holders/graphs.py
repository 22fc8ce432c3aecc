"""Walks autograd graphs, counting nodes by epoch and finding what they saved.

It reads `_raw_saved_*`, never `_saved_*`, which would unpack: that reruns checkpointed forwards and calls
the user's hooks.
"""

import bisect
from collections import Counter
from collections.abc import Sequence
from typing import Any

from caulk._holders import objects
from caulk._holders.budget import Budget
from caulk._holders.claims import Claim, Claims
from caulk._holders.links import Link
from caulk._holders.tensors import Tensors

_LEAF = 2**64 - 1  # The sequence number of every `AccumulateGrad`.
_RECENT_NODES = 512


class Graphs:
    """`ends` holds the sequence number at which each of the last epochs ended, up to epoch `now`."""

    def __init__(
        self, claims: Claims, tensors: Tensors, budget: Budget, ends: Sequence[int], now: int
    ) -> None:
        self._claims = claims
        self._tensors = tensors
        self._budget = budget
        self._ends = ends
        self._first_epoch = now - len(ends) + 1
        # Holding a node's wrapper is what keeps its identity.
        self._owners: dict[Any, Link] = {}
        self._fields: dict[type, list[Any]] = {}
        self._packed: list[tuple[Claim, object]] = []

    def walk(self, outputs: list[tuple[Link, Any]]) -> None:
        """Walks from tensors and their nodes. The oldest goes first, so each keeps only what it added."""
        for link, node in sorted(outputs, key=lambda output: _sequence_number(output[1])):
            if self._budget.spent():
                return
            self.walk_on(self._claims.of(link), node)

    def take_packed(self) -> list[tuple[Claim, object]]:
        """The Python objects found on nodes so far: `ctx` attributes, and what saved-tensor hooks made."""
        packed, self._packed = self._packed, []
        return packed

    def walk_on(self, claim: Claim, start: Any) -> None:
        """Adds what lies behind this node to the claim."""
        owners, link, spent = self._owners, claim.link, self._budget.spent
        numbers, meets = [], set()
        pending = [(_sequence_number(start), start)]
        while pending and not spent():
            number, node = pending.pop()
            if node in owners:
                if number != _LEAF:  # Every graph meets at the parameters.
                    meets.add(owners[node])
                continue
            owners[node] = link
            if number != _LEAF:
                numbers.append(number)
                if not self._claims.are_settled:
                    self._read_saved(claim, node)
            elif type(node).__name__ == "AccumulateGrad":
                self._read_leaf(claim, node.variable)
            inputs = _inputs(node) or []
            if len(inputs) > 1:
                # Oldest next, so that a walk which is cut short has still seen how far back the graph goes.
                inputs.sort(key=_number, reverse=True)
            pending += inputs
        if claim.nodes is None:
            claim.nodes = self._by_epoch(numbers)
            claim.recent_nodes = numbers[-_RECENT_NODES:]
            claim.meets = tuple(meets - {link})
        else:
            claim.nodes.update(self._by_epoch(numbers))

    def _by_epoch(self, numbers: list[int]) -> Counter[int]:
        numbers.sort()
        counts: Counter[int] = Counter()
        before = 0
        for index, end in enumerate(self._ends):
            upto = bisect.bisect_left(numbers, end) if index < len(self._ends) - 1 else len(numbers)
            if upto > before:
                counts[self._first_epoch + index] = upto - before
                before = upto
        return counts

    def _read_leaf(self, claim: Claim, leaf: object) -> None:
        self._keep(claim, leaf)
        if (gradient := self._tensors.gradient(leaf)) is not None:
            self._keep(claim, gradient)
            claim.has_loop |= self._tensors.graph(gradient) is not None

    @objects.unless_odd(None)
    def _read_saved(self, claim: Claim, node: Any) -> None:
        for field in self._saved_fields(type(node)):
            try:
                slots = field.__get__(node)
            except RuntimeError:  # A list that backward has freed.
                continue
            for slot in slots if type(slots) is tuple else (slots,):
                if slot is not None and (data := self._tensors.saved(slot)) is not None:
                    self._keep(claim, data)
                    if not self._tensors.is_tensor(data):
                        self._keep(claim, getattr(slot, "unpack_hook", None))
        for value in objects.attributes(node).values():
            self._keep(claim, value)

    def _keep(self, claim: Claim, value: object) -> None:
        if self._tensors.is_tensor(value):
            self._claims.save(claim, value)
        elif value is not None:
            self._packed.append((claim, value))

    def _saved_fields(self, kind: type) -> list[Any]:
        if kind not in self._fields:
            names = [name for name in dir(kind) if name.startswith("_raw_saved_") and self._tensors.are_still]
            self._fields[kind] = [getattr(kind, name) for name in names]
        return self._fields[kind]


@objects.unless_odd(_LEAF)
def _sequence_number(node: Any) -> int:
    return int(node._sequence_nr())


@objects.unless_odd(None)
def _inputs(node: Any) -> list[tuple[int, Any]]:
    return [(each._sequence_nr(), each) for each, _ in node.next_functions if each is not None]


def _number(pair: tuple[int, Any]) -> int:
    return pair[0]
