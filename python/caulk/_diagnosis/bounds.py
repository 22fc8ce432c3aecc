"""Whether something bounds a holder that is still rising: the container itself, or the code around it."""

import ast
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from caulk._diagnosis.source import Function, Loop, Program, Source, called_name, last_name
from caulk._diagnosis.uses import Use
from caulk._holders.values import Holder

_CALL_DEPTH = 3


@dataclass(frozen=True)
class Bound:
    limit: int | None = None  # In entries.
    reason: str = ""  # Where the limit is not known: "trimmed at train.py:40".
    # The holder is emptied regularly. That explains a rise over windows, but not over whole epochs.
    only_in_windows: bool = False


SLOWING = Bound(reason="a cache that gains fewer entries as it goes")


def own_bound(holder: Holder) -> Bound | None:
    """A bound that needs no source to see."""
    if holder.container and holder.container.limit is not None:
        return Bound(holder.container.limit)
    if holder.steps[-1].name == "state" and "Optimizer" in holder.steps[-1].owners:
        return Bound(reason="optimizer state, one entry for each parameter")
    return None


def written_bound(holder: Holder, uses: Sequence[Use], program: Program) -> Bound | None:
    """A bound that the user's source enforces."""
    settings = holder.container.settings if holder.container else {}
    bounds = list(_bounds(holder, uses, program, settings))
    entries = holder.container.entries if holder.container else 0
    # A holder that is well past a limit shows that the code for it does not run, or is not its own.
    if any(bound.limit is not None and entries > 2 * bound.limit + 1 for bound in bounds):
        return None
    return min(bounds, key=lambda bound: (bound.only_in_windows, bound.limit is None), default=None)


def _bounds(
    holder: Holder, uses: Sequence[Use], program: Program, settings: Mapping[str, int]
) -> Iterator[Bound]:
    stores = [use for use in uses if use.action in ("add", "set", "accumulate")]
    is_list = holder.steps[-1].value == "builtins.list"
    if is_list and holder.container and stores and all(use.action == "set" for use in stores):
        yield Bound(reason=f"{holder.container.entries} fixed places")
    for use in uses:
        where = f"{os.path.basename(use.source.file)}:{use.node.lineno}"
        if use.action == "trim" and isinstance(use.key, ast.Slice) and _runs(use.source, use.node, program):
            limit = _number(use.key.lower or use.key.upper, use.source, settings)
            # `x = x[-n:]`, `x = x[:n]`, `del x[:-n]` and `del x[n:]` keep n. The other four drop n.
            flips = [isinstance(use.node, ast.Delete), use.key.lower is not None, (limit or 0) < 0]
            yield Bound(abs(limit) if limit and sum(flips) % 2 == 0 else None, f"trimmed at {where}")
        elif use.action == "set" and isinstance(use.key, ast.BinOp) and isinstance(use.key.op, ast.Mod):
            yield Bound(_number(use.key.right, use.source, settings), f"a ring, written at {where}")
        for source, test in _conditions(use, program):
            yield from _guarded_bounds(use, source, test, settings, where)
        is_emptied = use.action == "empty" and not _is_first_use(use)
        if is_emptied and _repeats(use.source, use.node, program, _CALL_DEPTH):
            yield Bound(reason=f"emptied at {where}", only_in_windows=True)


def _is_first_use(use: Use) -> bool:
    """`if not hasattr(self, "x"): self.x = []` runs once, however often it is reached."""
    around = next(use.source.ancestors(use.node))
    match around.test if isinstance(around, ast.If) and use.node in around.body else None:
        case ast.UnaryOp(ast.Not(), ast.Call(ast.Name("hasattr"))) | ast.Compare(_, [ast.NotIn()]):
            return True
        case ast.Compare(value, [ast.Is()], [ast.Constant(None)]):
            return use.place.matches(value, use.source)
    return False


def _guarded_bounds(
    use: Use, source: Source, test: ast.expr, settings: Mapping[str, int], where: str
) -> Iterator[Bound]:
    for node in source.live(test):
        match node:
            case ast.Compare(left, [operator], [right]) if not isinstance(operator, ast.In | ast.NotIn):
                for size, other in ((left, right), (right, left)):
                    limit = _number(other, source, settings)
                    # `if len(x) > 0` asks whether it is empty, and bounds nothing.
                    if _is_size(size, use, source) and (limit is None or limit > 1):
                        yield Bound(limit, f"limited at {where}")
            case ast.BinOp(op=ast.Mod()) if use.action == "empty":
                yield Bound(reason=f"emptied at {where}")


def _is_size(node: ast.expr, use: Use, source: Source) -> bool:
    match node:
        case ast.Call(ast.Name("len"), [ast.Name("self")]):
            return use.place.is_attribute
        case (
            ast.Call(ast.Name("len"), [value])
            | ast.Call(ast.Attribute(value, "size" | "qsize" | "numel"))
            | ast.Subscript(ast.Attribute(value, "shape"))
        ):
            return use.place.matches(value, source)
        case ast.Name() | ast.Attribute():
            # A count that is kept beside it: `while self.used > self.capacity: self.items.popitem()`.
            return use.action == "remove" and any(
                isinstance(each, ast.AugAssign)
                and last_name(each.target) == last_name(node)
                and isinstance(each.op, ast.Sub)
                for each in source.nodes
            )
    return False


def _conditions(use: Use, program: Program) -> Iterator[tuple[Source, ast.expr]]:
    """The tests that decide whether the use runs. For one that shrinks, its callers' tests too."""
    if use.action == "bind" or not _runs(use.source, use.node, program):
        return
    sites: list[tuple[Source, ast.AST]] = [(use.source, use.node)]
    if use.action in ("empty", "remove"):
        sites += _callers(use.source.function_of(use.node), program)
    for source, node in sites:
        below = node
        for around in source.ancestors(node):
            if isinstance(around, ast.If | ast.While):
                yield source, around.test
            body = getattr(around, "body", None)
            if isinstance(body, list) and below in body:
                earlier = body[: body.index(below)]
                yield from (
                    (source, each.test) for each in earlier if isinstance(each, ast.If) and _leaves(each)
                )
            if isinstance(around, Function):
                break
            below = around


def _leaves(branch: ast.If) -> bool:
    return isinstance(branch.body[-1], ast.Return | ast.Continue | ast.Break)


def _runs(source: Source, node: ast.AST, program: Program) -> bool:
    """False in a plain function or method that nothing mentions, such as a forgotten `prune()`."""
    function = source.function_of(node)
    if function is None or _is_callback(source, function):
        return True
    name = getattr(function, "name", "")
    return any(last_name(each) == name for home in program.mentioning(name) for each in home.nodes)


def _repeats(source: Source, node: ast.AST, program: Program, depth: int) -> bool:
    function = source.function_of(node)
    for around in source.ancestors(node):
        if isinstance(around, Loop):
            return True
        if around is function:
            break
    name = getattr(function, "name", "")
    if name.startswith("on_") or name.endswith("_epoch_end"):  # A trainer's hook.
        return True
    return depth > 0 and any(
        _repeats(home, call, program, depth - 1) for home, call in _callers(function, program)
    )


def _callers(function: Function | None, program: Program) -> list[tuple[Source, ast.Call]]:
    name = getattr(function, "name", "__")
    sources = [] if name.startswith("__") else program.mentioning(name)
    return [
        (s, node)
        for s in sources
        for node in s.nodes
        if isinstance(node, ast.Call) and called_name(node) == name
    ]


def _is_callback(source: Source, function: Function) -> bool:
    """Whether Python or a library may call it without the user's source saying so."""
    if isinstance(function, ast.Lambda) or function.decorator_list or function.name.startswith("__"):
        return True
    around = source.class_of(function)
    bases = {last_name(base) for base in around.bases} if around else set()
    return function.name == "forward" or bool(bases - {"object", "Module"})


def _number(node: ast.expr | None, source: Source, settings: Mapping[str, int]) -> int | None:
    match node:
        case None:
            return None
        case ast.Attribute(ast.Name("self"), name):
            return settings.get(name)
        case ast.UnaryOp(ast.USub(), operand):
            value = _number(operand, source, settings)
            return None if value is None else -value
        case ast.BinOp(left, ast.Mult(), right):
            first, second = _number(left, source, settings), _number(right, source, settings)
            return None if first is None or second is None else first * second
    constant = source.constant(node)
    return constant if type(constant) is int else None
