"""Keeps backward passes out of a search: they free saved tensors and replace gradients without the GIL."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from caulk._holders.roots import backward_may_run


class _Gate:
    """Stands in for autograd's engine, and holds up the other threads that ask for it."""

    def __init__(self, engine: object) -> None:
        self.opened = threading.Event()
        self._engine = engine
        self._process, self._thread = os.getpid(), threading.get_ident()

    def __getattr__(self, name: str) -> Any:
        # In a forked child nobody would open it.
        if os.getpid() == self._process and threading.get_ident() != self._thread:
            self.opened.wait()
        return getattr(self._engine, name)


@contextmanager
def backward_held_off() -> Iterator[bool]:
    """Gives whether graphs will stay still. They will not if a pass is already under way."""
    variable: Any = getattr(sys.modules.get("torch.autograd.variable"), "Variable", None)
    engine = getattr(variable, "_execution_engine", None)
    if engine is None or type(engine) is _Gate:
        yield engine is None and not backward_may_run()
        return
    # The gate comes first, so that a thread which got past it shows in the stacks.
    variable._execution_engine = gate = _Gate(engine)
    try:
        yield not backward_may_run()
    finally:
        variable._execution_engine = engine
        gate.opened.set()
