"""Tells a dictionary's keys that are names from those that are data, which no report may show.

`history['val']` is part of the program. A prompt, a file name, a token or a label as a key is not.
"""

import sys
from functools import cached_property
from types import CodeType, FunctionType

from caulk._holders import objects
from caulk._holders.roots import running_codes, user_namespaces

_LONGEST_NAME = 64


class KeyNames:
    def has(self, key: str | int, record: object) -> bool:
        if isinstance(key, int):  # A position, as in a tuple.
            return 0 <= key < (objects.length(record) or 0)
        return _is_compiled_in(key) or key in self._literals

    @cached_property
    def _literals(self) -> set[str]:
        """The strings in the user's code that is running, or that the user's modules define."""
        values = [value for names in user_namespaces() for value in dict.copy(names).values()]
        classes = [value for value in values if objects.is_a(value, type) and objects.is_users_class(value)]
        values += [member for cls in classes for member in objects.attributes(cls).values()]
        pending: list[object] = [value.__code__ for value in values if type(value) is FunctionType]
        pending += running_codes()
        literals = set()
        for each in pending:
            if type(each) is str:
                literals.add(each)
            elif type(each) is CodeType:
                pending += each.co_consts
            elif type(each) is tuple:
                pending += each
        return literals


def _is_compiled_in(key: str) -> bool:
    """Python interns the names in code, and literals that look like names, but no string made at run time."""
    # Asking with the key itself would intern it. Strings of one letter are shared, whatever their source.
    return 1 < len(key) <= _LONGEST_NAME and key.isidentifier() and sys.intern(key[:1] + key[1:]) is key
