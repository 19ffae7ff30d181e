"""Rank 0's server: it pairs up the ranks' calls and announces faults."""

import json
import selectors
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import asdict

from meshloom._cluster.faults import Fault, say
from meshloom._cluster.identity import Identity, token
from meshloom._cluster.ledger import Call, Ledger, Verdict, died
from meshloom._cluster.recovery.laggards import Lateness
from meshloom._cluster.watch import Status
from meshloom._cluster.wire import Line, Message, encode

# Connections that have not greeted, beyond one for each rank. More could use up the process's descriptors.
_MOST_STRANGERS = 64


class Hub:
    """Workers reach it over TCP. Rank 0 calls `handle`, and hears back through `deliver`."""

    def __init__(
        self, listener: socket.socket, ledger: Ledger, identity: Identity, deliver: Callable[[Message], None]
    ) -> None:
        self.ledger = ledger
        self.deserted = threading.Event()
        """Set while no worker is connected."""
        self.deserted.set()
        self._listener = listener
        self._identity = identity
        self._deliver = deliver
        self._challenges: dict[Line, str] = {}
        """For each connection that has yet to greet, oldest first."""
        self._lines: dict[int, Line] = {}
        self._over = False
        self._lateness = Lateness()
        self._lock = threading.RLock()
        self._selector = selectors.DefaultSelector()
        self._selector.register(listener, selectors.EVENT_READ)

    def serve(self) -> None:
        ranks: dict[Line, int] = {}
        while True:
            for key, _ in self._selector.select():
                line = key.data
                if line is None:
                    self._accept()
                    continue
                messages = line.receive()
                if messages and line not in ranks and (rank := self._admit(line, messages.pop(0))) is not None:
                    ranks[line] = rank
                elif line not in ranks and line not in self._challenges:
                    messages = None
                if messages is None or (line in ranks and not self._handle_all(ranks[line], messages)):
                    self._drop(line, ranks.pop(line, None))
            while len(self._challenges) > len(self.ledger.ranks) + _MOST_STRANGERS:
                self._drop(next(iter(self._challenges)), None)

    def handle(self, rank: int, message: Message) -> None:
        with self._lock:
            if self._over:
                return
            ledger = self.ledger
            ledger.hear(rank, message["step"], message["compiling"])
            if status := message.get("status"):
                ledger.observe(rank, Status(**status))
            match message["type"]:
                case "call":
                    call = Call(
                        rank, message["ticket"], message["payload"], message["blocking"], arrived=time.monotonic()
                    )
                    if calls := ledger.enter(message["topic"], call):
                        tickets, payloads = [c.ticket for c in calls], [c.payload for c in calls]
                        self._broadcast({"type": "result", "tickets": tickets, "payloads": payloads})
                        if len(calls) > 1 and all(c.blocking for c in calls):
                            self._lateness.add([c.arrived for c in calls], message["step"])
                case "withdraw":
                    ledger.withdraw(message["topic"], rank, message["ticket"])
                case "beat" if rank == 0:
                    self._broadcast({"type": "beat", "compiling": message["compiling"]})
                    self._announce(ledger.tick(message["seconds"]))
                    while ledger.notices:
                        say(ledger.notices.pop(0))
                case "leave":
                    ledger.left.append(rank)
                    if rank == 0:
                        self._broadcast({"type": "closing"})
                case "fault":
                    self._announce(Verdict(Fault(**message["fault"])))
            while ledger.left and (verdict := ledger.abandoned()):
                self._announce(verdict)

    def sockets(self) -> list[socket.socket]:
        return [self._listener, *(line.socket for line in self._lines.copy().values())]

    def _handle_all(self, rank: int, messages: list[Message]) -> bool:
        """False if one is not of this protocol. The hub must outlive that, to say whose it was."""
        try:
            for message in messages:
                self.handle(rank, message)
        except (LookupError, TypeError, ValueError, RecursionError):
            return False
        return True

    def _accept(self) -> None:
        try:
            line = Line(self._listener.accept()[0])
        except OSError:
            return
        self._selector.register(line.socket, selectors.EVENT_READ, line)
        self._challenges[line] = token()
        line.send(encode({"type": "challenge", "challenge": self._challenges[line]}))

    def _admit(self, line: Line, greeting: Message) -> int | None:
        rank, count = greeting.get("rank"), len(self.ledger.ranks)
        challenge, theirs = self._challenges.pop(line), greeting.get("challenge")
        if greeting.get("type") != "hello" or not isinstance(rank, int) or not isinstance(theirs, str):
            return None
        with self._lock:
            # A restarted worker may call before this process has gone. It will call again.
            if self._over or all(state.joined for state in self.ledger.ranks):
                return None
            if not self._identity.accepts("rank", challenge, greeting.get("proof")):
                line.send(encode({"type": "stranger"}))
                return None
            line.trusted = True
            line.send(encode({"type": "welcome", "proof": self._identity.proof("hub", theirs)}))
            if greeting.get("count") != count or not 0 < rank < count:
                problem = f"rank {rank} expects {greeting.get('count')} processes, but rank 0 expects {count}"
            elif rank in self._lines:
                problem = f"two processes claim to be rank {rank}"
            else:
                self._lines[rank] = line
                self.deserted.clear()
                self.ledger.hear(rank, 0, False)
                return rank
            remedy = "Give every host the same -n and --hosts, and its own --host-index."
            fault = Fault("diverged", [rank], f"{problem}. {remedy}")
            line.send(encode({"type": "fault", "fault": asdict(fault)}))
            self._announce(Verdict(fault))
            return None

    def _drop(self, line: Line, rank: int | None) -> None:
        self._selector.unregister(line.socket)
        self._challenges.pop(line, None)
        with self._lock:
            line.socket.close()
            if rank is not None:
                del self._lines[rank]
                if rank not in self.ledger.left:
                    self._announce(Verdict(died(rank)))
                if not self._lines:
                    self.deserted.set()

    def _announce(self, verdict: Verdict | None) -> None:
        if verdict is None or self._over:
            return
        fault = asdict(verdict.fault)
        if verdict.refused is None:
            self._over = True
            self._broadcast({"type": "fault", "fault": fault})
        else:
            calls = [(call.rank, call.ticket) for call in verdict.refused]
            self._broadcast({"type": "refusal", "calls": calls, "fault": fault})

    def _broadcast(self, message: Message) -> None:
        data = encode(message)
        for line in self._lines.values():
            line.send(data)
        self._deliver(json.loads(data))
