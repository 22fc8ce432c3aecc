"""Picks the line to change, and says how. Where the source leaves a choice open, there is no fix."""

import ast
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import TypeVar

from caulk._diagnosis.advice.mechanisms import Mechanism, callback_part, is_written
from caulk._diagnosis.source.excerpts import Excerpt, is_repeated, view_behind
from caulk._diagnosis.source.program import (
    Function,
    Loop,
    Program,
    arguments_of,
    called_name,
    default_of,
    last_name,
    parameters,
)
from caulk._diagnosis.source.uses import STORES, Use, assignments, functions_named, place_of, uses_of
from caulk._holders.values import Holder, Step, spell
from caulk._native.ledger import Frame
from caulk._report.model.findings import Fix

_NUMBERS = {"item", "tolist"}
_CONVERSIONS = {"float", "int", "len", "str"}
_CTX_ADVICE = "use ctx.save_for_backward(): a tensor on ctx and its own graph keep each other"

T = TypeVar("T")


@dataclass(frozen=True)
class Fixer:
    holder: Holder
    uses: Sequence[Use]
    program: Program
    frames: Sequence[Frame]  # Of the observed store, or else of the stacks that allocated what it holds.
    scalar: bool  # Whether it holds single numbers.
    of_tensors: bool
    observed: Use | None = None  # The statement that was seen to store.

    def fix(self, mechanism: Mechanism) -> Fix | None:
        match mechanism:
            case "create_graph":
                advice = "use torch.autograd.grad(..., create_graph=True), or set .grad to None afterwards"
                return self._at_call("create_graph", _creates_graph, advice)
            case "cycle":
                advice = "restart the loader instead, in a generator: while True: yield from loader"
                return self._at_call("cycle", lambda call: called_name(call) == "cycle", advice)
            case "hook":
                advice = "register the hook once, or call remove() on its handle"
                if self.holder.origin == "unnamed":
                    advice = "let the hook use a detached copy: it keeps its own tensor, and gc cannot tell"
                if self.observed:
                    return Excerpt(self.observed.source, self.observed.node).fix(advice)
                return self._at_call("register_", self._registers_hook, advice)
            case "tee":
                advice = f"del {self._name()} once it is used: tee keeps all that one branch has yet to read"
                return self._at_call("tee", lambda call: called_name(call) == "tee", advice)
            case "lru_cache":
                return self._cache_fix()
            case "callback" if fix := self._exit_handler_fix():
                return fix
        store = self.observed or self._store(mechanism)
        if store is None:
            return None
        excerpt = Excerpt(store.source, store.node, store.value)
        match mechanism:
            case "saved" | "graph":
                return self._graph_fix(store, has_saved=mechanism == "saved")
            case "view" if self.scalar:
                # The result of `mse_loss`, for one, lies in the storage of the unreduced loss.
                return excerpt.fix("store it with .item(): this one number keeps a whole storage", "item")
            case "view":
                advice = "clone the view, so that the rest of its storage can be freed"
                is_array = (self.holder.steps + self.holder.tail)[-1].value == "numpy.ndarray"
                view = view_behind(excerpt, self.program) or excerpt
                return (
                    view.fix(advice.replace("clone", "copy"), "copy")
                    if is_array
                    else view.fix(advice, "clone")
                )
            case "traceback":
                return excerpt.fix(
                    "keep the text, traceback.format_exc(): an exception keeps its frames' variables"
                )
            case "ctx":
                return excerpt.fix(_CTX_ADVICE)
            case "concatenation":
                return excerpt.fix(f"keep only as much of {self._name()} as is used, or start it afresh")
        return self._collection_fix(store)

    def _name(self) -> str:
        """The holder, from the last name on its path that the source uses too."""
        named = [index for index, step in enumerate(self.holder.steps) if step.name.isidentifier()]
        used = {use.place.name for use in self.uses}
        named = [index for index in named if self.holder.steps[index].name in used] or named
        if not named:
            return spell(self.holder.steps)
        first, *rest = self.holder.steps[named[-1] :]
        return first.name + spell(takewhile(lambda step: step.kind in ("key", "entry"), rest))

    def _store(self, mechanism: Mechanism) -> Use | None:
        stores = [use for use in self.uses if use.action in STORES]
        if self.holder.growth != "collection":
            # A value that is carried in another variable and put back: `self.state = state`.
            binds = [
                use
                for use in self.uses
                if use.action == "bind" and is_repeated(Excerpt(use.source, use.node))
            ]
            stores = [use for use in stores if use.action != "add"] or binds
        if self.of_tensors:
            harmless = _NUMBERS | ({"detach", "numpy"} if mechanism in ("saved", "graph") else set())
            stores = [use for use in stores if not _is_harmless(use.value, harmless)]
        stores = stores or [use for use in self.uses if use.action == "call"]
        return self._only(stores, lambda use: Excerpt(use.source, use.node))

    def _only(self, found: Iterable[T], excerpt_of: Callable[[T], Excerpt]) -> T | None:
        """The one line among those found, or else the one that the evidence singles out."""
        candidates = list(found)
        for test in (self._is_on_stack, is_repeated, self._is_beside_stack):
            candidates = [each for each in candidates if test(excerpt_of(each))] or candidates
        lines = {(excerpt.source.file, excerpt.node.lineno) for excerpt in map(excerpt_of, candidates)}
        return candidates[0] if len(lines) == 1 else None

    def _is_on_stack(self, excerpt: Excerpt) -> bool:
        lines = range(excerpt.node.lineno, (excerpt.node.end_lineno or excerpt.node.lineno) + 1)
        return any(frame.file == excerpt.source.file and frame.line in lines for frame in self.frames)

    def _is_beside_stack(self, excerpt: Excerpt) -> bool:
        around = next(
            (each for each in excerpt.source.ancestors(excerpt.node) if isinstance(each, Loop | Function)),
            None,
        )
        return around is not None and self._is_on_stack(Excerpt(excerpt.source, around))

    def _calls(self, word: str, test: Callable[[ast.Call], bool]) -> list[Excerpt]:
        sources = self.program.mentioning(word)
        return [
            Excerpt(s, node) for s in sources for node in s.nodes if isinstance(node, ast.Call) and test(node)
        ]

    def _at_call(self, word: str, test: Callable[[ast.Call], bool], advice: str) -> Fix | None:
        calls = self._calls(word, test)
        own_lines = {use.node.lineno for use in self.uses}
        excerpt = self._only(
            [call for call in calls if call.node.lineno in own_lines] or calls, lambda excerpt: excerpt
        )
        return excerpt.fix(advice) if excerpt else None

    def _registers_hook(self, call: ast.Call) -> bool:
        steps = self.holder.steps + self.holder.tail
        is_forward = any("forward" in step.name and step.name.endswith("_hooks") for step in steps)
        name = called_name(call)
        return bool(re.fullmatch(r"register_\w*hook", name)) and ("forward" in name) == is_forward

    def _exit_handler_fix(self) -> Fix | None:
        """Python cannot list its exit handlers, so the call must fit the kind of object that is kept."""
        kept = callback_part(self.holder) or ""

        def fits(call: ast.Call) -> bool:
            if ast.unparse(call.func) != "atexit.register" or not call.args:
                return False
            forms = {"<method>": ast.Attribute, "<partial>": ast.Call, "<function>": ast.Lambda | ast.Name}
            return len(call.args) > 1 if kept == "<tuple>" else isinstance(call.args[0], forms[kept])

        calls = [
            excerpt
            for excerpt in self._calls("atexit", fits)
            if is_repeated(excerpt) or excerpt.source.class_of(excerpt.node)
        ]
        excerpt = self._only(calls, lambda excerpt: excerpt)
        return excerpt.fix("register it once, or atexit.unregister() the one before") if excerpt else None

    def _cache_fix(self) -> Fix | None:
        container = self.holder.container
        advice = "give the cache a maxsize"
        if container and container.keys == "tensor":
            advice = "remove the cache: tensors hash by identity, so each new one is a new entry"
        steps = self.holder.steps + self.holder.tail
        name = next(step.name for step in steps if step.value == "functools._lru_cache_wrapper")
        excerpts = [
            Excerpt(source, decorator)
            for source, function in functions_named(name, self.program)
            for decorator in getattr(function, "decorator_list", ())
            if "cache" in ast.unparse(decorator)
        ]
        excerpts += [
            Excerpt(use.source, use.node) for use in self.uses if use.action in ("bind", "accumulate")
        ]
        return excerpts[0].fix(advice) if len(excerpts) == 1 else None

    def _graph_fix(self, store: Use, *, has_saved: bool) -> Fix:
        excerpt = self._caller(store) or Excerpt(store.source, store.node, store.value)
        if any(isinstance(target, ast.Tuple) for target in getattr(excerpt.node, "targets", ())):
            name = self._name()
            return excerpt.fix(f"detach {name} after each step, or it keeps the graph of every step before")
        carries_itself = excerpt.value is not None and store.place.occurs_in(excerpt.value, excerpt.source)
        method = "item" if self.scalar and not carries_itself else "detach"
        advice = f"store it with .{method}(), so that its graph is not kept"
        if has_saved and self.scalar:
            advice += "; if no backward follows, compute it under torch.no_grad()"
        return excerpt.fix(advice, method)

    def _caller(self, store: Use) -> Excerpt | None:
        """A meter that stores its argument is not at fault. The call that passes it a graph is."""
        function = store.source.function_of(store.node)
        names = (
            {node.id for node in ast.walk(store.value) if isinstance(node, ast.Name)}
            if store.value
            else set()
        )
        is_argument = isinstance(store.value, ast.Name | ast.BinOp)
        if function is None or isinstance(function, ast.Lambda) or not is_argument:
            return None
        stored = [name for name in parameters(function) if name in names - {"self", store.place.name}]
        receivers = {step.name for step in self.holder.steps} | {""}
        is_method = store.source.class_of(function) is not None

        def is_its_call(call: ast.Call) -> bool:
            receiver = call.func.value if isinstance(call.func, ast.Attribute) and is_method else None
            while isinstance(receiver, ast.Subscript):
                receiver = receiver.value
            argument = arguments_of(call, function).get(stored[0])
            is_ours = receiver is None or last_name(receiver) in receivers
            if self.observed:  # The stack says which call it was.
                is_ours = any(call.lineno <= each.line <= (call.end_lineno or 0) for each in self.frames[1:2])
            return called_name(call) == function.name and is_ours and argument is not None

        excerpts = [
            replace(excerpt, value=excerpt.source.chosen(arguments_of(excerpt.node, function)[stored[0]]))
            for excerpt in (self._calls(function.name, is_its_call) if stored else ())
            if isinstance(excerpt.node, ast.Call)
        ]
        return self._only(
            (excerpt for excerpt in excerpts if not _is_harmless(excerpt.value, _NUMBERS | {"detach"})),
            lambda s: s,
        )

    def _collection_fix(self, store: Use) -> Fix:
        name, last = self._name(), self.holder.steps[-1]
        if function := self._function_with_default(last):
            return function.fix(f"make {name} default to None: every call shares this one value")
        if definition := self._class_level_definition(last):
            return definition.fix(f"make {name} in __init__: every instance shares this one value")
        excerpt = Excerpt(store.source, store.node)
        if "Metric" in last.owners:
            return excerpt.fix("call the metric's reset() after each epoch")
        if store.action == "call" and store.value:
            return excerpt.fix(
                f"every {store.place.name} is kept: pass a number, or only what you need of it"
            )
        if store.action == "call" and "*" in last.text and last.kind == "attribute":
            return excerpt.fix("use one name, or delete the earlier ones: each new name keeps its value")
        if store.action == "call":
            return excerpt.fix(f"each call adds to {store.place.name}: call it once, or undo the call before")
        if self.holder.growth == "chain":
            return excerpt.fix("drop the link to the entry before, or keep only the last few")
        if self.holder.container and self.holder.container.keys == "tensor":
            return excerpt.fix(
                f"key {name} by value and bound it: tensors hash by identity, so it never hits"
            )
        if (
            any(step.value == "weakref.WeakKeyDictionary" for step in self.holder.steps)
            and store.key
            and store.value
        ):
            key = ast.unparse(store.key)
            if any(_stores_whole(node, key) for node in store.source.live(store.value)):
                return excerpt.fix(f"leave {key} out of the value: it keeps its own weak key alive")
        if isinstance(store.node, ast.Call) and called_name(store.node) == "heappush":
            return excerpt.fix(f"bound {name}: use heapq.heappushpop once it has enough entries")
        if last.value == "builtins.tuple":
            return excerpt.fix(f"keep only the last entries of {spell(self.holder.steps)} when it is rebuilt")
        if store.action == "set":
            return excerpt.fix(f"bound {name}: delete entries once they are used, or evict the oldest")
        if any(use.action == "remove" for use in self.uses) or last.name == "queue":
            return excerpt.fix(f"bound {name}, or empty it as fast as it is filled")
        return excerpt.fix(
            f"clear {name} once it is used, or keep only the last entries with deque(maxlen=...)"
        )

    def _function_with_default(self, step: Step) -> Excerpt | None:
        source = self.program.source(step.scope.file) if step.scope else None
        function = source.function_at(step.scope.function, step.scope.line) if source and step.scope else None
        if source is None or function is None:
            return None
        if step.kind != "default":
            # While the function runs, its default is reached as a variable.
            calls = self._calls(
                getattr(function, "name", ""),
                lambda call: called_name(call) == getattr(function, "name", None),
            )
            passed = [arguments_of(call.node, function) for call in calls if isinstance(call.node, ast.Call)]
            is_mutable = isinstance(default_of(function, step.name), ast.List | ast.Dict | ast.Call)
            if not is_mutable or any(step.name in arguments for arguments in passed):
                return None
        return Excerpt(source, function)

    def _class_level_definition(self, step: Step) -> Excerpt | None:
        # A store that names the class, and not `self`, shows that the sharing is meant.
        if step.kind != "class attribute" or not any(
            ast.unparse(use.node).startswith("self.") for use in self.uses
        ):
            return None
        for source in self.program.mentioning(step.name):
            for node in source.nodes:
                if isinstance(node, ast.ClassDef) and node.name == step.owners[0]:
                    for statement in node.body:
                        if any(last_name(target) == step.name for target, _ in assignments(statement)):
                            return Excerpt(source, statement)
        return None


def closing_line(cycle: Sequence[Step], program: Program) -> Fix | None:
    """The store that points back, and so closes a cycle."""
    places = [place_of([step], program) for step in cycle if step.kind == "attribute" and is_written(step)]
    uses = [use for place in places if place for use in uses_of(place, program) if use.place == place]
    stores = [use for use in uses if use.value and use.action in ("bind", "add", "set")]
    pointing_back = [use for use in stores if use.value and "self" in map(last_name, ast.walk(use.value))]
    stores = pointing_back or stores
    if len({use.node for use in stores}) != 1:
        return None
    is_ctx = "FunctionCtx" in stores[0].place.owners
    advice = "make this a weak reference (weakref.proxy), or set it to None when done"
    return Excerpt(stores[0].source, stores[0].node).fix(_CTX_ADVICE if is_ctx else advice)


def _creates_graph(call: ast.Call) -> bool:
    flags = [keyword.value for keyword in call.keywords if keyword.arg == "create_graph"]
    return called_name(call) == "backward" and any(
        getattr(flag, "value", True) is not False for flag in flags
    )


def _stores_whole(node: ast.AST, name: str) -> bool:
    """Whether a display holds `name` itself, and not one of its attributes."""
    parts = (
        ast.iter_child_nodes(node) if isinstance(node, ast.Dict | ast.Tuple | ast.List | ast.IfExp) else ()
    )
    return any(ast.unparse(part) == name for part in parts)


def _is_harmless(value: ast.expr | None, methods: set[str]) -> bool:
    if isinstance(value, ast.Call):
        return called_name(value) in (_CONVERSIONS if isinstance(value.func, ast.Name) else methods)
    return isinstance(value, ast.Constant)
