"""One process's claim to write in a folder, on any disk or object store.

A claim is a file that its holder keeps rewriting. Locks would not do: stores and some file systems have none, and
on a network the lock of a machine that died can outlast it. Nor would conditional writes, on which S3 servers
differ. So two jobs that start at once may both write the file, and the one that finds the other's there gives way.
"""

import json
import os
import secrets
import socket
import threading
import time
from contextlib import suppress
from typing import Any

from meshloom._checkpoint.errors import CheckpointError
from meshloom._checkpoint.io.store import Folder
from meshloom._cluster.environment import namespace
from meshloom._cluster.recovery import journal
from meshloom._cluster.recovery.attempt import current_attempt

NAME = ".writer"
# Google's store takes one write a second to one name.
_BEAT_SECONDS = 2.0
_LAPSE_SECONDS = 10.0


class Claim:
    """Refuses a folder whose claim is being renewed, and takes over one whose claim is not."""

    def __init__(self, folder: Folder, *, patient: bool = True) -> None:
        """If `patient`, a holder that is about to finish is waited for."""
        # Never flushed: a claim means nothing after a power cut, and a flush can wait behind a whole checkpoint.
        self._folder = Folder(folder.location, in_bulk=True)
        # The same for processes that can see each other's ids. A host's name is not: containers may share one.
        system = namespace("pid")
        self._own = {"host": socket.gethostname(), "pid": os.getpid(), "system": system, "id": secrets.token_hex(8)}
        attempt = current_attempt()
        self._own |= {"job": attempt.job, "attempt": attempt.name} if attempt else {}
        self._ancestors = attempt.ancestors if attempt else []
        self._beats = 0
        self._released = threading.Event()
        # Reentrant, since the collector may release the claim in the thread that is renewing it.
        self._lock = threading.RLock()
        self._ended = self._taken = False
        folder.create("")
        self._wait_until_free(patient)
        self._renew()
        threading.Thread(target=self._keep_renewing, name="meshloom-claim", daemon=True).start()

    def is_held(self) -> bool:
        """False if another job has taken the folder over, or the user has removed it."""
        with self._lock:
            holder = {} if self._ended else _holder(data := self._folder.read(NAME))
            # An earlier start of this job may have woken between its own reading and renewing. It cannot go on.
            if not self._ended and holder.get("id") != self._own["id"] and holder.get("attempt") not in self._ancestors:
                self._note_rival(holder)
                # After a lapse, a missing claim may be that of a job that came and went.
                self._ended, self._taken = True, data is not None or time.time() - self._renewed > _LAPSE_SECONDS
            return not self._ended

    def check(self) -> None:
        """Raise if another job has taken the folder over."""
        if not self.is_held() and self._taken:
            raise CheckpointError(
                f"another job has taken over {self._folder}, so this one must not write there. It does so when both "
                f"start at once, or when this one stands still for {_LAPSE_SECONDS:g} s. Give each its own folder."
            )

    def release(self) -> None:
        """A claim that cannot be removed lapses."""
        if os.getpid() != self._own["pid"]:
            return  # A forked child holds only a copy.
        self._released.set()
        with self._lock, suppress(CheckpointError):
            if self.is_held():
                self._ended = True
                self._folder.delete_file(NAME)

    def _wait_until_free(self, patient: bool) -> None:
        first = data = self._folder.read(NAME)
        deadline = time.monotonic() + _LAPSE_SECONDS
        while data is not None and not self._has_ended(holder := _holder(data)):
            if data != first:
                raise self._busy(holder)
            if time.monotonic() > deadline:
                return
            time.sleep(_BEAT_SECONDS / 8)
            data = self._folder.read(NAME)
            if data is None and not patient:
                raise self._busy(holder)

    def _note_rival(self, holder: dict[str, Any]) -> None:
        """If it is the other side of a broken link, the launcher waits to rejoin it."""
        if holder.get("job", "") == self._own.get("job") and holder.get("attempt") != self._own["attempt"]:
            journal.raise_flag(journal.SUPERSEDED)

    def _busy(self, holder: dict[str, Any]) -> CheckpointError:
        self._note_rival(holder)
        return CheckpointError(
            f"another job is writing to {self._folder}: process {holder.get('pid')} on {holder.get('host')}. "
            "Stop it or wait for it, or give this one another folder."
        )

    def _has_ended(self, holder: dict[str, Any]) -> bool:
        """Whether it is known at once, which spares a restart the wait."""
        if holder.get("attempt") in self._ancestors:
            return True
        pid = holder.get("pid")
        if self._own["system"] is None or holder.get("system") != self._own["system"] or type(pid) is not int:
            return False
        try:
            os.kill(pid, 0)
        except (OSError, OverflowError) as error:
            return isinstance(error, ProcessLookupError)
        return False

    def _keep_renewing(self) -> None:
        while not self._ended and not self._released.wait(_BEAT_SECONDS):
            # A store that fails is reported by the next save.
            with self._lock, suppress(CheckpointError):
                if self.is_held():
                    self._renew()

    def _renew(self) -> None:
        self._beats += 1
        self._folder.write(NAME, json.dumps(self._own | {"beat": self._beats}).encode())
        self._renewed = time.time()


def _holder(data: bytes | None) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(holder := json.loads(data or b""), dict):
            return holder
    return {}
