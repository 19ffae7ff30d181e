"""Run this machine's part of a job: start its ranks when the leader says so, and keep what must outlive them."""

import json
import signal
import sys
import tempfile
import time
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from meshloom._base.signals import caught_signals
from meshloom._cluster import environment, wire
from meshloom._cluster.identity import Identity, token
from meshloom._cluster.launch import account, leader
from meshloom._cluster.launch.bench import Bench
from meshloom._cluster.launch.group import POLL_SECONDS, STOPPING, Group
from meshloom._cluster.launch.hosts import Hosts, listen_for_hosts
from meshloom._cluster.launch.messages import (
    Member,
    Order,
    Outcome,
    Seat,
    Start,
    count_of,
    has_joined,
    is_running,
    is_seated,
)
from meshloom._cluster.launch.output import Relay
from meshloom._cluster.launch.settings import Launch
from meshloom._cluster.launch.spares import Spares
from meshloom._cluster.recovery import journal, link, shelf_calls
from meshloom._cluster.recovery.attempt import Attempt
from meshloom._cluster.recovery.shelf import Shelf

_PASSED_ON = (*STOPPING, signal.SIGUSR1, signal.SIGUSR2)
# How long a launcher that is done stays, for the others to hear of it.
_FAREWELL_SECONDS = 1.0
# How long a restart takes to do its lost steps again.
_CATCHING_UP_SECONDS = 5.0


def launch(settings: Launch) -> int:
    """Run the job, and return the exit status."""
    settings.check()
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    numbers = [number for number in _PASSED_ON if number != signal.SIGHUP or not under_nohup]
    with caught_signals(numbers) as signals, ExitStack() as stack:
        return _Launcher(settings, signals, stack).run()


class _Launcher:
    def __init__(self, settings: Launch, signals: list[int], stack: ExitStack) -> None:
        self._settings, self._signals, self._relay = settings, signals, Relay()
        self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="meshloom-launch-")))
        env, self._name = settings.environment(), token()
        self._spares = stack.enter_context(closing(Spares(settings, env, self._relay, self._folder)))
        self._bench, self._shelf = Bench(settings), Shelf()
        self._idle_since, self._said = time.monotonic(), ""

        self._shelf_address = f"@meshloom-{self._name}" if sys.platform == "linux" else str(self._folder / "shelf")
        listeners, address = [link.listen_locally(self._shelf_address)], f"{wire.LOOPBACK}:1"
        if settings.has_company:
            listener, address = listen_for_hosts(settings)
            listeners.append(listener)
        self._host = wire.parse_address(address)[0]
        own = Member(
            seat=Seat(index=settings.host_index, launcher=self._name, address=address, places=self._bench.offered()),
            benched=[],
            terms=[settings.processes, settings.hosts, settings.max_restarts, settings.min_processes],
            port=wire.free_port(self._host),
            leader=0,
            start=None,
            outcome=None,
            account=account.new_account(),
            order=Order(),
            has_ended=False,
        )
        identity = Identity(env[environment.SECRET])
        self._hosts = Hosts(settings, identity, own)
        for listener in listeners:
            link.serve(stack.enter_context(listener), identity, self._answer)

    def run(self) -> int:
        while True:
            if stops := [number for number in self._signals if number in STOPPING]:
                return self._end(128 + stops[0], f"stopped by {signal.Signals(stops[0]).name}")
            self._signals.clear()
            order = self._order()
            if self._hosts.refusal:
                return self._end(1, f"the job failed: {self._hosts.refusal}")
            if "end" in order:
                return self._end(*order["end"])
            start, own = order.get("start"), self._hosts.own
            if start and is_seated(own, start) and not has_joined(own, start):
                ended, is_interrupted = self._attempt(start)
                if is_interrupted:
                    self._hosts.tell(outcome=ended | {"kind": "left"})
                    return self._end(ended["status"], ended["message"])
                self._hosts.tell(outcome=ended, port=wire.free_port(self._host))
                continue
            if (text := order.get("wait")) and text != self._said:
                self._said = text
                self._say(text.split("\n"))
            self._relay.pump(POLL_SECONDS / 4)

    def _order(self) -> Order:
        """The leader's, which is made here if this launcher leads."""
        hosts, places = self._hosts, self._bench.offered()
        benched = [place for place in range(self._settings.processes) if place not in places]
        hosts.tell(seat=hosts.own["seat"] | {"places": places}, benched=benched)
        order, view = Order(), hosts.view()
        if hosts.leader != self._settings.host_index or any(map(is_running, view.members)):
            self._idle_since = time.monotonic()
        if hosts.leader == self._settings.host_index:
            order = leader.decide(self._settings, view, hosts.own["order"], time.monotonic() - self._idle_since)
        hosts.tell(order=order)
        return hosts.order()

    def _attempt(self, start: Start) -> tuple[Outcome, bool]:
        """How it ended here, and whether the launcher was told to stop."""
        self._hosts.tell(start=start, outcome=None, account=start["account"])
        self._say([line for line in start["news"] if line not in self._said.split("\n")])
        self._said, began = "", time.monotonic()
        with ExitStack() as stack:
            reports = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=self._folder)))
            ranks, variables = self._ranks_in(start, reports)
            processes = []
            for place, rank in ranks.items():
                own = {environment.RANK: str(rank), environment.LOCAL_RANK: str(place)}
                processes.append(self._spares.take(place, rank, variables | own))
                stack.callback(processes[-1].close)
            group = Group(self._settings, processes, reports, self._relay, self._signals)
            ended = group.watch(partial(self._attend, start, reports, ranks))
            self._hosts.tell(account=account.after(start["account"], journal.read(reports)))
        blamed = next((place for place, rank in ranks.items() if rank == group.blamed), None)
        self._bench.note(blamed if ended["kind"] != "transient" else None, time.monotonic() - began)
        return ended, group.interrupted or any(number in STOPPING for number in self._signals)

    def _attend(self, start: Start, reports: Path, ranks: dict[int, int]) -> str | None:
        """While the ranks run. Returns why they must stop, if they must."""
        order = self._order()
        with suppress(OSError):  # The disk may be full. All this can wait.
            if order.get("pause"):
                (reports / journal.PAUSE).touch()
            else:
                (reports / journal.PAUSE).unlink(missing_ok=True)
            # Any sooner, their imports would slow this start down.
            may_restart = start["restarts"] < self._settings.max_restarts or self._settings.min_processes
            listing, delay = reports / journal.IMPORTS, _CATCHING_UP_SECONDS * bool(start["restarts"])
            if may_restart and journal.has_stepped(reports) and time.time() - listing.stat().st_mtime >= delay:
                self._spares.prepare(listing, ranks)
        return self._hosts.refusal or order.get("stop", {}).get(start["name"])

    def _ranks_in(self, start: Start, reports: Path) -> tuple[dict[int, int], dict[str, str]]:
        """The rank of each place here, and the variables that they share."""
        settings, seats = self._settings, start["seats"]
        at = next(at for at, seat in enumerate(seats) if seat["launcher"] == self._name)
        first = settings.host_index * settings.processes if settings.is_apart else count_of(seats[:at])
        variables = {
            environment.COUNT: str(settings.full_count if settings.is_apart else count_of(seats)),
            environment.COORDINATOR: start["coordinator"],
            environment.RESTARTS: str(start["restarts"]),
            environment.REPORTS: str(reports),
        }
        if not settings.is_apart:
            others = [*seats[at + 1 :], *seats[:at]]
            attempt = Attempt(
                job=start["job"],
                name=start["name"],
                number=start["number"],
                ancestors=start["ancestors"],
                can_restart=settings.max_restarts > 0,
                full_count=settings.full_count,
                first_rank=first,
                own_count=len(seats[at]["places"]),
                shelf=self._shelf_address,
                host=settings.host_index,
                other_shelves=[(seat["index"], seat["address"]) for seat in others],
                copy_to=next((seat["index"] for seat in others if seat["places"]), None),
            )
            variables[environment.ATTEMPT] = json.dumps(asdict(attempt))
        return {place: rank for rank, place in enumerate(seats[at]["places"], first)}, variables

    def _answer(self, caller: link.Link, call: dict[str, Any]) -> Any:
        if call["verb"] == "news":
            return self._hosts.answer(call)
        return shelf_calls.answer(self._shelf, self._is_current, caller, call)

    def _is_current(self, name: str) -> bool:
        start = self._hosts.own["start"]
        return start is not None and start["name"] == name

    def _end(self, status: int, message: str) -> int:
        self._hosts.tell(has_ended=True)
        spent = self._hosts.own["account"]
        if spent["slow"] or (spent["steps"] and self._settings.max_restarts):
            self._say(account.summary(spent))
        self._say([message] * bool(message))
        deadline = time.monotonic() + _FAREWELL_SECONDS + 2 * self._hosts.pause()
        while self._settings.has_company and not self._hosts.have_heard_of_the_end() and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
        return status

    def _say(self, lines: list[str]) -> None:
        for line in lines:
            self._relay.say(line)
