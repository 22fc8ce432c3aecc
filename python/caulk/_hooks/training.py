"""Optimizer steps, top-level module calls and `caulk.epoch()`."""

import sys
from dis import get_instructions

import torch
from torch.compiler import is_compiling
from torch.optim.optimizer import register_optimizer_step_post_hook

from caulk._hooks import events
from caulk._hooks.registry import STEPS, uncompiled
from caulk._message import deliver, waiting
from caulk._native import parking

MODULE_CALL = torch.nn.Module._call_impl.__code__

_has_optimizer = _has_compiled = False


def install() -> None:
    STEPS.register(register_optimizer_step_post_hook, _after_step)
    first_statement_ends = next(each for each in get_instructions(MODULE_CALL) if "STORE" in each.opname)
    # Without it, windows of time take the place of those of calls.
    parking.count_calls(MODULE_CALL, first_statement_ends.offset)


@uncompiled
def mark() -> None:
    if events.is_heard:
        parking.mark()
        deliver()


@uncompiled
def _after_step(optimizer: object, args: object, kwargs: object) -> None:
    if not is_compiling():
        parking.stepped(optimizer)
        if waiting:
            deliver()


def will_step() -> bool:
    """Whether an optimizer was made whose steps will be heard. Those of a compiled one may not be."""
    global _has_optimizer
    _has_optimizer = _has_optimizer or _was_instantiated(torch.optim.Optimizer)
    return _has_optimizer and not has_compiled()


def has_compiled() -> bool:
    """Whether Dynamo has been at work. The steps and calls inside what it compiles are not heard."""
    global _has_compiled
    compiled = getattr(sys.modules.get("torch._dynamo.convert_frame"), "input_codes", None)
    _has_compiled = _has_compiled or bool(getattr(compiled, "seen", None))
    return _has_compiled


def _was_instantiated(optimizer_class: type[torch.optim.Optimizer]) -> bool:
    """torch wraps and marks a class's `step` when it makes the first instance."""
    step = vars(optimizer_class).get("step")
    return hasattr(step, "hooked") or any(map(_was_instantiated, optimizer_class.__subclasses__()))
