"""Switches caulk on when `import torch` finishes. `caulk.pth` runs this when `CAULK` is set.

Processes that never import torch, such as pip or a launcher script, load nothing else of ours.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False  # Importing `typing` would slow every interpreter's start.
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType


def arm() -> None:
    if "torch" in sys.modules:
        _activate()
    elif _FINDER not in sys.meta_path:  # A virtual environment can run a .pth file twice.
        sys.meta_path.insert(0, _FINDER)


def _activate() -> None:
    from caulk._startup import activation

    activation.install_from_environment()


class _TorchFinder:
    """Stays on `sys.meta_path` until torch has run: a bare `find_spec("torch")` must not use it up."""

    def __init__(self) -> None:
        self._searching = False

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        # Another import hook may ask the whole of `sys.meta_path` in turn, and so come back here.
        if name != "torch" or self._searching:
            return None
        self._searching = True
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            spec.loader.exec_module = _ExecuteThenActivate(spec.loader.exec_module)  # type: ignore[method-assign]
        return spec


class _ExecuteThenActivate:
    """A class, since a closure would keep torch's spec from being pickled."""

    def __init__(self, execute: Callable[[ModuleType], None]) -> None:
        self._execute = execute

    def __call__(self, module: ModuleType) -> None:
        self._execute(module)
        # Some loaders serve many modules.
        if module.__name__ == "torch" and _FINDER in sys.meta_path:
            sys.meta_path.remove(_FINDER)
            _activate()


_FINDER = _TorchFinder()
