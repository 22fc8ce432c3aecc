"""Has an out-of-memory error explained as Python builds it, while the job's frames are still there."""

from collections.abc import Callable
from typing import Any

import torch

from caulk._hooks import events
from caulk._hooks.registry import OUT_OF_MEMORY, uncompiled
from caulk._native import refusals


def install(amend: Callable[[str], str]) -> None:
    """`amend` runs in the analysis."""

    @uncompiled
    def amended(message: str) -> str:
        return (
            events.is_heard and refusals.is_first_raised(message) and events.ask(lambda: amend(message))
        ) or message

    def amending(original: Callable[..., None]) -> Callable[..., None]:
        def __init__(self: BaseException, *args: Any, **kwargs: Any) -> None:
            is_message = len(args) == 1 and type(args[0]) is str
            original(self, *((amended(args[0]),) if is_message else args), **kwargs)

        return __init__

    OUT_OF_MEMORY.wrap(torch.OutOfMemoryError, "__init__", amending)
