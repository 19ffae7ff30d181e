"""What this process is doing, and whether that is getting anywhere. Nothing here imports JAX."""

import os
import sys
import sysconfig
import threading
import traceback
import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from enum import StrEnum
from types import FrameType
from typing import Any

from meshloom._base.host import is_host
from meshloom._cluster.usage import Meter

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep


class State(StrEnum):
    """The values finish the sentence "rank 1 is ..."."""

    STARTING = "starting JAX"
    COMPILING = "in XLA's compiler"
    DISPATCH = "waiting for devices"
    ACCELERATOR = "waiting for an accelerator"
    CALLBACK = "in a callback"
    WORKING = "tracing, loading or saving"
    FREE = "in the script's own code"


@dataclass(frozen=True)
class Status:
    state: str = State.FREE
    moving: bool = True
    place: str = ""


class Activity:
    """What the rest of the library tells the heartbeats."""

    def __init__(self) -> None:
        self.step = 0
        self.marks: dict[object, State] = {}
        """Work of unbounded length that is under way, in any thread."""
        self.backend: Any = None
        """JAX's client, for as long as it may be asked for its arrays."""

    @contextmanager
    def marked(self, state: State) -> Iterator[None]:
        token = object()
        self.marks[token] = state
        try:
            yield
        finally:
            del self.marks[token]

    def states(self) -> set[State]:
        return set(self.marks.copy().values())


activity = Activity()


class Watch:
    """Looks at the process from the heartbeat's thread, so a step pays nothing and needs no hook.

    A process is moving if it takes steps, if its devices finish work, or if it computes, reads or writes. The last
    does not count while it waits for an accelerator, since drivers wait by spinning.
    """

    def __init__(self, heartbeat_sockets: Callable[[], Collection[int]] = tuple) -> None:
        self._step, self._meter = activity.step, Meter(heartbeat_sockets)
        self._awaited: weakref.ref[Any] | None = None

    def look(self) -> Status:
        """What has happened since the last look."""
        if activity.step != self._step:
            self._step = activity.step
            return Status()
        busy = self._meter.is_busy()
        stacks = _stacks()
        main = stacks.get(threading.main_thread().ident or 0, [])
        state, moving = self._judge(busy, main, [frame for stack in stacks.values() for frame in stack])
        return Status(state, moving, _place(main))

    def _judge(self, busy: bool, main: list[FrameType], frames: list[FrameType]) -> tuple[State, bool]:
        marks, backend = activity.states(), activity.backend
        for state in (State.STARTING, State.COMPILING):
            if state in marks:
                return state, busy
        if any(_in_jax(frame) and "callback" in frame.f_code.co_name for frame in frames):
            return State.CALLBACK, busy
        on_cpu = backend is None or is_host(backend)
        waiting = State.DISPATCH if on_cpu else State.ACCELERATOR
        if self._awaited is not None and _is_pending(self._awaited()):
            return waiting, busy and on_cpu
        finished, self._awaited = self._awaited is not None, None
        if backend is not None and not (busy and on_cpu):
            self._awaited = next((weakref.ref(x) for x in backend.live_arrays() if _is_pending(x)), None)
        if self._awaited is not None:
            return waiting, True
        # The CPU runs some programs in the thread that calls them, so their results do not exist yet.
        if main and _in_jax(main[0]):
            return waiting, busy or finished
        return State.WORKING if marks else State.FREE, busy or finished


def _stacks() -> dict[int, list[FrameType]]:
    """Innermost frames first. This thread's own would make a cycle, which would keep the others' arrays alive."""
    tops = sys._current_frames()  # noqa: SLF001 - documented, in spite of its name
    del tops[threading.get_ident()]
    return {thread: [frame for frame, _ in traceback.walk_stack(top)] for thread, top in tops.items()}


def _is_pending(array: Any) -> bool:
    with suppress(RuntimeError):  # It has been donated, or its program has failed.
        return array is not None and not array.is_ready()
    return False


def _in_jax(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] == "jax"


def _place(stack: list[FrameType]) -> str:
    """The innermost line that is not JAX's or Python's. If it is ours, the user's line too."""
    python = sysconfig.get_path("stdlib")

    def is_pythons(file: str) -> bool:
        return file.startswith("<frozen") or (file.startswith(python) and "-packages" not in file)

    frames = [frame for frame in stack if not _in_jax(frame) and not is_pythons(frame.f_code.co_filename)]
    users = [frame for frame in frames if not frame.f_code.co_filename.startswith(_OURS)]
    return ", under ".join(
        f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno} in {frame.f_code.co_name}"
        for frame in dict.fromkeys(frames[:1] + users[:1])
    )
