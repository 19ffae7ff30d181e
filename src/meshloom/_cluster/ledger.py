"""Who waits for whom, and who is to blame. Bookkeeping only: no sockets, threads or clock."""

from collections import deque
from dataclasses import dataclass
from typing import Any

from meshloom._cluster.faults import Fault, Timeouts, name_ranks

READ = "a read of a distributed value"
"""The topic before a read. A rank may be refused it and carry on."""

# How long a state must last before it is taken for more than messages in flight.
_SETTLE = 2.0
_REMEDY = "If that is normal for this job, raise the stall timeout."


@dataclass
class Call:
    """One rank's part in an exchange."""

    rank: int
    ticket: int
    payload: Any
    blocking: bool
    """Whether it holds up the main thread."""
    waited: float = 0


@dataclass
class Rank:
    joined: bool = False
    step: int = 0
    compiling: bool = False
    silent: float = 0
    behind: float = 0


@dataclass(frozen=True)
class Verdict:
    fault: Fault
    refused: list[Call] | None = None
    """The calls that raise. None ends the whole job."""


class Ledger:
    def __init__(self, count: int, timeouts: Timeouts) -> None:
        self.timeouts = timeouts
        self.ranks = [Rank() for _ in range(count)]
        self.left: list[int] = []
        self._since_leaving = 0.0
        self._topics: dict[str, dict[int, deque[Call]]] = {}

    def hear(self, rank: int, step: int, compiling: bool) -> None:
        state = self.ranks[rank]
        if step != state.step:
            state.behind = 0
        state.joined, state.step, state.compiling, state.silent = True, step, compiling, 0

    def enter(self, topic: str, call: Call) -> list[Call] | None:
        """If `call` completes an exchange, its calls by rank."""
        queues = self._topics.setdefault(topic, {})
        queues.setdefault(call.rank, deque()).append(call)
        if len(queues) < len(self.ranks):
            return None
        calls = [queues[rank][0] for rank in range(len(self.ranks))]
        for done in calls:
            self.withdraw(topic, done.rank, done.ticket)
        return calls

    def withdraw(self, topic: str, rank: int, ticket: int) -> None:
        queues = self._topics.get(topic, {})
        queues[rank] = deque(call for call in queues.get(rank, ()) if call.ticket != ticket)
        if not queues[rank]:
            del queues[rank]
        if not queues:
            self._topics.pop(topic, None)

    def abandoned(self) -> Verdict | None:
        """Refuse an exchange that needs a rank which has left."""
        for topic, queues in self._topics.items():
            for rank in self.left:
                if rank not in queues:
                    message = (
                        f"rank {rank} exited{self._after(rank)} while {name_ranks(sorted(queues))} "
                        f"waited for it at {topic!r}. {_same_calls(topic)}"
                    )
                    return self._refuse([topic], Fault("exited", [rank], message))
        return None

    def tick(self, seconds: float) -> Verdict | None:
        """Let time pass, and judge."""
        blocked = {
            call.rank: (topic, call)
            for topic, queues in self._topics.items()
            for queue in queues.values()
            for call in queue
            if call.blocking
        }
        return (
            self._silence(seconds)
            or self._deadlock(blocked)
            or self._absence(seconds, set(blocked))
            or self._lag(seconds, set(blocked))
            or self._lingering(seconds)
        )

    def _silence(self, seconds: float) -> Verdict | None:
        for rank, state in enumerate(self.ranks):
            if state.joined and rank not in self.left:
                state.silent += seconds
                if state.silent > (limit := self.timeouts.silence(state.compiling)):
                    return Verdict(silent(rank, limit))
        return None

    def _deadlock(self, blocked: dict[int, tuple[str, Call]]) -> Verdict | None:
        if len(blocked) < len(self.ranks) or any(call.waited < _SETTLE for _, call in blocked.values()):
            return None
        places: dict[str, list[int]] = {}
        for rank, (topic, _) in sorted(blocked.items()):
            places.setdefault(topic, []).append(rank)
        where = "; ".join(f"{name_ranks(ranks)} at {topic!r}" for topic, ranks in places.items())
        odd = READ if READ in places else min(places, key=lambda topic: len(places[topic]))
        message = f"the processes wait for each other in different places: {where}. {_same_calls(odd)}"
        return self._refuse([READ] if odd == READ else list(places), Fault("diverged", places[odd], message))

    def _absence(self, seconds: float, blocked: set[int]) -> Verdict | None:
        for topic, queues in self._topics.items():
            absent = [rank for rank in range(len(self.ranks)) if rank not in queues]
            # A rank that itself waits is not the cause.
            free = [rank for rank in absent if rank not in blocked]
            excused = any(self.ranks[rank].compiling for rank in free)
            calls = [call for queue in queues.values() for call in queue]
            for call in calls:
                call.waited = 0 if excused else call.waited + seconds
            waited = max(call.waited for call in calls)
            waiters = name_ranks(sorted(queues))
            if missing := [rank for rank in absent if not self.ranks[rank].joined]:
                if waited > self.timeouts.startup:
                    message = (
                        f"{name_ranks(missing)} did not join within {self.timeouts.startup:g} s. "
                        "Check that every host has started, with the same coordinator address."
                    )
                    return Verdict(Fault("absent", missing, message))
            elif topic == READ and waited > self.timeouts.read:
                message = (
                    f"{waiters} waited {self.timeouts.read:g} s for {name_ranks(absent)} at {topic!r}. "
                    f"{_same_calls(topic)} {_REMEDY}"
                )
                return self._refuse([topic], Fault("diverged", absent, message))
            elif free and waited > self.timeouts.stall:
                least = min(self.ranks[rank].step for rank in free)
                late = [rank for rank in free if self.ranks[rank].step == least]
                return self._stall(late, f"{waiters} waited {self.timeouts.stall:g} s at {topic!r}")
        return None

    def _lag(self, seconds: float, blocked: set[int]) -> Verdict | None:
        """Find a rank for which others wait inside a device collective, where they cannot say so."""
        lead = max((state.step for rank, state in enumerate(self.ranks) if rank not in self.left), default=0)
        for rank, state in enumerate(self.ranks):
            excused = state.step >= lead or state.compiling or rank in blocked
            state.behind = 0 if excused else state.behind + seconds
            if rank in self.left and state.behind > _SETTLE:
                message = f"rank {rank} exited{self._after(rank)} while others went on to step {lead}"
                return Verdict(Fault("exited", [rank], message))
            if state.behind > self.timeouts.stall:
                return self._stall([rank], f"others have been at step {lead} for {self.timeouts.stall:g} s")
        return None

    def _lingering(self, seconds: float) -> Verdict | None:
        """JAX lets no process end before all do. One rank may have work left, so the limit is never short."""
        running = [rank for rank in range(len(self.ranks)) if rank not in self.left]
        excused = not self.left or not running or any(self.ranks[rank].compiling for rank in running)
        self._since_leaving = 0 if excused else self._since_leaving + seconds
        limit = max(self.timeouts.stall, Timeouts.stall)
        if self._since_leaving > limit:
            return self._stall(running, f"{name_ranks(self.left)} finished {limit:g} s ago")
        return None

    def _stall(self, ranks: list[int], evidence: str) -> Verdict:
        message = f"{name_ranks(ranks)} stalled{self._after(ranks[0])}: {evidence}. {_REMEDY}"
        return Verdict(Fault("stalled", ranks, message))

    def _refuse(self, topics: list[str], fault: Fault) -> Verdict:
        queues = [queue for topic in topics for queue in self._topics.pop(topic).values()]
        return Verdict(fault, [call for queue in queues for call in queue])

    def _after(self, rank: int) -> str:
        step = self.ranks[rank].step
        return f" after step {step}" if step else ""


def silent(rank: int, seconds: float) -> Fault:
    message = f"rank {rank} stalled: it has sent no heartbeat for {seconds:g} s, so it is stopped or frozen"
    return Fault("stalled", [rank], message)


def died(rank: int) -> Fault:
    return Fault("died", [rank], f"rank {rank} died: it was killed, crashed or lost its network")


def _same_calls(topic: str) -> str:
    if topic == READ:
        return "Every process must read `loop.state` or a variable's value, even if only one uses the result."
    return "Every process must make the same calls in the same order."
