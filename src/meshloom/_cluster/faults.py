"""What can go wrong between processes, how long to wait for it, and how the launcher hears of it."""

import json
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from meshloom._cluster import environment


class HostError(ConnectionError):
    """Another process of the job has died, stalled, left or gone another way."""

    def __init__(self, fault: "Fault") -> None:
        super().__init__(fault.message)
        self.fault = fault


@dataclass(frozen=True)
class Fault:
    kind: str
    """One of "died", "failed", "stalled", "exited", "diverged", "absent" and "transient"."""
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
