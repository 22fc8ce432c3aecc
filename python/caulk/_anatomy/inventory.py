"""The job's models and optimizers, held weakly, and which blocks are theirs.

It is taken while they live, since by exit they may be gone. What it keeps is plain values.
"""

import gc
import math
import re
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import nn

from caulk._anatomy.stacks import Stacks
from caulk._holders import objects
from caulk._holders.objects import attributes, class_member, is_a, unless_odd
from caulk._holders.roots import Modules
from caulk._holders.tensors import Tensors
from caulk._holders.written import Written, read_users_words
from caulk._native import heap, rounds, slices
from caulk._native.clock import sleep
from caulk._native.rounds import Sizes

_PER_HOLD = 128  # Modules and their members, or an optimizer's parameters.
_SPARE_ATTEMPTS, _SECONDS_BETWEEN_ATTEMPTS = 20, 0.001
_MOST_LAYERS = 100_000
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_TENSOR: Any = torch._C.TensorBase


class Weight(NamedTuple):
    shape: Sizes
    dtype: str
    bytes: int
    is_trained: bool


@dataclass(eq=False)
class Layer:
    """One module."""

    parent: "Layer | None"
    path: str  # With a star for what tells like layers apart.
    name: str
    cls: str = ""
    is_repeated: bool = False
    is_container: bool = False
    is_training: bool = True
    children: list["Layer"] = field(default_factory=list)
    weights: list[Weight] = field(default_factory=list)

    def lineage(self) -> Iterator["Layer"]:
        layer: Layer | None = self
        while layer is not None:
            yield layer
            layer = layer.parent

    def descendants(self) -> list["Layer"]:
        """With itself."""
        found = [self]
        for layer in found:
            found += layer.children
        return found

    @cached_property
    def block(self) -> "Layer | None":
        """The nearest of a stack of like layers, which is what a job would checkpoint."""
        return next((each for each in self.lineage() if each.is_repeated and each.children), None)


class Optimizer(NamedTuple):
    cls: str
    moments: float  # Its state, as a multiple of the parameters that it trains.
    copies_in_step: bool  # As much again as the parameters, all at once.


class Inventory:
    def __init__(self) -> None:
        self.layers: dict[int, Layer] = {}  # By address.
        self.models: list[Layer] = []
        self.optimizers: list[Optimizer] = []
        # By memory and role: how many blocks of each site and size have ever had that role at once.
        self.blocks: defaultdict[tuple[str, str], Counter[tuple[int, int]]] = defaultdict(Counter)
        # By memory, when they were last counted.
        self.weights: dict[str, list[Weight]] = {}
        self.has_strangers = False  # They were met since the last count began.
        self._objects: dict[int, weakref.ref[Any]] = {}
        self._stacks = Stacks()
        self._knows_layout = self._has_read_words = False

    @heap.held()
    def meet(self, stranger: Any) -> bool:
        """Takes in an optimizer, or a module if it has parameters."""
        if is_a(stranger, nn.Module):
            if (weight := _first_parameter(stranger)) is None:
                return False
            self._knows_layout = self._knows_layout or _learn_layout(weight)
            rounds.add_model(id(stranger))
        elif not is_a(stranger, torch.optim.Optimizer):
            return False
        self._objects[id(stranger)] = weakref.ref(stranger)
        self.has_strangers = True
        return True

    @heap.held(1)
    def meet_idle_optimizers(self) -> None:
        """One that has not stepped has never been heard of. This looks through the whole heap."""
        classes: list[type] = [torch.optim.Optimizer]
        for cls in classes:
            classes += type.__subclasses__(cls)
        if used := [cls for cls in classes if hasattr(class_member(cls, "__dict__").get("step"), "hooked")]:
            for each in gc.get_referrers(*used):
                if is_a(each, torch.optim.Optimizer):
                    self.meet(each)

    @heap.held()
    def forget_the_dead(self) -> None:
        alive = {address: ref for address, ref in self._objects.items() if ref() is not None}
        if len(alive) < len(self._objects):
            self._objects = alive
            rounds.keep_objects(alive)

    def take(self) -> None:
        """Goes in slices. Where nothing is alive any more, the last one stands."""
        if self._objects and not self._has_read_words:
            self._has_read_words = True
            read_users_words(Modules())
        self.has_strangers = False
        self.forget_the_dead()
        if not self._objects:
            return
        count = _Count(list(self._objects.values()))
        while count.go_on():
            if count.is_put_off:
                sleep(_SECONDS_BETWEEN_ATTEMPTS)
            slices.rest_if_due()
        if len(self.layers) > _MOST_LAYERS:
            self.layers.clear()
        self.layers |= count.layers
        self.models, self.optimizers = count.models or self.models, count.optimizers or self.optimizers
        blocks: defaultdict[tuple[str, str], Counter[tuple[int, int]]] = defaultdict(Counter)
        weights: defaultdict[str, list[Weight]] = defaultdict(list)
        found = list(zip(count.roles.items(), rounds.blocks_at([*count.roles]), strict=True))
        self._stacks.learn(block[1] for (_, role), block in found if block and role == "parameters")
        for (address, role), block in found:
            if block is not None and not (role == "parameters" and self._is_gathered(block[1])):
                blocks[block[0], role][block[1], block[2]] += 1
                weights[block[0]] += count.weights.get(address, ())
        for key, counted in blocks.items():
            self.blocks[key] |= counted
        self.weights |= weights

    def _is_gathered(self, site: int) -> bool:
        """While a sharded layer runs, forward or backward, its whole weights stand in for its own."""
        return self._stacks[site].is_gathering or self._stacks[site].origin == "backward"


class _Count:
    """One pass over the models and optimizers. Between holds it has only weak references."""

    def __init__(self, found: list[weakref.ref[Any]]) -> None:
        self.layers: dict[int, Layer] = {}
        self.models: list[Layer] = []
        self.optimizers: list[Optimizer] = []
        self.roles: dict[int, str] = {}  # By the address of a storage.
        self.weights: defaultdict[int, list[Weight]] = defaultdict(list)
        self.is_put_off, self._attempts = False, _SPARE_ATTEMPTS
        self._found = found
        self._modules: list[tuple[weakref.ref[Any], Layer, int]] = []  # With how far each has been read.
        self._optimizers: list[tuple[weakref.ref[Any], int]] = []
        self._parameters: set[int] = set()
        self._written = Written()
        self._names: dict[tuple[str, int], str] = {}

    @heap.held()
    def go_on(self) -> bool:
        tensors = Tensors()
        # No shape can be read while another thread may be changing one.
        self.is_put_off = tensors.may_change and self._attempts > 0
        if self.is_put_off:
            self._attempts -= 1
            return True
        with tensors.plainly():
            if self._modules:
                read = 0
                while self._modules and read < _PER_HOLD:
                    ref, layer, start = self._modules.pop()
                    read += 1 + self._add_module(tensors, ref(), layer, start)
            elif self._found:
                self._begin(self._found.pop(0))
            elif self._optimizers:
                ref, start = self._optimizers.pop()
                if self._add_state(tensors, ref(), start):
                    self._optimizers.append((ref, start + _PER_HOLD))
        return bool(self._modules or self._found or self._optimizers)

    @unless_odd(None)
    def _begin(self, ref: weakref.ref[Any]) -> None:
        found = ref()
        if is_a(found, torch.optim.Optimizer):
            self._optimizers.append((ref, 0))
            self.optimizers.append(_describe(found, self._written.class_name(type(found))))
        elif found is not None and id(found) not in self.layers:
            self.models.append(Layer(None, "", ""))
            self._modules.append((ref, self.models[-1], 0))

    @unless_odd(0)
    def _add_module(self, tensors: Tensors, module: Any, layer: Layer, start: int) -> int:
        """Reads its tables from `start` on, and returns how many entries that was."""
        known = None if start else self.layers.get(id(module))
        if module is None or (known is not None and known not in self.models):
            return 0
        if known is not None:
            self.models.remove(known)  # It was called by itself, and is part of another.
        self.layers[id(module)] = layer
        members = attributes(module)
        layer.cls, layer.is_training = self._written.class_name(type(module)), members["training"] is True
        layer.is_container = any(type(module) is each for each in _CONTAINERS)
        tables = [_table(members, name) for name in ("_parameters", "_buffers", "_modules")]
        if max(map(len, tables)) > start + _PER_HOLD:
            self._modules.append((weakref.ref(module), layer, start + _PER_HOLD))
        parameters, buffers, modules = (dict(islice(t.items(), start, start + _PER_HOLD)) for t in tables)
        for parameter in parameters.values():
            layer.weights += self._add_parameter(tensors, parameter)
        for buffer in buffers.values():
            self._add(tensors, buffer, "buffers")
        children = {name: each for name, each in modules.items() if each is not None}
        is_list = any(is_a(module, each) for each in _CONTAINERS)
        likeness = {name: _likeness(tensors, name, each) for name, each in children.items() if is_list}
        alike = Counter(likeness.values())
        for name, child in children.items():
            is_repeated = is_list and (alike[likeness[name]] > 1 or start > 0)
            step = self._step(name, type(module), is_repeated, len(tables[2]))
            path = (layer.path + step).removeprefix(".")
            layer.children.append(Layer(layer, path, step.removeprefix("."), is_repeated=is_repeated))
            self._modules.append((weakref.ref(child), layer.children[-1], 0))
        return len(parameters) + len(buffers) + len(children)

    def _step(self, name: str, owner: type, is_repeated: bool, siblings: int) -> str:
        if name in _WRAPPERS:
            return ""
        if name.isdecimal():
            return "[*]" if is_repeated or int(name) >= siblings else f"[{name}]"
        if (name, id(owner)) not in self._names:
            self._names[name, id(owner)] = self._written.shown(name, [owner], siblings + 1)
        shown = self._names[name, id(owner)]
        return "." + (re.sub(r"\d+", "*", shown) if is_repeated else shown)

    def _add_parameter(self, tensors: Tensors, parameter: object) -> list[Weight]:
        is_new = id(parameter) not in self._parameters
        self._parameters.add(id(parameter))
        weights = []
        for part, address in self._add(tensors, parameter, "parameters"):
            if example := tensors.example(part):
                is_trained = _TENSOR.requires_grad.__get__(parameter)
                weights.append(Weight(example.shape, example.dtype, tensors.visible_bytes(part), is_trained))
                self.weights[address] += weights[-1:] if is_new else []
        if weights:
            self._add(tensors, tensors.gradient(parameter), "gradients")
        return weights

    @unless_odd(False)
    def _add_state(self, tensors: Tensors, optimizer: Any, start: int) -> bool:
        """Returns whether there is more."""
        members = attributes(optimizer)
        groups = [each for each in list.__iter__(members["param_groups"]) if is_a(each, dict)]
        parameters = (each for group in groups for each in list.__iter__(dict.__getitem__(group, "params")))
        some = list(islice(parameters, start, start + _PER_HOLD))
        for parameter in some:
            if id(parameter) not in self._parameters:
                self._add_parameter(tensors, parameter)
        states = list(islice(dict.values(members["state"]), start, start + _PER_HOLD))
        for state in states:
            for value in dict.values(state) if is_a(state, dict) else [state]:
                for each in value[:_PER_HOLD] if type(value) is list else [value]:
                    self._add(tensors, each, "optimizer")
        return bool(some or states)

    def _add(self, tensors: Tensors, tensor: object, role: str) -> list[tuple[object, int]]:
        parts = _parts(tensors, tensor)
        for _, address in parts:
            self.roles.setdefault(address, role)
        return parts


def _table(members: dict[str, Any], name: str) -> dict[str, Any]:
    return objects.named(members[name]) if is_a(members.get(name), dict) else {}


def _parts(tensors: Tensors, tensor: object) -> list[tuple[object, int]]:
    """With their addresses. A sharded or quantized tensor has its data in others."""
    if not tensors.is_tensor(tensor):
        return []
    if address := tensors.address(tensor):
        return [(tensor, address)]
    inner = [
        each for each in (*gc.get_referents(tensor), *attributes(tensor).values()) if tensors.is_tensor(each)
    ]
    return [(each, address) for each in inner if (address := tensors.address(each))]


def _likeness(tensors: Tensors, name: str, module: object) -> object:
    """Equal for the layers of a list that are folded into one."""
    shapes = [tensors.example(each) for each in _table(attributes(module), "_parameters").values()]
    return re.sub(r"\d+", "", name), id(type(module)), *shapes


@unless_odd(None)
def _first_parameter(model: object) -> object:
    pending = [model]
    for module in islice(pending, 256):
        members = attributes(module)
        for parameter in _table(members, "_parameters").values():
            if parameter is not None:
                return parameter
        pending += islice(_table(members, "_modules").values(), 4)
    return None


@unless_odd(False)
def _learn_layout(parameter: object) -> bool:
    tensors = Tensors()
    with tensors.plainly():
        part = _parts(tensors, parameter)[0][0]
        example, inner = tensors.example(part), _TENSOR._cdata.__get__(part)
    return bool(
        example and example.shape and rounds.learn_tensor_layout(_TENSOR, id(part), inner, example.shape)
    )


def _describe(optimizer: object, name: str) -> Optimizer:
    options = {
        key: each for key, each in _table(attributes(optimizer), "defaults").items() if _is_plain(each)
    }
    kinds = objects.class_names(type(optimizer))
    extra = sum(bool(options.get(each)) for each in ("momentum", "amsgrad", "centered"))
    # Nearly every other optimizer has two at most.
    usual = {"SGD": 0, "Adafactor": 0, "RMSprop": 1, "Adagrad": 1}
    moments = next((usual[each] for each in kinds if each in usual), 2) + extra
    is_frugal = options.get("fused") is True or options.get("foreach") is False
    return Optimizer(name, moments, "Adam" in kinds and not is_frugal)


def _is_plain(value: object) -> bool:
    return type(value) is bool or (type(value) is float and math.isfinite(value))
