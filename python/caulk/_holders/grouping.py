"""Turns claims into holders.

Going down from a root, the holder is the first collection whose entries each come from one moment while
the collection spans many. Beneath it nothing is named but one typical entry, so that a million entries
cost little more than ten.
"""

import gc
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace

from caulk._holders import containers, objects
from caulk._holders.budget import Budget
from caulk._holders.claims import Claim, Claims
from caulk._holders.links import Link
from caulk._holders.naming import ENTRY, GRAPH, UNSPOKEN, Namer, Path, generalised
from caulk._holders.routes import tables_of, targets_of
from caulk._holders.tensors import Tensors
from caulk._holders.values import AND_SO_ON, Container, Growth, Holder, Holding, Origin, Step, Trail, spell
from caulk._native.ledger import Block

_MANY_EPOCHS = 3  # An entry may straddle two.
_FEW_KEYS = 3  # More siblings than this are spelt `[*]`.
_FEW_ENTRIES = 8
_OLDEST_AGE = 62
_MOST_RIVALS = 8
_MOST_WATCHED = 12
_MOST_CYCLE_OBJECTS = 2000


@dataclass
class _Group:
    link: Link  # The first of the collections, or of the values.
    steps: Path
    growth: Growth
    container: Container | None
    claims: list[Claim] = field(default_factory=list)


class Grouping:
    def __init__(self, claims: Claims, namer: Namer, tensors: Tensors, budget: Budget, now: int) -> None:
        self._claims = claims.by_link
        self._namer = namer
        self._tensors = tensors
        self._budget = budget
        self._now = now
        self._children: defaultdict[Link | None, list[Link]] = defaultdict(list)
        self._ages: dict[Link, int] = {}  # A bit for each epoch that has left something beneath the link.
        self._paths: dict[Link, Path] = {}
        self._groups: dict[tuple[str, Growth], _Group] = {}
        self._met_by: defaultdict[Link, list[Link]] = defaultdict(list)

    def holdings(self) -> list[Holding]:
        for claim in self._claims.values():
            self._add(claim)
        pending = [(root, self._namer.path(root)) for root in reversed(self._children[None])]
        while pending and not self._budget.spent():
            link, path = pending.pop()
            self._paths[link] = path
            pending += self._visit(link, path)
        groups = list(self._groups.values())
        largest = sorted(groups, key=_weight, reverse=True)[:_MOST_WATCHED]
        return [
            self._holding(group, may_be_watched=any(group is each for each in largest)) for group in groups
        ]

    def left_over(self) -> list[tuple[str, Block]]:
        """The blocks that `holdings` had no time to give a holder."""
        filed = {claim.link for group in self._groups.values() for claim in group.claims}
        return [entry for link, claim in self._claims.items() if link not in filed for entry in claim.blocks]

    def _add(self, claim: Claim) -> None:
        ages = self._ages_of(claim)
        for met in claim.meets:
            self._met_by[met].append(claim.link)
        link: Link | None = claim.link
        while link is not None and (known := self._ages.get(link, 0)) | ages != known:
            if not known:
                self._children[link.parent].append(link)
            self._ages[link] = known | ages
            link = link.parent

    def _ages_of(self, claim: Claim) -> int:
        ages = 0
        for _, block in claim.blocks:
            ages |= 1 << min(max(self._now - block.epoch, 0), _OLDEST_AGE)
        for epoch in claim.nodes or ():
            ages |= 1 << min(self._now - epoch, _OLDEST_AGE)
        return ages

    def _visit(self, link: Link, path: Path) -> list[tuple[Link, Path]]:
        """Files what ends at this link, and returns the children to go on to."""
        if claim := self._claims.get(link):
            is_chain = self._ages_of(claim).bit_count() >= _MANY_EPOCHS or AND_SO_ON in path
            self._group(link, path, "chain" if is_chain else "slots").claims.append(claim)

        children = self._children.get(link, [])
        edges = [(child, *self._namer.edge(child)) for child in children[:: 1 + len(children) // 1024]]
        if self._is_opaque_collection(link, [step for _, _, step in edges]):
            self._file(link, path, list(children), len(children))
            return []
        if any(step is None for _, _, step in edges):
            named = {child for child, _, step in edges if step is not None}
            inner = self._file_entries(link, path, [child for child in children if child not in named])
            edges = [edge for edge in edges if edge[0] in named]
            edges += [
                (child, link, self._namer.key(child) if len(inner) <= _FEW_KEYS else ENTRY) for child in inner
            ]
        elif len(edges) < len(children):
            edges = [(child, *self._namer.edge(child)) for child in children]

        onward = []
        for child, owner, step in edges:
            assert owner is not None and step is not None
            onward.append((child, _shortened(self._namer.extend(self._paths[owner], step, child))))
        return onward

    def _file_entries(self, collection: Link, path: Path, children: list[Link]) -> list[Link]:
        """Returns the children that are no mere entries, because the growth is inside them."""
        ages = self._ages[collection]
        # A record's few fields each lead on, even if all are of one age. A list's entries are alike.
        few = len(children) == 1 or (len(children) <= _FEW_ENTRIES and self._is_record(children[-1]))
        inner: list[Link] = []
        entries: list[Link] = []
        for child in children:
            is_inner = self._ages[child].bit_count() >= _MANY_EPOCHS or (few and self._ages[child] == ages)
            (inner if is_inner else entries).append(child)
        if entries:
            self._file(collection, path, entries, len(children))
        return inner

    def _file(self, collection: Link, path: Path, entries: list[Link], filled: int) -> None:
        group = self._group(collection, path, "collection")
        if group.container is None:
            group.container = containers.describe(collection, self._namer.edge(collection)[0], filled)
            if group.container and self._budget.ran_out:
                group.container = replace(group.container, sampled=filled)
        while entries:
            link = entries.pop()
            entries += self._children.get(link, ())
            if claim := self._claims.get(link):
                group.claims.append(claim)

    def _is_opaque_collection(self, link: Link, steps: list[Step | None]) -> bool:
        """A container written in C has no length to ask for, but holds nameless values from many epochs."""
        is_nameless = len(steps) > _FEW_KEYS and all(step is UNSPOKEN for step in steps)
        return is_nameless and self._ages[link].bit_count() >= _MANY_EPOCHS

    def _is_record(self, field: Link) -> bool:
        assert field.parent is not None
        return objects.is_a(field.parent.value, tuple) or self._namer.key(field).name.startswith(("'", '"'))

    def _group(self, link: Link, path: Path, growth: Growth) -> _Group:
        """Paths that differ only in numbers, as a model's layers do, are one holder."""
        key = f"{link.root.origin} {path[0].scope} {spell(map(generalised, path))}", growth
        group = self._groups.setdefault(key, _Group(link, path, growth, None))
        if group.steps is not path and len(group.steps) == len(path):
            pairs = zip(group.steps, path, strict=True)
            group.steps = tuple(old if old.text == new.text else generalised(old) for old, new in pairs)
        return group

    def _holding(self, group: _Group, *, may_be_watched: bool) -> Holding:
        claims = group.claims
        blocks = tuple(entry for claim in claims for entry in claim.blocks)
        nodes: Counter[int] = Counter()
        for claim in claims:
            if claim.nodes:
                nodes.update(claim.nodes)
        saved = sum(claim.saved for claim in claims)
        sample = claims[:: 1 + len(claims) // 512]
        typical = max(sample, key=lambda c: (sum(block.bytes for _, block in c.blocks), len(c.recent_nodes)))
        newest = max(claims, key=lambda claim: claim.recent_nodes[-1] if claim.recent_nodes else -1)

        tail: Path = ()
        if group.growth == "collection":
            tail = _tail(self._namer, typical.link, [claim.link for claim in claims], group)
        if 2 * typical.saved >= sum(block.bytes for _, block in typical.blocks):
            tail += (GRAPH,)
        holder = Holder(
            origin=origin_of(group.link, group.steps),
            growth=group.growth,
            steps=group.steps,
            tail=tail,
            container=group.container,
            cycle=_cycle(self._namer, group.link.lineage()[0]) if group.link.root.origin == "garbage" else (),
            trail=trail_to(group.link, group.steps),
            tables=tables_of(group.link, group.steps, self._namer) if may_be_watched else (),
            targets=targets_of(group.link, group.steps, self._namer) if may_be_watched else (),
        )
        example = self._tensors.example(typical.link.value)
        return Holding(
            holder=holder,
            blocks=blocks,
            saved=saved,
            visible=sum(claim.visible for claim in claims),
            nodes=nodes,
            recent_nodes=tuple(newest.recent_nodes),
            has_loop=any(claim.has_loop for claim in claims),
            scalar=example is not None and example.shape in ((), (1,)),
            is_uncoalesced=self._tensors.is_uncoalesced(typical.link.value),
            rivals=self._rivals(group) if group.growth == "chain" else (),
        )

    def _rivals(self, group: _Group) -> tuple[Holder, ...]:
        found = [claim.link for claim in group.claims[:1]]
        for link in found:
            found += [rival for rival in self._met_by.get(link, ())[:_MOST_RIVALS] if rival not in found]
            if len(found) > _MOST_RIVALS:
                break
        paths = [(link, self._namer.path(link)) for link in found[1:] if link.root.origin == "user"]
        return tuple(Holder(origin="user", growth="chain", steps=path, tail=(GRAPH,)) for _, path in paths)


def _weight(group: _Group) -> tuple[bool, int]:
    return group.growth == "collection", sum(block.bytes for each in group.claims for _, block in each.blocks)


def origin_of(link: Link, path: Path) -> Origin:
    """A path from a library is the user's if it passes through an instance of one of the user's classes."""
    if link.root.origin == "library" or (link.root.origin == "user" and path[0].value == "library class"):
        return "user" if any(step.files for step in path) else "library"
    return link.root.origin


def trail_to(link: Link, path: Path) -> Trail | None:
    """A starred path stands for many objects, so its trail ends above the first star."""
    if link.root.origin in ("unnamed", "garbage"):
        return None
    starred = any("*" in step.text for step in path)
    lineage = link.lineage()[1:]
    # A tensor is replaced at every step, but what it belongs to stays.
    stable = (
        []
        if starred
        else [each for each in lineage if objects.length(each.value) is not None or each is not link]
    )
    return Trail(link.root, tuple(id(each.value) for each in stable))


def _tail(namer: Namer, typical: Link, links: list[Link], group: _Group) -> Path:
    """From a collection to a typical tensor. The group may have several collections; the first is named."""
    lineage = typical.lineage()
    if group.link not in lineage:
        lineage = links[0].lineage()
    entry = lineage[lineage.index(group.link) + 1]
    return namer.extend((), ENTRY, entry) + _shortened(namer.path(lineage[-1], top=entry))


def _shortened(path: Path) -> Path:
    """Spells a linked list as `node.previous...`, however long it is."""
    texts = [step.text for step in path]
    for period in (1, 2, 3):
        last = texts[-period:]
        if texts[-2 * period - 1 : -period] == [*last, AND_SO_ON.text]:
            return path[:-period]
        if texts[-3 * period :] == last * 3 and any(text.startswith((".", " ")) for text in last):
            return (*path[: -2 * period], AND_SO_ON)
    return path


@objects.unless_odd(())
def _cycle(namer: Namer, start: Link) -> Path:
    """The shortest way from a piece of garbage back to itself."""
    seen = {id(start.value)}
    pending = [start]
    for link in pending:
        for value in gc.get_referents(link.value)[:_MOST_CYCLE_OBJECTS]:
            if value is start.value:
                return _once_round(namer, start, link.below(value))
            is_global = objects.is_a(value, type) or (type(value) is dict and "__builtins__" in value)
            if (
                id(value) not in seen
                and gc.is_tracked(value)
                and not is_global
                and len(seen) < _MOST_CYCLE_OBJECTS
            ):
                seen.add(id(value))
                pending.append(link.below(value))
    return ()


def _once_round(namer: Namer, start: Link, back: Link) -> Path:
    """The cycle may have been entered in its plumbing, so this goes round thrice and names the middle."""
    values = [link.value for link in back.lineage(start)]
    links = [back]
    for value in values * 2:
        links.append(links[-1].below(value))
    middle = links[1 : 1 + len(values)]
    return tuple(step for link, step in namer.named_links(links[-1]) if link in middle and step.text)
