"""Who waits for whom, and who is to blame. Bookkeeping only: no sockets, threads or clock."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

from meshloom._cluster.faults import Fault, Timeouts, name_ranks
from meshloom._cluster.watch import State, Status

READ = "a read of a distributed value"
PLAN = "a plan for the local target"
_OPTIONAL = (READ, PLAN)
"""A rank may be refused these topics and carry on."""

# How long a state must last before it is taken for more than messages in flight.
_SETTLE = 2.0
_MOST_PLACES = 8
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
    arrived: float = 0


@dataclass
class Rank:
    joined: bool = False
    step: int = 0
    compiling: bool = False
    silent: float = 0
    behind: float = 0
    awaited: float = 0
    status: Status = field(default_factory=lambda: Status(moving=False))

    @property
    def shows_life(self) -> bool:
        return self.compiling or self.status.moving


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
        self.notices: list[str] = []
        """To be shown, though nothing is wrong yet."""
        self._since_leaving = self._starting = self._still = 0.0
        self._topics: dict[str, dict[int, deque[Call]]] = {}

    def hear(self, rank: int, step: int, compiling: bool) -> None:
        state = self.ranks[rank]
        if step != state.step:
            state.behind = state.awaited = self._still = 0
        state.joined, state.step, state.compiling, state.silent = True, step, compiling, 0

    def observe(self, rank: int, status: Status) -> None:
        self.ranks[rank].status = status

    def enter(self, topic: str, call: Call) -> list[Call] | None:
        """If `call` completes an exchange, its calls by rank."""
        queues = self._topics.setdefault(topic, {})
        queues.setdefault(call.rank, deque()).append(call)
        if len(queues) < len(self.ranks):
            return None
        calls = [queues[rank][0] for rank in range(len(self.ranks))]
        for done in calls:
            self.withdraw(topic, done.rank, done.ticket)
        self._still = 0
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
        verdict = (
            self._silence(seconds)
            or self._slow_start(seconds, blocked)
            or self._deadlock(blocked)
            or self._absence(seconds, set(blocked))
            or self._lag(seconds, set(blocked))
            or self._lingering(seconds)
            or self._standstill(seconds, blocked)
        )
        if verdict is None:
            self._note_lone_work(seconds, blocked)
        return verdict

    def _note_lone_work(self, seconds: float, blocked: dict[int, tuple[str, Call]]) -> None:
        """An endless loop shows life too, so say who is waited for, at ever longer intervals."""
        lead = max(state.step for state in self.ranks)
        due = []
        for rank in self._running():
            state = self.ranks[rank]
            absent = any(rank not in queues for queues in self._topics.values())
            is_awaited = state.joined and rank not in blocked and (absent or state.step < lead or self.left)
            before, state.awaited = state.awaited, state.awaited + seconds if is_awaited else 0
            rounds = [int(waited / self.timeouts.stall).bit_length() for waited in (before, state.awaited)]
            due += [rank] * (rounds[1] > rounds[0] and state.shows_life)
        if due:
            waited = self.ranks[due[0]].awaited
            self.notices.append(f"still at work, after others have waited {waited:.0f} s: {self._whereabouts(due, {})}")

    def _silence(self, seconds: float) -> Verdict | None:
        for rank, state in enumerate(self.ranks):
            if state.joined and rank not in self.left:
                state.silent += seconds
                if state.silent > (limit := self.timeouts.silence(state.compiling)):
                    return Verdict(silent(rank, limit))
        return None

    def _slow_start(self, seconds: float, blocked: dict[int, tuple[str, Call]]) -> Verdict | None:
        starting = [rank for rank, state in enumerate(self.ranks) if state.status.state == State.STARTING]
        self._starting = self._starting + seconds if starting else 0
        if self._starting <= self.timeouts.startup:
            return None
        # A rank that is frozen holds up the start of all the others.
        if mute := [rank for rank, state in enumerate(self.ranks) if state.silent > _SETTLE + seconds]:
            return Verdict(silent(mute[0], round(self.ranks[mute[0]].silent)))
        message = (
            f"JAX did not start within {self.timeouts.startup:g} s: "
            f"{self._whereabouts(list(range(len(self.ranks))), blocked)}. "
            "If that is normal for this job, raise the start-up timeout."
        )
        return Verdict(Fault("stalled", starting, message))

    def _deadlock(self, blocked: dict[int, tuple[str, Call]]) -> Verdict | None:
        if len(blocked) < len(self.ranks) or any(call.waited < _SETTLE for _, call in blocked.values()):
            return None
        places: dict[str, list[int]] = {}
        for rank, (topic, _) in sorted(blocked.items()):
            places.setdefault(topic, []).append(rank)
        where = "; ".join(f"{name_ranks(ranks)} at {topic!r}" for topic, ranks in places.items())
        odd = min(places, key=lambda topic: (topic not in _OPTIONAL, len(places[topic])))
        message = f"the processes wait for each other in different places: {where}. {_same_calls(odd)}"
        return self._refuse([odd] if odd in _OPTIONAL else list(places), Fault("diverged", places[odd], message))

    def _absence(self, seconds: float, blocked: set[int]) -> Verdict | None:
        for topic, queues in self._topics.items():
            absent = [rank for rank in range(len(self.ranks)) if rank not in queues]
            # A rank that itself waits is not the cause.
            free = [rank for rank in absent if rank not in blocked]
            excused = any(self.ranks[rank].shows_life for rank in free)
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
            elif topic in _OPTIONAL and waited > self.timeouts.read:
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
        lead = max((self.ranks[rank].step for rank in self._running()), default=0)
        for rank, state in enumerate(self.ranks):
            excused = state.step >= lead or (state.shows_life and rank not in self.left) or rank in blocked
            state.behind = 0 if excused else state.behind + seconds
            if rank in self.left and state.behind > _SETTLE:
                message = f"rank {rank} exited{self._after(rank)} while others went on to step {lead}"
                return Verdict(Fault("exited", [rank], message))
            if state.behind > self.timeouts.stall:
                return self._stall([rank], f"others have been at step {lead} for {self.timeouts.stall:g} s")
        return None

    def _lingering(self, seconds: float) -> Verdict | None:
        """JAX lets no process end before all do. The last may be waiting for a server, so the limit is never short."""
        running = self._running()
        excused = not self.left or not running or any(self.ranks[rank].shows_life for rank in running)
        self._since_leaving = 0 if excused else self._since_leaving + seconds
        limit = max(self.timeouts.stall, Timeouts.stall)
        if self._since_leaving > limit:
            return self._stall(running, f"{name_ranks(self.left)} finished {limit:g} s ago")
        return None

    def _standstill(self, seconds: float, blocked: dict[int, tuple[str, Call]]) -> Verdict | None:
        """Find a job in which some rank waits for something, and no rank does anything."""
        # Once all have left they may end unheard, except the one that keeps this ledger.
        ranks = self._running() or [0]
        statuses = [self.ranks[rank].status for rank in ranks]
        states = {self.ranks[rank].status.state for rank in ranks if rank not in blocked}
        still = states - {State.FREE} and State.STARTING not in states and not any(s.moving for s in statuses)
        self._still = self._still + seconds if still else 0
        # The main thread of a rank may be blocked while another of its threads saves.
        states |= {status.state for status in statuses} - {State.FREE}
        if len(self.left) == len(self.ranks):
            states.add(State.FREE)  # The others' exit handlers may be at work.
        if not still or self._still <= (limit := max(map(self.timeouts.standstill, states))):
            return None
        message = f"no process has done any work for {limit:g} s: {self._whereabouts(ranks, blocked)}. {_REMEDY}"
        return Verdict(Fault("stalled", ranks, message))

    def _whereabouts(self, ranks: list[int], blocked: dict[int, tuple[str, Call]]) -> str:
        places: dict[str, list[int]] = {}
        for rank in ranks:
            status = self.ranks[rank].status
            doing = f"waiting at {blocked[rank][0]!r}" if rank in blocked else status.state
            line = f" ({status.place})" if status.place else ""
            places.setdefault(f"{doing}{self._after(rank)}{line}", []).append(rank)
        # In a large job, the odd ones out say the most.
        rarest = sorted(places, key=lambda place: len(places[place]))[:_MOST_PLACES]
        return "; ".join(f"{name_ranks(places[p])} {'is' if len(places[p]) == 1 else 'are'} {p}" for p in rarest)

    def _stall(self, ranks: list[int], evidence: str) -> Verdict:
        message = f"{name_ranks(ranks)} stalled{self._after(ranks[0])}: {evidence}. It shows no sign of work. {_REMEDY}"
        return Verdict(Fault("stalled", ranks, message))

    def _refuse(self, topics: list[str], fault: Fault) -> Verdict:
        queues = [queue for topic in topics for queue in self._topics.pop(topic).values()]
        return Verdict(fault, [call for queue in queues for call in queue])

    def _running(self) -> list[int]:
        return [rank for rank in range(len(self.ranks)) if rank not in self.left]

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
