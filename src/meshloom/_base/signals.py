"""Note signals, to act on them at a safe moment."""

import math
import signal
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

INTERRUPTS = (signal.SIGINT, signal.SIGTERM)
# One key press may arrive twice, from the terminal and from a parent that passes it on.
_ECHO_SECONDS = 1.0


@contextmanager
def caught_signals(numbers: Iterable[int], *, ctrl_c_insists: bool = False) -> Iterator[list[int]]:
    """Collect these signals in a list, in place of their handlers. Only the main thread may call it.

    With `ctrl_c_insists`, a Ctrl-C that follows an earlier signal interrupts, for those who will not wait.
    """
    caught: list[int] = []
    first = math.inf

    def note(number: int, frame: object) -> None:
        nonlocal first
        first = min(first, time.monotonic())
        if ctrl_c_insists and number == signal.SIGINT and time.monotonic() - first > _ECHO_SECONDS:
            raise KeyboardInterrupt
        caught.append(number)

    previous = {number: signal.signal(number, note) for number in numbers}
    try:
        yield caught
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold back the Python handlers of Ctrl-C and SIGTERM until the block ends."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    pending: list[int] = []
    try:
        with caught_signals(number for number in INTERRUPTS if callable(signal.getsignal(number))) as pending:
            yield
    finally:
        for number in pending:
            signal.raise_signal(number)
