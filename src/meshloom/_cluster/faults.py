"""What can go wrong between processes, how long to wait for it, and how the launcher hears of it."""

import faulthandler
import json
import math
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from meshloom._cluster import environment
from meshloom._cluster.watch import State

# How many stall timeouts a job may stand still where its work could go on unseen.
_UNSEEN = 5


class HostError(ConnectionError):
    """Another process of the job has died, stalled, left or gone another way."""

    def __init__(self, fault: "Fault") -> None:
        super().__init__(fault.message)
        self.fault = fault


@dataclass(frozen=True)
class Fault:
    kind: str
    """One of "died", "failed", "stalled", "exited", "diverged", "absent", "stranger" and "transient"."""
    ranks: Sequence[int]
    """Those at fault."""
    message: str

    def __str__(self) -> str:
        return self.message


@dataclass(frozen=True)
class Timeouts:
    """Seconds to wait for a rank that is behind, for ranks to start, and for company in a read."""

    stall: float = 300
    startup: float = 300
    read: float = 45

    @classmethod
    def choose(cls, stall: float | None = None, startup: float | None = None) -> "Timeouts":
        """The arguments, else the environment's values, else the defaults."""
        stall = _seconds("stall_timeout", stall, environment.STALL_TIMEOUT)
        startup = _seconds("startup_timeout", startup, environment.STARTUP_TIMEOUT)
        return cls(stall or cls.stall, startup or cls.startup, stall or cls.read)

    @property
    def heartbeat(self) -> float:
        return min(1.0, self.stall / 8)

    def silence(self, compiling: bool) -> float:
        # Parts of a compilation hold the interpreter's lock, which heartbeats need.
        return self.stall * (3 if compiling else 1)

    def standstill(self, state: str) -> float:
        """How long a rank in `state` may show no sign of work, and yet be working."""
        if state in (State.COMPILING, State.DISPATCH):
            return self.stall
        if state in (State.ACCELERATOR, State.CALLBACK):
            return _UNSEEN * self.stall
        return max(_UNSEEN * self.stall, Timeouts.stall)


def _seconds(name: str, value: float | str | None, variable: str) -> float | None:
    if value is None:
        name, value = variable, os.environ.get(variable)
    if value is None:
        return None
    with suppress(TypeError, ValueError):
        if 0 < float(value) <= math.inf:
            return float(value)
    raise ValueError(f"{name} must be a positive number of seconds, not {value!r}")


def name_ranks(ranks: Sequence[int]) -> str:
    """Such as "rank 1", or "rank 1 and rank 3"."""
    names = [f"rank {rank}" for rank in ranks[:8]]
    if len(ranks) > len(names):
        names.append(f"{len(ranks) - len(names)} more")
    return " and ".join(filter(None, (", ".join(names[:-1]), names[-1])))


def say(text: str) -> None:
    # Not through `sys.stderr`, whose lock a stalled thread may hold.
    with suppress(OSError):
        os.write(2, f"meshloom: {text}\n".encode(errors="replace"))


@contextmanager
def within(seconds: float, task: str) -> Iterator[None]:
    """End the process if the block overruns. It is for waits inside JAX, which no exception can reach."""
    done = threading.Event()

    def guard() -> None:
        if not done.wait(min(seconds, threading.TIMEOUT_MAX)):
            message = (
                f"this process has waited {seconds:g} s {task}. Another has died, is stuck or has not started: "
                "see the others' output, or raise the start-up timeout."
            )
            faulthandler.dump_traceback(2)
            say(f"ending the job because {message}")
            report(Fault("absent", [], message))
            os._exit(1)

    threading.Thread(target=guard, name="meshloom-start-up", daemon=True).start()
    try:
        yield
    finally:
        done.set()


# The launcher sees only exit statuses, and the first rank to exit is seldom the one at fault.
# So ranks leave what they know in a folder that it gives them.


def report(fault: Fault) -> None:
    if folder := os.environ.get(environment.REPORTS):
        with suppress(OSError):
            draft = Path(folder, f"draft-{os.getpid()}")
            draft.write_text(json.dumps(asdict(fault)))
            draft.replace(Path(folder, "fault"))


def reported(folder: Path) -> Fault | None:
    path = folder / "fault"
    return Fault(**json.loads(path.read_text())) if path.exists() else None


def leave_last_words(text: str) -> None:
    """Why this rank exits with an error that it has caught, for the launcher's last line."""
    if folder := os.environ.get(environment.REPORTS):
        with suppress(OSError):
            Path(folder, f"words-{os.environ.get(environment.RANK)}").write_text(text, errors="replace")


def last_words(folder: Path, rank: int) -> str:
    path = folder / f"words-{rank}"
    return path.read_text().partition("\n")[0].removesuffix(":") if path.exists() else ""


@contextmanager
def joining() -> Iterator[None]:
    """Show the launcher that this process waits for the others to start, and why if that fails."""
    folder = os.environ.get(environment.REPORTS)
    if not folder or not os.path.isdir(folder):
        yield
        return
    marker = Path(folder, f"joining-{os.getpid()}")
    marker.touch()
    try:
        yield
    except OSError as error:
        report(error.fault if isinstance(error, HostError) else Fault("failed", [], str(error)))
        raise
    finally:
        marker.unlink()


def anyone_joining(folder: Path) -> bool:
    return any(folder.glob("joining-*"))
