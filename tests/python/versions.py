"""Marks for tests of what older versions of torch cannot do."""

from importlib.metadata import version

import pytest

TORCH = tuple(int(part) for part in version("torch").split(".")[:2])

reads_saved_tensors = pytest.mark.skipif(TORCH < (2, 10), reason="saved tensors can be read from torch 2.10")
