"""One search of the heap, stage by stage.

Where the job may wait, it is one hold. Otherwise a survey goes through the heap in slices and keeps only
addresses, and one last slice claims and names a sample of what that found.
"""

import functools
import gc
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from caulk._holders import instances
from caulk._holders.budget import Budget
from caulk._holders.census import Census, Counts
from caulk._holders.claims import Claim, Claims
from caulk._holders.graphs import Graphs
from caulk._holders.grouping import Grouping
from caulk._holders.instances import Instances
from caulk._holders.links import Link, Links
from caulk._holders.naming import GRADIENT, Namer
from caulk._holders.objects import length
from caulk._holders.roots import Modules, Roots
from caulk._holders.tensors import ARRAY, SAVED_TENSOR, TENSOR, Tensors
from caulk._holders.values import Example, Holding, Mass, Trail
from caulk._holders.written import read_users_words
from caulk._message import say
from caulk._native import heap, slices
from caulk._native.clock import sleep
from caulk._native.ledger import Block
from caulk._native.settings import search_seconds

T = TypeVar("T")
Blocks = Mapping[str, Sequence[Block]]  # By memory.

# The share of the budget by which each stage must end. Naming, and letting go of it all, take the rest.
_WALK, _TENSORS, _GRAPHS, _ORPHANS, _NAMING = 0.35, 0.55, 0.65, 0.7, 0.9
_LAST_SLICE = 1.4  # Its budget, in slices. Few searches use more than half of theirs.
_LATE_BLOCKS = 1000  # Of each memory.
_ATTEMPTS, _SECONDS_BETWEEN_ATTEMPTS = 4, 0.002
_LEAST_GROWTH = 64 << 10
_LARGEST_TRAIL_STOP = 10_000
_PACKED_DEPTH = 3


@dataclass(frozen=True, kw_only=True)
class Question:
    blocks: Blocks = field(default_factory=dict)
    # Lists the blocks again, up to a limit for each memory, if the job has run since they were listed.
    list_again: Callable[[int], Blocks] | None = None
    epoch: int = 0
    # The autograd sequence number at the end of each of the last epochs, up to `epoch`.
    sequence_ends: Sequence[int] = (0,)
    # Look only along these, if any. That is quick, but can miss a new holder.
    trails: Sequence[Trail] = ()
    # Count Python objects, and compare with these counts.
    census: Counts | None = None
    # Look for instances of these too.
    classes: Sequence[type] = ()


@dataclass(frozen=True, kw_only=True)
class Answer:
    complete: bool = False
    holdings: Sequence[Holding] = ()
    unclaimed: Sequence[tuple[str, Block]] = ()
    examples: Mapping[int, Example] = field(default_factory=dict)  # By line.
    counts: Counts | None = None
    grown: Sequence[Mass] = ()


def can_search() -> bool:
    return search_seconds() > 0 and heap.can_hold()


@functools.cache
def _say_if_unsupported() -> None:
    if search_seconds() > 0:
        say("the search for holders is off: it reads CPython 3.10 to 3.14, and no free-threaded build.")


def search(question: Question, seconds: float | None = None) -> Answer:
    """Finds what holds the blocks, every autograd graph, and the Python objects that have grown."""
    if not can_search():
        _say_if_unsupported()
        return Answer(unclaimed=[(memory, b) for memory, blocks in question.blocks.items() for b in blocks])
    return _in_last_hold(_Search.answer, question, search_seconds() if seconds is None else seconds)


def weigh(earlier: Counts | None = None) -> tuple[Counts, list[Mass]]:
    """Counts Python objects with their tensors' and arrays' data. It needs no ledger.

    Gives the holders that have grown since `earlier`, or without it the largest.
    """
    return (
        _in_last_hold(_Search.weigh, Question(census=earlier), search_seconds()) if can_search() else ({}, [])
    )


def count_instances(cls: type, earlier: Instances) -> Instances:
    """Counts them beneath each container, and gives those that have gained some since `earlier`."""
    if not can_search():
        return Instances()
    return _in_last_hold(lambda each: each.count(earlier), Question(classes=[cls]), search_seconds())


def _in_last_hold(finish: Callable[["_Search"], T], question: Question, seconds: float) -> T:
    whole, modules = Budget(seconds), Modules()
    read_users_words(modules)
    with heap.held():
        walker = heap.Walker(modules.fences(), question.classes)
    with walker:
        is_sliced = slices.time_left() < math.inf
        if is_sliced:
            _survey(walker, modules, question.trails, whole)
        attempts = _ATTEMPTS
        while True:
            slices.rest(until_parked=True)
            late, has_all_blocks = _listed_again(question) if is_sliced else (question, True)
            whole.allow(1)
            seconds_left = max(whole.left(), (1 - _NAMING) * seconds)
            budget = Budget(min(seconds_left, _LAST_SLICE * max(slices.time_left(), slices.SECONDS)))
            budget.ran_out = not has_all_blocks
            attempts -= 1
            with heap.held(seconds):
                tensors = Tensors()
                if not (tensors.may_change and attempts):
                    with tensors.plainly():
                        result = finish(_Search(late, budget, tensors, modules, walker))
                    break
            sleep(_SECONDS_BETWEEN_ATTEMPTS)
    slices.rest_if_due()
    return result


def _survey(walker: heap.Walker, modules: Modules, trails: Sequence[Trail], whole: Budget) -> None:
    whole.allow(_NAMING)
    is_over = False
    while not is_over and whole.left() > 0 and not slices.is_awaited():
        if slices.time_left() < slices.SECONDS / 2:
            slices.rest()
        with heap.held(whole.left()):
            classes = Tensors().classes
            tiers = _starts(modules, trails)[0] if trails else Roots(modules).lasting_first
            # Very many roots must still leave the walk some time.
            seconds = max(slices.time_left(), slices.SECONDS / 4)
            is_over = walker.survey(classes, tiers, min(seconds, whole.left()))
            del tiers
    slices.rest()
    walker.end_survey()


def _listed_again(question: Question) -> tuple[Question, bool]:
    """Also whether the blocks are now all there, and all alive."""
    if question.list_again is None:
        return question, True
    blocks = dict(question.list_again(_LATE_BLOCKS))
    crowded = [memory for memory in blocks if len(blocks[memory]) >= _LATE_BLOCKS]
    # Of two blocks at one address, the later counts.
    blocks |= {memory: [*question.blocks[memory], *blocks[memory]] for memory in crowded}
    return replace(question, blocks=blocks), not crowded


def _starts(modules: Modules, trails: Sequence[Trail]) -> tuple[list[list[object]], Roots | list[Link]]:
    """The tiers of objects to walk from, and what names them."""
    roots = Roots(modules)
    if not trails:
        return roots.tiers, roots
    ends = [
        _retrace(Link(value, None, trail.root), trail.identities)
        for trail in trails
        for value in list(roots.values_of(trail.root))[:1]
    ]
    return [[link.value for link in ends]], ends


class _Search:
    """It refers to the job's objects, so it must not outlive its hold."""

    def __init__(
        self, question: Question, budget: Budget, tensors: Tensors, modules: Modules, walker: heap.Walker
    ) -> None:
        self._question = question
        self._budget = budget
        self._tensors = tensors
        self._walker = walker
        self._namer = Namer()
        self._claims = Claims(question.blocks, tensors)
        self._graphs = Graphs(self._claims, tensors, budget, question.sequence_ends, question.epoch)
        tiers, starts = _starts(modules, question.trails)
        budget.allow(_WALK)
        self._links = Links(self._walk(tiers), starts)

    def answer(self) -> Answer:
        question, budget, links = self._question, self._budget, self._links
        counts, grown = None, []
        if question.census is not None:
            census = Census(links, self._namer, budget)
            counts, grown = census.counts(), census.grown(question.census, _LEAST_GROWTH)
        self._claim(links, _TENSORS, _GRAPHS)
        wants_orphans = question.census is not None or not self._claims.are_settled
        if wants_orphans and self._tensors.are_still and links.forest.complete and not question.trails:
            budget.allow(_ORPHANS)
            orphans = self._walker.orphans(self._tensors.classes, budget.left())
            budget.ran_out |= not orphans.complete
            for part in Links(orphans).garbage_first():
                self._claim(part, _ORPHANS, _ORPHANS)
        budget.allow(_NAMING)
        grouping = Grouping(self._claims, self._namer, self._tensors, budget, question.epoch)
        holdings = grouping.holdings()
        has_seen_all = self._tensors.are_still or (self._claims.are_settled and not self._tensors.may_change)
        return Answer(
            complete=not budget.ran_out and has_seen_all,
            holdings=holdings,
            unclaimed=self._claims.unclaimed() + (grouping.left_over() if budget.ran_out else []),
            examples=self._claims.examples,
            counts=counts,
            grown=grown,
        )

    def weigh(self) -> tuple[Counts, list[Mass]]:
        census, earlier = Census(self._links, self._namer, self._budget), self._question.census
        self._budget.allow(_GRAPHS)
        census.add_buffers(self._tensors)
        return census.counts(), census.largest() if earlier is None else census.grown(earlier, _LEAST_GROWTH)

    def count(self, earlier: Instances) -> Instances:
        self._budget.allow(_NAMING)
        return instances.count(self._links, self._namer, self._budget, earlier)

    def _walk(self, tiers: list[list[object]]) -> heap.Forest:
        forest = self._walker.walk(self._tensors.classes, tiers, self._budget.left())
        self._budget.ran_out |= not forest.complete
        return forest

    def _claim(self, links: Links, tensors_share: float, graphs_share: float) -> None:
        tensors, claims, budget = self._tensors, self._claims, self._budget
        budget.allow(tensors_share)
        outputs: list[tuple[Link, Any]] = []
        gradients = []
        for index, target in links.targets():
            if budget.spent():
                break
            value = links.forest.objects[index]
            for block in claims.blocks_of(value):
                claims.hold(links[index], block)
            if target == TENSOR:
                if (node := tensors.graph(value)) is not None:
                    outputs.append((links[index], node))
                if (gradient := tensors.gradient(value)) is not None:
                    gradients.append(links[index].below(gradient, GRADIENT))
        budget.allow(graphs_share)
        for link in gradients:
            if budget.spent():
                break
            for block in claims.blocks_of(link.value):
                claims.hold(link, block)
            if (node := tensors.graph(link.value)) is not None:
                outputs.append((link, node))

        self._graphs.walk(outputs)
        for _ in range(_PACKED_DEPTH):
            if packed := self._graphs.take_packed():
                self._claim_packed(packed)

    def _claim_packed(self, packed: list[tuple[Claim, object]]) -> None:
        """Python objects on a graph's nodes lead to more tensors, such as the inputs of a checkpoint."""
        forest = self._walk([[value for _, value in packed]])
        owners: list[Claim] = []
        for value, parent, root, target in zip(
            forest.objects, forest.parents, forest.roots, forest.targets, strict=True
        ):
            if self._budget.spent():
                break
            owners.append(packed[root][0] if parent == heap.NONE else owners[parent])
            data = self._tensors.saved(value) if target == SAVED_TENSOR else value
            if target == ARRAY or self._tensors.is_tensor(data):
                self._claims.save(owners[-1], data)
            if self._tensors.is_tensor(data) and (node := self._tensors.graph(data)) is not None:
                self._graphs.walk_on(owners[-1], node)


def _retrace(link: Link, identities: Sequence[int]) -> Link:
    """Goes as far along a trail as it still leads."""
    for identity in identities:
        members = _members(link)
        # Naming an attribute gives its instance a dictionary, which the earlier walk did not pass through.
        tables = [member for member in members if type(member.value) is dict][:1]
        members += [member for table in tables for member in _members(table)]
        found = next((member for member in members if id(member.value) == identity), None)
        if found is None:
            break
        link = found
    return link


def _members(link: Link) -> list[Link]:
    is_small = (length(link.value) or 0) <= _LARGEST_TRAIL_STOP
    return [link.below(value) for value in gc.get_referents(link.value)] if is_small else []
