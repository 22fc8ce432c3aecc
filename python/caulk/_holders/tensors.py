"""Looks at tensors and arrays without running a subclass's code or changing their storage.

Use it under `Tensors.plainly()`. Properties are read through the base class, and addresses through
`_data_address`, because `data_ptr()` would copy a copy-on-write storage.
"""

import ctypes
import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from caulk._holders.objects import is_a
from caulk._holders.values import Example

# The indices of the target classes.
TENSOR, ARRAY, SAVED_TENSOR = 0, 1, 2


class _Absent:
    """Stands for the class of a package that the job has not imported."""


class Tensors:
    def __init__(self, *, are_still: bool = True) -> None:
        # Backward frees saved tensors and replaces gradients without the GIL, so a read would be a race.
        self.are_still = are_still
        self._native: Any = sys.modules.get("torch._C")
        self._tensor: Any = getattr(self._native, "TensorBase", _Absent)
        self._array: Any = getattr(sys.modules.get("numpy"), "ndarray", _Absent)
        saved = getattr(getattr(self._native, "_autograd", None), "SavedTensor", _Absent)
        self.can_read_saved = are_still and hasattr(saved, "data")  # From torch 2.10.
        self.classes: list[type] = [self._tensor, self._array, saved if self.can_read_saved else _Absent]

    def plainly(self) -> AbstractContextManager[object]:
        return nullcontext() if self._native is None else self._native.DisableTorchFunction()

    def is_tensor(self, value: object) -> bool:
        return is_a(value, self._tensor)

    def address(self, value: object) -> int:
        """Where a tensor's storage or an array's data begins. Zero if it has none."""
        if not self.is_tensor(value):
            return ctypes.c_size_t.from_address(id(value) + object.__basicsize__).value
        try:
            return int(self._native._data_address(value))
        except RuntimeError:  # Sparse and opaque tensors.
            return 0

    def visible_bytes(self, value: object) -> int:
        """How much of its storage a tensor or array covers."""
        return int(self._read(value, "nbytes"))

    def example(self, value: object) -> Example:
        dtype = str(self._read(value, "dtype")).removeprefix("torch.")
        return Example(dtype, tuple(self._read(value, "shape")))

    def graph(self, tensor: object) -> Any:
        """The node that made the tensor, or None."""
        # Asking a view may rebuild its node, or raise. Its base leads to the same graph.
        base = self._tensor._base.__get__(tensor)
        return self._tensor.grad_fn.__get__(tensor if base is None else base)

    def gradient(self, tensor: object) -> Any:
        # Even `is_leaf` would rebuild a view's node.
        if not self.are_still or self._tensor._base.__get__(tensor) is not None:
            return None
        # Asking any other tensor prints a warning.
        keeps_one = self._tensor.is_leaf.__get__(tensor) or self._tensor.retains_grad.__get__(tensor)
        return self._tensor.grad.__get__(tensor) if keeps_one else None

    def owner(self, value: object) -> Any:
        """The tensor or array whose memory this one is a view of, or else itself."""
        while is_a(value, self._array):
            base = self._array.base.__get__(value)
            if not (is_a(base, self._array) or self.is_tensor(base)):
                return value
            value = base
        base = self._tensor._base.__get__(value)
        return value if base is None else base

    def in_host_heap(self, value: object) -> bool:
        """False for a device's tensor, and for an array over a file or another object's memory."""
        if self.is_tensor(value):
            return bool(self._tensor.is_cpu.__get__(value))
        return self._array.base.__get__(value) is None

    def _read(self, value: object, name: str) -> Any:
        return getattr(self._tensor if self.is_tensor(value) else self._array, name).__get__(value)


def next_sequence_number() -> int | None:
    """The number that autograd will give this thread's next node."""
    read = getattr(getattr(sys.modules.get("torch._C"), "_autograd", None), "_get_sequence_nr", None)
    return None if read is None else int(read())
