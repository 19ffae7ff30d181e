"""This host's ranks in one start of the job: watching them, passing on signals, and saying how they ended."""

import signal
import time
from collections.abc import Callable
from pathlib import Path

from meshloom._cluster import faults
from meshloom._cluster.faults import Fault
from meshloom._cluster.launch.messages import Outcome, outcome
from meshloom._cluster.launch.output import Relay
from meshloom._cluster.launch.ranks import RankProcess
from meshloom._cluster.launch.settings import Launch
from meshloom._cluster.recovery import journal

STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
POLL_SECONDS = 0.05
# After a failure, the time for the other ranks to end by themselves, and again after SIGTERM.
_WIND_DOWN_SECONDS = 2.0


class Group:
    def __init__(
        self, settings: Launch, ranks: list[RankProcess], reports: Path, relay: Relay, signals: list[int]
    ) -> None:
        self.interrupted = False
        self.blamed: int | None = None
        """The rank of this host that is at fault."""
        self._settings, self._ranks, self._reports = settings, ranks, reports
        self._relay, self._signals, self._deadline = relay, signals, float("inf")

    def watch(self, reason_to_stop: Callable[[], str | None]) -> Outcome:
        fault, status = self._watch(reason_to_stop)
        kind, message = (fault.kind, fault.message) if fault else ("finished", "")
        if (self._reports / journal.PAUSED).exists() and not self.interrupted:
            kind, message, self.blamed = "paused", "", None
        elif fault and (self._reports / journal.SUPERSEDED).exists():
            kind, message, self.blamed = "superseded", "other hosts of the job have its folder", None
        has_stepped = journal.has_stepped(self._reports)
        return outcome(kind, message, status, is_own=self.blamed is not None, has_stepped=has_stepped)

    def _watch(self, reason_to_stop: Callable[[], str | None]) -> tuple[Fault | None, int]:
        """Wait for the end, and return what went wrong, if anything, and the exit status."""
        # The ranks' own detector has the better message, so it goes first.
        patience = self._settings.timeouts.stall + 2 * _WIND_DOWN_SECONDS
        while True:
            self._attend()
            running = self._running()
            if self.interrupted:
                if running and time.monotonic() < self._deadline:
                    continue
                if running:
                    ranks = [process.rank for process in running]
                    message = f"killed {faults.name_ranks(ranks)}, still running after the signal"
                    return Fault("stalled", ranks, message), 128 + signal.SIGKILL
            if failed := [process for process in self._ranks if process.status]:
                return self._wind_down(failed)
            if not running:
                return None, 0
            if len(running) < len(self._ranks) and faults.anyone_joining(self._reports):
                rank = next(process.rank for process in self._ranks if process not in running)
                return Fault("exited", [rank], f"rank {rank} exited without joining the others"), 1
            if (reason := reason_to_stop()) and not self.interrupted:
                self._wait(_WIND_DOWN_SECONDS)
                failed = [process for process in self._ranks if process.status]
                return self._wind_down(failed, waited=True) if failed else (Fault("died", [], reason), 1)
            for process in running:
                if process.seconds_stopped() > patience:
                    self.blamed = process.rank
                    return Fault("stalled", [process.rank], f"rank {process.rank} stalled: it is stopped"), 1

    def _wind_down(self, failed: list[RankProcess], *, waited: bool = False) -> tuple[Fault, int]:
        self._wait(0 if waited else _WIND_DOWN_SECONDS)
        # A rank that was killed comes before those that gave up, or that JAX aborted, because of it.
        first = min(failed, key=lambda process: process.status in (1, -signal.SIGABRT))
        fault = None if self.interrupted else faults.reported(self._reports)
        if fault is None:
            fault = Fault("died", [first.rank], self._ending(first))
        elif blamed := [process for process in self._ranks if process.rank in fault.ranks and process.status]:
            first = blamed[0]
            if fault.kind in ("died", "exited"):
                fault = Fault(fault.kind, fault.ranks, self._ending(first))
        self.blamed = next((process.rank for process in self._ranks if process.rank in fault.ranks), None)
        status = first.status or 1
        # A rank that is frozen cannot end itself, and JAX aborts it once rank 0 has gone.
        if fault.kind == "stalled" and status == -signal.SIGABRT:
            status = 1
        for process in self._running():
            process.send(signal.SIGKILL if process.rank in fault.ranks else signal.SIGTERM)
        self._wait(_WIND_DOWN_SECONDS)
        return fault, status if status > 0 else 128 - status

    def _ending(self, process: RankProcess) -> str:
        return ": ".join(filter(None, [process.ending, faults.last_words(self._reports, process.rank)]))

    def _attend(self) -> None:
        """Relay output and signals."""
        self._relay.pump(POLL_SECONDS)
        while self._signals:
            number = self._signals.pop(0)
            if self.interrupted and number == signal.SIGINT:
                self._deadline = 0
            elif number in STOPPING and not self.interrupted:
                self.interrupted = True
                self._deadline = time.monotonic() + self._settings.grace
                name = signal.Signals(number).name
                self._relay.say(f"passing on {name}; the ranks have {self._settings.grace:g} s to end")
            for process in self._running():
                process.send(number)

    def _wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        # A rank that is stopped will not end by itself.
        while any(not process.seconds_stopped() for process in self._running()) and time.monotonic() < deadline:
            self._attend()

    def _running(self) -> list[RankProcess]:
        return [process for process in self._ranks if process.status is None]
