"""Where paths begin, in the order in which a person would recognise them."""

import dis
import os
import re
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any, NamedTuple

from caulk._holders.objects import (
    class_names,
    frame_variables,
    is_ours,
    is_users,
    module_file,
    namespace,
    scope_of,
)
from caulk._holders.values import Origin, Scope

LAST_EXCEPTION = ("last_traceback", "last_exc", "last_value")

_SECOND_NAME = re.compile(r"_+\d*|_oh")  # A notebook's, for what is in `Out`.
_OPTIMIZERS = {"Optimizer", "LRScheduler"}
_MACHINERY = {"__builtins__", "__loader__", "__spec__"}  # pytest's loader leads to its whole session.

_between_calls: list[tuple[CodeType, Mapping[str, object]]] = []


class Root(NamedTuple):
    text: str
    origin: Origin
    name: str = ""  # Empty for a library's module, whose namespace is the root.
    scope: Scope | None = None

    @property
    def key(self) -> str:
        return f"{self.text} in {self.scope}"


@dataclass
class Tier:
    roots: list[Root] = field(default_factory=list)
    values: list[object] = field(default_factory=list)

    def add(self, root: Root, value: object) -> None:
        self.roots.append(root)
        self.values.append(value)


class Roots:
    """An object is named from the first tier that reaches it."""

    def __init__(self) -> None:
        self._variables = Tier()
        # Loop variables, `_` and optimizers lead to what is better known by another name.
        self._aliases = Tier()
        self._exception = Tier()
        self._library_variables = Tier()
        self._libraries = Tier()
        self.tiers = [
            self._variables,
            self._aliases,
            self._exception,
            self._library_variables,
            self._libraries,
        ]
        self.fences: list[object] = []

        frames = _running_frames()
        self._add_modules(frames)
        for frame in frames:
            self._add_frame(frame)
        for code, variables in _between_calls:
            for name, value in variables.items():
                self._variables.add(Root(name, "user", name, scope_of(code)), value)
        for name in LAST_EXCEPTION:
            if (value := vars(sys).get(name)) is not None:
                self._exception.add(Root(f"sys.{name}", "last exception", name), value)
                self.fences.append(value)

    def _add_modules(self, frames: list[FrameType]) -> None:
        users = user_namespaces(frames)
        for names in users:
            self.fences.append(names)
            running = [f.f_code for f in frames if f.f_globals is names and f.f_code.co_name == "<module>"]
            aliases = {name for code in running for name in _loop_variables(code)}
            module = names.get("__name__")
            prefix = "" if running or type(module) is not str or module == "__main__" else f"{module}."
            scope = Scope(module_file(names), "<module>", 0)
            for name, value in dict.copy(names).items():
                if type(name) is str and name not in _MACHINERY:
                    is_alias = name in aliases or _is_optimizer(value) or _SECOND_NAME.fullmatch(name)
                    tier = self._aliases if is_alias else self._variables
                    tier.add(Root(prefix + name, "user", name, scope), value)
        known = set(map(id, users))
        for name, module in sys.modules.copy().items():
            library = namespace(module)
            if library is not None and id(library) not in known:
                self.fences.append(library)
                if not is_ours(module_file(library)):
                    self._libraries.add(Root(name, "library"), library)

    def _add_frame(self, frame: FrameType) -> None:
        code, variables = frame.f_code, frame_variables(frame)
        scope = scope_of(code)
        if is_users(code.co_filename):
            aliases = set(_loop_variables(code)) if variables else set()
            for name, value in variables:
                tier = self._aliases if name in aliases or _is_optimizer(value) else self._variables
                tier.add(Root(name, "user", name, scope), value)
        else:
            for name, value in variables:
                self._library_variables.add(
                    Root(f"{code.co_name}() -> {name}", "library", name, scope), value
                )


@contextmanager
def called_again(code: CodeType, arguments: Mapping[str, object]) -> Iterator[None]:
    """Lets a function's parameters name what it is given each time, also while it is not running."""
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    _between_calls.append((code, {name: arguments[name] for name in parameters if name in arguments}))
    try:
        yield
    finally:
        _between_calls.pop()


def user_namespaces(frames: list[FrameType] | None = None) -> list[dict[str, Any]]:
    """The globals of the user's modules, the main script's first."""
    found = [namespace(sys.modules.get("__main__"))]
    running = _running_frames() if frames is None else frames
    found += [frame.f_globals for frame in running if is_users(frame.f_code.co_filename)]
    # `python -m pytest` makes a library the main module. A notebook's has no file.
    found = [names for names in found if not module_file(names) or is_users(module_file(names))]
    for module in sys.modules.copy().values():
        names = namespace(module)
        # `torch.ops` and others give themselves a bare file name.
        if os.path.isabs(file := module_file(names)) and is_users(file):
            found.append(names)
    return list({id(names): names for names in found if names is not None}.values())


def running_lines() -> list[tuple[str, int]]:
    """The lines of the user's code that are running, on every thread."""
    lines = [(frame.f_code.co_filename, frame.f_lineno or 0) for frame in _running_frames()]
    return [(file, line) for file, line in lines if is_users(file)]


def running_codes() -> list[CodeType]:
    return [frame.f_code for frame in _running_frames() if is_users(frame.f_code.co_filename)]


def backward_may_run() -> bool:
    """Whether a backward pass is under way, or could begin because this thread is not the job's own."""
    is_jobs_thread = threading.get_ident() == threading.main_thread().ident
    for thread in list(sys._current_frames()):
        is_this = thread == threading.get_ident()
        for frame in _stack(thread):
            is_jobs_thread |= is_this and is_users(frame.f_code.co_filename)
            if frame.f_code.co_name == "_engine_run_backward":
                return True
    return not is_jobs_thread


def _running_frames() -> list[FrameType]:
    """Thread by thread, outermost first: a caller's name for a thing beats a parameter's."""
    return [frame for thread in sorted(sys._current_frames(), reverse=True) for frame in _stack(thread)]


def _stack(thread: int) -> list[FrameType]:
    """Without caulk's own frames, which would make a cycle with the variables that hold them."""
    stack = []
    frame = sys._current_frames().get(thread)
    while frame is not None:
        if not is_ours(frame.f_code.co_filename):
            stack.append(frame)
        frame = frame.f_back
    return stack[::-1]


def _is_optimizer(value: object) -> bool:
    return not _OPTIMIZERS.isdisjoint(class_names(type(value)))


def _loop_variables(code: CodeType) -> Iterator[str]:
    targets = 0
    for instruction in dis.get_instructions(code):
        if instruction.opname == "FOR_ITER":
            targets = 1
        elif targets and instruction.opname == "UNPACK_SEQUENCE":
            targets += instruction.argval - 1
        elif targets and instruction.opname.startswith("STORE_"):
            names = instruction.argval if type(instruction.argval) is tuple else (instruction.argval,)
            stored = names[: instruction.opname.count("STORE_")]  # From 3.13, two instructions may be fused.
            yield from stored
            targets = max(targets - len(stored), 0)
        elif instruction.opname != "EXTENDED_ARG":
            targets = 0
