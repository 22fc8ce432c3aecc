"""Why a holder keeps memory, which decides the advice."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

from caulk._holders.objects import is_users
from caulk._holders.values import Holder, Holding, Step

Mechanism = Literal[
    "create_graph",  # `.grad` has a graph, which leads back to its tensor.
    "hook",  # Hooks are registered again and again.
    "cycle",  # `itertools.cycle`
    "tee",  # One branch of `itertools.tee` is not read.
    "callback",  # C code keeps a callable or its arguments.
    "lru_cache",
    "traceback",
    "ctx",  # An attribute of a custom function's context.
    "saved",  # A graph keeps tensors for a backward that never ran.
    "graph",  # Only the nodes of a graph are left.
    "view",  # Small views keep large storages.
    "concatenation",  # One tensor is replaced by a larger one.
    "collection",
]

THROUGH_GRAPH: tuple[Mechanism, ...] = ("saved", "graph")

_CALLBACK_PARTS = ("<method>", "<function>", "<partial>", "<tuple>")
_FEW_HOOKS = 2
_LEAST_VIEWED_BLOCK = 2048  # Below this, the rounding of blocks looks like a view.


def callback_part(holder: Holder) -> str | None:
    """The kind of callable that C code keeps, or `<tuple>` for its arguments."""
    first, *rest = holder.steps + holder.tail
    kept = first.text
    # From Python 3.14, `atexit` has a list with a tuple of these for each handler.
    if [step.text for step in (first, *rest[:2])] in (["<list>", "[*]", "[0]"], ["<list>", "[*]", "[1]"]):
        kept = f"<{rest[1].value.rpartition('.')[2]}>"
    return kept if holder.origin == "unnamed" and kept in _CALLBACK_PARTS else None


def mechanism_of(holder: Holder, holding: Holding | None = None, *, is_growing: bool = False) -> Mechanism:
    steps = holder.steps + holder.tail
    names = [step.name for step in steps]
    classes = {step.value for step in steps}
    if names[-2:] == ["grad", "grad_fn"] or (holder.origin == "unnamed" and holding and holding.has_loop):
        return "create_graph"
    # A node's hooks are a table that only C++ refers to.
    is_nodes_hook = (
        holder.origin == "unnamed" and steps[0].text == "<OrderedDict>" and any(step.scope for step in steps)
    )
    if is_nodes_hook or _has_hook_table(steps, holder):
        return "hook"
    if "itertools.cycle" in classes:
        return "cycle"
    if "itertools._tee" in classes:
        return "tee"
    if "functools._lru_cache_wrapper" in classes:
        return "lru_cache"
    if "builtins.traceback" in classes:
        return "traceback"
    if holder.origin == "unnamed" and any("FunctionCtx" in step.owners for step in steps):
        return "ctx"
    if callback_part(holder):
        return "callback"
    if holding and names[-1] == "grad_fn":
        return "saved" if holding.saved > 512 * max(len(holding.blocks), 1) else "graph"
    if is_growing:
        return "concatenation"
    if holding and is_small_view(holding):
        return "view"
    return "collection"


def is_small_view(holding: Holding) -> bool:
    direct = sum(block.bytes for _, block in holding.blocks) - holding.saved
    return direct > _LEAST_VIEWED_BLOCK * len(holding.blocks) and 0 < 4 * holding.visible <= direct


def is_written(step: Step) -> bool:
    """Whether the user's own code gave the step its name."""
    is_variable = step.scope is not None and (step.scope.function == "<module>" or is_users(step.scope.file))
    return is_variable or bool(step.files) or "FunctionCtx" in step.owners


def _has_hook_table(steps: Sequence[Step], holder: Holder) -> bool:
    """Not one with so few hooks that the growth must be inside one of them."""
    few = {each.name for each in holder.targets[:-1] if (each.entries or 0) <= _FEW_HOOKS}
    return any(
        step.name.startswith("_")
        and step.name.endswith("_hooks")
        and "*" in after.text
        and step.name not in few
        for step, after in pairwise(steps)
    )


def via(mechanism: Mechanism, holder: Holder) -> str | None:
    """Follows the holder in a sentence."""
    if mechanism == "collection":
        # A library's own table may be a class attribute too, but that is not why it grows.
        kinds = {step.kind for step in holder.steps[-1:] if is_written(step)}
        shared = "a class attribute, which all instances share" if "class attribute" in kinds else None
        return "a default argument, which all calls share" if "default" in kinds else shared
    return {
        "create_graph": "a gradient whose graph leads back to it",
        "cycle": "where itertools.cycle saves all that it has yielded",
        "tee": "a branch of itertools.tee that is not read",
        "lru_cache": "in its lru_cache",
        "traceback": "through the frames of a traceback",
        "saved": "through its autograd graph",
        "graph": "through its autograd graph",
        "view": "as small views of large storages",
    }.get(mechanism)
