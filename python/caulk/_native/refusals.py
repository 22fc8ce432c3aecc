"""The library's last few out-of-memory errors."""

import ctypes
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from caulk._native.library import ask, function


class Refusal(NamedTuple):
    memory: str
    cause: str
    place: str
    """The line of the error's message that says where the job was."""
    text: str
    """Its body, from the verdict on."""
    spilling: str
    """Any last line, on why the request did not go to the host."""
    suggested: int | None
    """The cap that this line suggests."""
    usage: Mapping[str, int]
    """`live`, `peak` and `reserved`."""


def is_first_raised(message: str) -> bool:
    """Whether this is the first error whose message tells of one. It is cheap, and raises for no string."""
    call = function("caulk_private_is_first_raised", ctypes.c_bool, ctypes.c_char_p)
    return bool(call(message.encode(errors="replace")))


def told_in(message: str) -> Refusal | None:
    fields = ask("caulk_private_refusal", message)
    return None if fields is None else Refusal(**fields)


def blame(refusal: Refusal, findings: Sequence[Mapping[str, Any]]) -> Refusal | None:
    """With a new cause and text, if one of the findings holds enough to be blamed.

    They are given as to `ledger.publish_notes`.
    """
    found = ask("caulk_private_blame", [refusal.text, findings])
    return None if found is None else refusal._replace(cause=found[0], text=found[1])
