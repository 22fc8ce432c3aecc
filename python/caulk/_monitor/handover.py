"""Moves a search from caulk's own thread to the job's.

A search holds the tensors that it finds. Beside a running step it would keep them past their time, and
could tip a nearly full GPU over. Between two steps it holds only what the job holds anyway.
"""

import threading
from collections import deque
from collections.abc import Callable


class Handover:
    def __init__(self) -> None:
        self.waiting: deque[tuple[Callable[[], None], threading.Event]] = deque()

    def run(self, action: Callable[[], None], patience: float) -> None:
        """Has the job's next `serve` run the action, or runs it here after `patience` seconds."""
        done = threading.Event()
        self.waiting.append((action, done))
        if not done.wait(patience):
            self.serve()
            done.wait()

    def serve(self) -> None:
        try:
            action, done = self.waiting.popleft()
        except IndexError:  # Another thread has it.
            return
        try:
            action()
        finally:
            done.set()
