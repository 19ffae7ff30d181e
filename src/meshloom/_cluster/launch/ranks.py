"""One local process of a job: where it runs, how it is signalled, and how it is sure to end."""

import os
import signal
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from meshloom._cluster.launch.output import Relay

# Kills a rank's process group when its input closes, which happens even if the launcher is killed.
_GUARD = 'read line || kill -s KILL -- "-$0"'


class RankProcess:
    """A rank and its descendants, in their own session, so that the terminal signals only the launcher."""

    def __init__(
        self,
        rank: int,
        command: Sequence[str],
        env: dict[str, str],
        cores: list[int] | None,
        relay: Relay,
        files: Sequence[int] = (),
    ) -> None:
        self.rank = rank
        """A spare's changes when it is taken."""
        self._relay, self._rank_of = relay, lambda: self.rank
        self._stopped_at: float | None = None
        output, error = relay.open(self._rank_of)
        # A child inherits this thread's cores. Code between fork and exec would not be safe beside other threads.
        own_cores = cores and os.sched_getaffinity(0)
        try:
            if cores:
                os.sched_setaffinity(0, cores)
            self._process = subprocess.Popen(
                command,
                env=env,
                stdin=None if rank == 0 else subprocess.DEVNULL,
                stdout=output,
                stderr=error,
                start_new_session=True,
                pass_fds=files,
            )
        except OSError as problem:
            raise OSError(f"cannot run {command[0]!r}: {problem.strerror}") from None
        finally:
            if own_cores:
                os.sched_setaffinity(0, own_cores)
            os.close(output)
            os.close(error)
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD, str(self._process.pid)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    @property
    def status(self) -> int | None:
        """None while it runs, and negative after a signal."""
        return self._process.poll()

    @property
    def ending(self) -> str:
        status = self.status or 0
        if status >= 0:
            return f"rank {self.rank} exited with status {status}"
        names = {number.value: number.name for number in signal.Signals}
        return f"rank {self.rank} was killed by {names.get(-status, f'signal {-status}')}"

    @property
    def is_stopped(self) -> bool:
        with suppress(ChildProcessError, AttributeError):  # Not every system has `waitid`.
            return bool(os.waitid(os.P_PID, self._process.pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT))
        return False

    def seconds_stopped(self) -> float:
        now = time.monotonic()
        self._stopped_at = (self._stopped_at or now) if self.is_stopped else None
        return now - (self._stopped_at or now)

    def send(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, number)

    def close(self) -> None:
        self.send(signal.SIGKILL)
        self._process.wait()
        self._guard.communicate(b"\n")
        self._relay.drain(self._rank_of)


def share_cores(processes: int) -> list[list[int]] | None:
    """An equal, disjoint share of the usable cores for each process, or None if there are too few."""
    if processes == 1 or not hasattr(os, "sched_getaffinity"):
        return None
    cores = sorted(os.sched_getaffinity(0), key=_place)
    share = len(cores) // processes
    return [cores[index * share : (index + 1) * share] for index in range(processes)] if share else None


def _place(core: int) -> tuple[int, ...]:
    """Sorts the threads of one core, and the cores of one socket, next to each other."""
    folder = Path(f"/sys/devices/system/cpu/cpu{core}/topology")
    try:
        return (*(int((folder / name).read_text()) for name in ("physical_package_id", "core_id")), core)
    except (OSError, ValueError):
        return (0, core, core)
