"""A CUDA allocator for PyTorch that does not fragment, and names the line that leaks."""

# Under CAULK=1 every Python process imports this module at start-up, so it imports little itself.
import os

__all__ = ["epoch", "install", "library_path", "metrics"]


def install() -> str:
    """Switches caulk on in this process, as `CAULK=1` does, and returns the mode.

    The mode is `"pool"` when caulk places CUDA memory, `"watch"` when PyTorch's allocator does, and
    `"host"` when there is no GPU. Pooling needs this call to come before CUDA starts; later, or with
    `CAULK=watch`, caulk watches. Calling it again changes nothing.
    """
    from caulk import _activation

    return _activation.install()


def epoch() -> None:
    """Ends an epoch and reports on it. Does nothing while caulk is off, so it can stay in a script."""
    from caulk import _activation

    _activation.mark_epoch()


def metrics() -> dict[str, float]:
    """Returns the present figures as flat scalars, for TensorBoard or W&B. Empty while caulk is off."""
    from caulk import _activation

    return _activation.scalars()


def library_path() -> str:
    """Returns the path of libcaulk.so, without loading it."""
    return os.path.join(os.path.dirname(os.path.abspath(__file__)), "libcaulk.so")
