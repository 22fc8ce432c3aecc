"""What the package says to the user."""

import contextlib
import sys


def say(text: str) -> None:
    """Prints `caulk: TEXT` on stderr in one write, so that the lines of several ranks do not mix."""
    # A missing or closed stderr must not stop the job, and there is nowhere else to complain.
    with contextlib.suppress(AttributeError, OSError, ValueError):
        sys.stderr.write(f"caulk: {text}\n")
        sys.stderr.flush()
