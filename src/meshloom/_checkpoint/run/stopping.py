"""A signal to any process, turned into one that every process learns of at the same point."""

import signal
import threading
from contextlib import ExitStack
from typing import Self

from meshloom import _cluster
from meshloom._base.signals import INTERRUPTS, caught_signals
from meshloom._checkpoint.errors import CheckpointError


class StopRequests:
    """Catches SIGTERM and Ctrl-C from the first `stop_requested` until its `with` block ends."""

    def __init__(self) -> None:
        self._handlers = ExitStack()
        self._caught: list[int] | None = None
        self._reported = 0

    def stop_requested(self) -> signal.Signals | None:
        if self._caught is None:
            if threading.current_thread() is not threading.main_thread():
                raise CheckpointError("only the main thread can catch signals, so call stop_requested there")
            self._caught = self._handlers.enter_context(caught_signals(INTERRUPTS, ctrl_c_insists=True))
        self._reported = max(_cluster.exchange("stop_requested", max([self._reported, *self._caught])))
        return signal.Signals(self._reported) if self._reported else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        """A signal that came too late to be reported now has its usual effect."""
        self._handlers.close()
        unheard = [] if self._reported else self._caught or []
        self._caught, self._reported = None, 0
        if unheard:
            signal.raise_signal(max(unheard))
