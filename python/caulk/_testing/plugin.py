"""The `caulk` marker for pytest."""

import functools
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import pytest

_USAGE = "caulk(limit=None, leaks=True, repeat=True)"


def pytest_configure(config: pytest.Config) -> None:
    meaning = "fail if the test leaks, or if its tensors pass a limit such as '2GiB'"
    config.addinivalue_line("markers", f"{_USAGE}: {meaning}")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item: pytest.Item) -> None:
    # Replacing the method leaves it to pytest and its other plugins how a test is called.
    if (marker := item.get_closest_marker("caulk")) and not isinstance(item.runtest, functools.partial):
        item.runtest = functools.partial(_run, item, item.runtest, marker)  # type: ignore[method-assign]


class _AlreadyFailed(Exception):
    pass


def _run(item: pytest.Item, runtest: Callable[[], None], marker: pytest.Mark) -> None:
    options: dict[str, Any] = {"limit": None, "leaks": True, "repeat": True, **marker.kwargs}
    if marker.args or len(options) > 3:
        given = ", ".join([*map(repr, marker.args), *(f"{name}=..." for name in marker.kwargs)])
        pytest.fail(f"the marker takes only keywords, as {_USAGE}, not caulk({given})", pytrace=False)

    __tracebackhide__ = True

    def run_once() -> None:
        __tracebackhide__ = True
        runtest()
        if getattr(item, "_excinfo", None):  # A `unittest` method's failure or skip is noted, not raised.
            raise _AlreadyFailed

    from caulk._testing.check import Check, CheckFailed

    check = Check(options["limit"], leaks=options["leaks"], again=run_once if options["repeat"] else None)
    try:
        with _naming_fixtures(item), check:
            run_once()
        return
    except _AlreadyFailed:
        return
    except CheckFailed as failure:
        words = str(failure)
    __tracebackhide__ = False  # Or pytest remarks that it has no frame to show.
    pytest.fail(words, pytrace=False)


def _naming_fixtures(item: pytest.Item) -> AbstractContextManager[None]:
    from caulk._holders.roots import called_again

    if isinstance(item, pytest.Function) and inspect.isfunction(function := inspect.unwrap(item.function)):
        return called_again(function.__code__, {"self": item.instance, **item.funcargs})
    return nullcontext()
