"""The snapshots of one run: when one is due, where it is kept, and how it ranks among the steps on disk."""

import itertools
import math
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import jax

from meshloom import _cluster
from meshloom._base.text import size_text
from meshloom._checkpoint.errors import CheckpointError
from meshloom._checkpoint.format import manifest
from meshloom._checkpoint.format.manifest import Manifest
from meshloom._checkpoint.io.sources import Source
from meshloom._checkpoint.io.store import Folder
from meshloom._checkpoint.memory.contents import Located, Shelves, SnapshotContents, locate
from meshloom._checkpoint.memory.snapshot import Lineage, Snapshot
from meshloom._checkpoint.run import runs
from meshloom._cluster import environment
from meshloom._cluster.recovery import journal, laggards
from meshloom._cluster.recovery.attempt import current_attempt
from meshloom._cluster.recovery.shelf import Record, Shelf
from meshloom._cluster.recovery.shelf_calls import DistantShelf

INTERVAL_SECONDS = 4.0
# The share of the time for which training may wait for snapshots, beyond which they are taken less often.
_MOST_WAITING = 0.04
# Of the host's spare memory.
_MOST_MEMORY = 0.75
_LOOK_SECONDS = 3.0
# EX_TEMPFAIL. The launcher goes by its flag, and starts the job again at its new size.
_PAUSED_STATUS = 75

_numbers = itertools.count()


class Wishes(NamedTuple):
    """What any process has said."""

    is_due: bool
    is_busy: bool
    must_pause: bool
    may_look: bool


class SnapshotKeeper:
    def __init__(self, run: Folder) -> None:
        self._run, self._attempt = run, current_attempt()
        self._own = self._attempt.host if self._attempt else 0
        self._shelves: Shelves = {0: Shelf()}
        if attempt := self._attempt:
            addresses = [(attempt.host, attempt.shelf), *attempt.other_shelves]
            self._shelves = {host: DistantShelf(address, attempt) for host, address in addresses}
        self._thread: threading.Thread | None = None
        self._due_at = self._look_at = -math.inf
        self._waits = deque([0.0], maxlen=3)
        """The last few. The first two are slow, since their memory is new, and must not put the next off."""
        self._problem: str | None = None
        self._warned: set[str] = set()

    def take(
        self, sources: Callable[[], Sequence[Source]], header: Manifest, lineage: Callable[[], Lineage], *, if_due: bool
    ) -> bool:
        """The first process's `lineage` counts."""
        if self._attempt is None and jax.process_count() > 1:
            return self._decline(
                "on several processes they need `meshloom launch`, and on several hosts --max-restarts"
            )
        wishes = self._wishes()
        if if_due and not wishes.must_pause and (wishes.is_busy or not wishes.is_due):
            return False
        self.wait()
        snapshot = Snapshot(str(self._run), sources, header)
        problems, lineages = zip(*_cluster.exchange("a snapshot", [self._shortage(snapshot), lineage()]), strict=True)
        self._due_at = time.monotonic() + INTERVAL_SECONDS
        if any(problems):
            return self._decline(next(filter(None, problems)))
        began = time.monotonic()
        snapshot.copy_to_host(self._shelves[self._own])
        self._waits.append(time.monotonic() - began)
        self._due_at = max(self._due_at, began + min(self._waits) / _MOST_WAITING)
        journal.note("snapshot", header.step)
        if wishes.may_look and jax.process_count() > 1:
            self._look_at, seconds = (
                time.monotonic() + _LOOK_SECONDS,
                _cluster.exchange("speeds", laggards.time_devices()),
            )
            laggards.compare_devices(seconds)
        order = [self._attempt.number if self._attempt else 0, next(_numbers)]
        self._thread = threading.Thread(
            target=self._finish, args=[snapshot, order, lineages[0]], name="meshloom-snapshot"
        )
        self._thread.start()
        return True

    def wait(self) -> None:
        if self._thread is not None:
            self._thread.join()
            self._thread = None
        if problem := self._problem:
            self._problem = None
            warnings.warn(f"a snapshot was not kept, so the one before stays: {problem}", RuntimeWarning, stacklevel=4)

    def pause_if_asked(self, wait: Callable[[], None]) -> None:
        """Call when the state has just been saved or kept. `wait` returns once it is safe."""
        if self._attempt and self._attempt.can_restart and self._wishes().must_pause:
            wait()
            _cluster.exchange("a pause")
            journal.raise_flag(journal.PAUSED)
            raise SystemExit(_PAUSED_STATUS)

    def located(self) -> list[Located]:
        return locate(self._shelves, str(self._run))

    def open(self, located: Located) -> SnapshotContents:
        return SnapshotContents(located, str(self._run), self._shelves, self._own)

    def commit(self, record: Record) -> None:
        """Make it the one snapshot that this host keeps."""
        if self._attempt is None or self._attempt.is_first_here:
            self._shelves[self._own].commit(str(self._run), record)

    def discard(self, from_step: int) -> None:
        """For a snapshot that is damaged, or that the run has gone back from."""
        if self._attempt is None or self._attempt.is_first_here:
            self._shelves[self._own].discard(str(self._run), from_step)

    def _wishes(self) -> Wishes:
        now, is_busy = time.monotonic(), self._thread is not None and self._thread.is_alive()
        own = Wishes(now >= self._due_at, is_busy, journal.is_raised(journal.PAUSE), now >= self._look_at)
        return Wishes(*map(any, zip(*_cluster.exchange("whether a snapshot is due", own), strict=True)))

    def _shortage(self, snapshot: Snapshot) -> str | None:
        """The system would kill a process rather than refuse the memory."""
        attempt = self._attempt
        share = attempt.own_count * (1 + (attempt.copy_to is not None)) / jax.process_count() if attempt else 1
        needed, spare = snapshot.total_bytes * share, environment.spare_memory_bytes()
        if needed - self._shelves[self._own].blank_bytes() <= _MOST_MEMORY * spare:
            return None
        return f"a host would need {size_text(needed)} for one, and has too little memory to spare. Saves go on"

    def _decline(self, reason: str) -> bool:
        if reason not in self._warned and jax.process_index() == 0:
            warnings.warn(f"no snapshot is taken: {reason}.", RuntimeWarning, stacklevel=4)
        self._warned.add(reason)
        return False

    def _finish(self, snapshot: Snapshot, order: list[int], lineage: Lineage) -> None:
        hosts = [self._own, self._attempt.copy_to if self._attempt else None]
        try:
            with suppress(_cluster.HostError):  # The job is ending, and says why.
                self.commit(
                    snapshot.finish([self._shelves[host] for host in hosts if host is not None], order, lineage)
                )
        except Exception as error:
            self._problem = str(error)


def checksum(run: Folder, step: int) -> str:
    """What tells one save of a step from another. It is empty if there is none."""
    with suppress(CheckpointError):
        return (runs.step_folder(run, step).read(manifest.NAME, slice(0, 64)) or b"").hex()
    return ""
