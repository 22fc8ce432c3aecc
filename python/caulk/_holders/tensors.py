"""Looks at tensors and arrays without running a subclass's code or changing their storage.

Use it inside a hold, under `Tensors.plainly()`. Properties are read through the base class, and addresses
through `_data_address`, because `data_ptr()` would copy a copy-on-write storage. Nothing here makes a new
tensor, since torch releases the GIL to free one.
"""

import ctypes
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from types import FrameType
from typing import Any

from caulk._holders import bytecode
from caulk._holders.objects import class_member, is_a, is_ours, unless_odd
from caulk._holders.roots import running_frames
from caulk._holders.values import Example
from caulk._native import heap

# The indices of the target classes.
TENSOR, ARRAY, SAVED_TENSOR, OTHER = 0, 1, 2, 3

_MAY_WRITE = ("out=", "_op", "setattr", "delattr")  # `torch.ops` calls every operator by the second.
# While torch frees what one of these had, it lets other threads run, and the tensor still points at it.
_OWNING = ("grad", "_grad", "data")

_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)(("PyCapsule_New", ctypes.pythonapi))


class _Absent:
    """Stands for the class of a package that the job has not imported."""


class Tensors:
    """No operation can begin in a hold, but one that another thread began earlier runs on without the GIL."""

    def __init__(self) -> None:
        self._native: Any = sys.modules.get("torch._C")
        self._tensor: Any = getattr(self._native, "TensorBase", _Absent)
        self._array: Any = getattr(sys.modules.get("numpy"), "ndarray", _Absent)
        self._is_plain: dict[int, bool] = {}  # By the identity of a class.
        innermost = [each for each in sys._current_frames().values() if not is_ours(each.f_code.co_filename)]
        # An operation in place replaces its tensor's node, and may replace its shape.
        self.may_change = self._native is not None and any(map(self._may_change_one, innermost))
        frames = running_frames()
        self.may_change |= any(bytecode.attribute_being_set(frame) in _OWNING for frame in frames)
        # Backward frees saved tensors and replaces gradients.
        in_backward = any(frame.f_code.co_name == "_engine_run_backward" for frame in frames)
        self.are_still = not (self.may_change or in_backward)
        saved = getattr(getattr(self._native, "_autograd", None), "SavedTensor", _Absent)
        # Before torch 2.10 one that the job has kept may outlive its node, and point to freed memory.
        is_readable = self.are_still and hasattr(saved, "data")
        self.classes: list[type] = [self._tensor, self._array, saved if is_readable else _Absent]
        self._undefined = 0  # The one `TensorImpl` of every undefined tensor, once it has been met.

    def plainly(self) -> AbstractContextManager[object]:
        return nullcontext() if self._native is None else self._native.DisableTorchFunction()

    def is_tensor(self, value: object) -> bool:
        return is_a(value, self._tensor)

    @unless_odd(0)
    def address(self, value: object) -> int:
        """Where a tensor's storage or an array's data begins. Zero if it has none, as when it is sparse."""
        if not self.is_tensor(value):
            return _word(id(value) + object.__basicsize__)
        return int(self._native._data_address(value))

    @unless_odd(())
    def sparse_parts(self, value: object) -> Sequence[int]:
        """Where a sparse tensor's indices and values begin."""
        return heap.sparse_parts(self._tensor._cdata.__get__(value)) if self.is_tensor(value) else ()

    @unless_odd(False)
    def is_uncoalesced(self, value: object) -> bool:
        return self.is_tensor(value) and heap.is_uncoalesced(self._tensor._cdata.__get__(value))

    @unless_odd(0)
    def visible_bytes(self, value: object) -> int:
        """How much of its storage a tensor or array covers. Zero if that is unknown."""
        return int(self._read(value, "nbytes"))

    @unless_odd(None)
    def example(self, value: object) -> Example:
        dtype = self._read(value, "dtype")
        # The text of an array's own dtype would have the names of its fields.
        name = str(dtype).removeprefix("torch.") if self.is_tensor(value) else dtype.type.__name__
        return Example(name, tuple(self._read(value, "shape")))

    @unless_odd(None)
    def graph(self, tensor: object) -> Any:
        """The node that made the tensor, or None."""
        if self.may_change:
            return None
        # Asking a view may rebuild its node, or raise. Its base leads to the same graph.
        base = self._tensor._base.__get__(tensor)
        return self._tensor.grad_fn.__get__(tensor if base is None else base)

    @unless_odd(None)
    def gradient(self, tensor: object) -> Any:
        # Even `is_leaf` would rebuild a view's node.
        if not self.are_still or self._tensor._base.__get__(tensor) is not None:
            return None
        # Asking any other tensor prints a warning.
        keeps_one = self._tensor.is_leaf.__get__(tensor) or self._tensor.retains_grad.__get__(tensor)
        return self._tensor.grad.__get__(tensor) if keeps_one else None

    @unless_odd(None)
    def saved(self, slot: Any) -> object:
        """What a `SavedTensor` has, without unpacking it: a tensor, or what a hook made of one."""
        if hasattr(type(slot), "data"):
            return slot.data
        # torch 2.8 and 2.9 lack that. pybind's object points to a `SavedVariable`, whose tensor is first.
        variable = _word(id(slot) + object.__basicsize__)
        if (inner := _word(variable)) == self._undefined:
            return None
        try:
            return self._native._wrap_tensor_impl(_capsule(inner, None, None))
        except RuntimeError:
            self._undefined = inner
            return None

    @unless_odd(None)
    def owner(self, value: object) -> Any:
        """The tensor or array whose memory this one is a view of, or else itself."""
        while is_a(value, self._array):
            base = self._array.base.__get__(value)
            if not (is_a(base, self._array) or self.is_tensor(base)):
                return value
            value = base
        base = self._tensor._base.__get__(value)
        return value if base is None else base

    @unless_odd(False)
    def in_host_heap(self, value: object) -> bool:
        """False for a device's tensor, and for an array over a file or another object's memory."""
        if self.is_tensor(value):
            return bool(self._read(value, "is_cpu"))
        return self._array.base.__get__(value) is None

    def _read(self, value: object, name: str) -> Any:
        if not self.is_tensor(value):
            return getattr(self._array, name).__get__(value)
        if (kind := id(type(value))) not in self._is_plain:
            # torch asks such a class for its tensors' sizes and devices.
            owners = [cls for cls in class_member(type(value), "__mro__") if _dispatches(cls)]
            self._is_plain[kind] = len(owners) <= 1
        if self.may_change or not self._is_plain[kind]:
            raise TypeError("reading it would be a race, or would run the job's code")
        return getattr(self._tensor, name).__get__(value)

    def _may_change_one(self, frame: FrameType) -> bool:
        """Whether a thread with this innermost frame may be inside an operation in place."""
        homes = [
            self._tensor,
            getattr(self._native, "_VariableFunctions", None),
            getattr(self._native, "_nn", None),
        ]
        return bytecode.is_at_store(frame) or any(
            name in _MAY_WRITE
            or (name.endswith("_") and name[-2:] != "__" and any(hasattr(home, name) for home in homes))
            for name in bytecode.names_on_line(frame)
        )


def _dispatches(cls: type) -> bool:
    return "__torch_dispatch__" in class_member(cls, "__dict__")


def _word(address: int) -> int:
    return ctypes.c_size_t.from_address(address).value
