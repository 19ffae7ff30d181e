"""Which other launchers are there, and what each last said. The one with the lowest index leads.

Each keeps calling its leader, and any lost host that would lead if it came back. The leader calls those that have
not called. Every call carries the addresses that its caller knows, so no one host is needed to find the rest.
"""

import socket
import threading
import time
from typing import Any

from meshloom._cluster import environment, wire
from meshloom._cluster.identity import Identity
from meshloom._cluster.launch.leader import View
from meshloom._cluster.launch.messages import Member, Order, is_running
from meshloom._cluster.launch.settings import Launch
from meshloom._cluster.recovery.link import Refused, linked

_IDLE_PAUSE, _BUSY_PAUSE = 0.03, 0.25
# A leader answers about this many calls a second at most.
_CALLS_A_SECOND = 200


def listen_for_hosts(settings: Launch) -> tuple[socket.socket, str]:
    """A launcher that comes back listens where it did, if it can, since it may know no host that is still there."""
    host, port = wire.parse_address(settings.coordinator or "")
    if settings.host_index == 0:
        return wire.listen(host, port), wire.format_address(host, port)
    target = wire.resolve_coordinator(host)
    family = socket.AF_INET6 if ":" in target else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as unused:
        try:
            unused.connect((target, port))  # It sends nothing, and picks the interface.
        except OSError as error:
            raise OSError(f"this machine has no way to the coordinator at {host}: {error.strerror}") from None
        own = unused.getsockname()[0]
    try:
        listener = socket.create_server((own, port + settings.host_index), family=family, backlog=4096)
    except (OSError, OverflowError):
        listener = wire.listen(own)
    return listener, wire.format_address(own, listener.getsockname()[1])


class Hosts:
    def __init__(self, settings: Launch, identity: Identity, own: Member) -> None:
        self.own = own
        """Replaced, and never changed, since other threads send it."""
        self.refusal: str | None = None
        """Why the others will not have this launcher."""
        self._settings, self._identity, self._index = settings, identity, settings.host_index
        self._addresses = {self._index: own["seat"]["address"]}
        if settings.has_company:
            self._addresses[0] = settings.coordinator or ""
        self._heard: dict[int, tuple[Member, float]] = {}
        self._failures: dict[int, bool] = {}
        """For each host that has not answered since it last spoke, whether it was silent rather than absent."""
        self._replaced: set[str] = set()
        self._callers: set[int] = set()
        self._lock = threading.RLock()

    @property
    def leader(self) -> int:
        with self._lock:
            return min(self._addresses.keys() - self._failures.keys())

    def tell(self, **changes: Any) -> None:
        with self._lock:
            self.own = self.own | changes | {"leader": self.leader}  # type: ignore[assignment]
            for index in self._addresses.keys() - self._callers:
                if self._should_call(index):
                    self._callers.add(index)
                    threading.Thread(target=self._keep_calling, args=[index], daemon=True).start()

    def order(self) -> Order:
        with self._lock:
            leader = self.own if self.leader == self._index else self._heard.get(self.leader, [None])[0]
            return leader["order"] if leader and leader["leader"] == self.leader else Order()

    def view(self) -> View:
        with self._lock:
            heard = {index: member for index, (member, _) in sorted(self._heard.items())}
            followers = [m for index, m in heard.items() if index not in self._failures and m["leader"] == self._index]
            return View(
                [self.own, *followers],
                {index: heard.get(index) for index in self._failures},
                frozenset(index for index, is_silent in self._failures.items() if is_silent),
                is_settled=1 + len(followers) + len(self._failures) == len(self._addresses),
            )

    def have_heard_of_the_end(self) -> bool:
        """Whether those who depend on this launcher's last word have it."""
        with self._lock:
            return all(member["has_ended"] for member in self.view().members[1:]) and self.leader == self._index

    def answer(self, call: dict[str, Any]) -> dict[str, Any]:
        seat = call["member"]["seat"]
        if call["member"]["terms"] != self.own["terms"]:
            raise Refused("give every host the same -n, --hosts, --max-restarts and --min-processes")
        if seat["index"] == self._index or seat["launcher"] in self._replaced:
            raise Refused(f"another launcher has --host-index {seat['index']}; give each host its own")
        self._hear(call)
        return self._news()

    def _news(self) -> dict[str, Any]:
        with self._lock:
            return {"member": self.own, "addresses": list(self._addresses.items())}

    def _hear(self, news: dict[str, Any]) -> None:
        member: Member = news["member"]
        index = member["seat"]["index"]
        with self._lock:
            earlier = self._heard[index][0]["seat"]["launcher"] if index in self._heard else None
            if earlier not in (None, member["seat"]["launcher"]):
                self._replaced.add(earlier or "")
            self._heard[index] = member, time.monotonic()
            self._failures.pop(index, None)
            for other, address in news["addresses"]:
                if other not in self._addresses or (other not in (0, self._index) and index in (other, self.leader)):
                    self._addresses[other] = address

    def pause(self) -> float:
        return max(_BUSY_PAUSE if is_running(self.own) else _IDLE_PAUSE, self._settings.hosts / _CALLS_A_SECOND)

    def _should_call(self, index: int) -> bool:
        with self._lock:
            if self.leader != self._index or index <= self._index:
                return index <= self.leader and index != self._index
            return index not in self._heard or time.monotonic() - self._heard[index][1] > _BUSY_PAUSE + 2 * self.pause()

    def _keep_calling(self, index: int) -> None:
        while True:
            began = time.monotonic()
            try:
                if self._should_call(index):
                    # A host that is lost already is tried more often, to find it soon after it is back.
                    patience = min(self._settings.silence, 2) if index in self._failures else self._settings.silence
                    with linked(self._addresses[index], self._identity, patience) as link:
                        link.limit_waits(self._settings.silence)
                        while True:
                            began = time.monotonic()
                            self._hear(link.call("news", **self._news()))
                            self._rest()
                            if not self._should_call(index):
                                break
            except OSError as error:
                self._note_failure(index, began, error)
            time.sleep(self.pause())

    def _rest(self) -> None:
        """Until the next call is due, or there is news."""
        said, until = self.own, time.monotonic() + self.pause()
        while time.monotonic() < until and self.own["outcome"] is said["outcome"]:
            time.sleep(_IDLE_PAUSE)

    def _note_failure(self, index: int, began: float, error: OSError) -> None:
        with self._lock:
            if isinstance(error, Refused) and index < self._index and (index in self._heard or not self._heard):
                hint = f" Give each job its own port, and all its machines the same {environment.SECRET}."
                self.refusal = f"host {index} refused this one: {error}." + hint * ("of this job" in str(error))
            if index not in self._heard or self._heard[index][1] <= began or isinstance(error, ConnectionError):
                self._failures[index] = not isinstance(error, ConnectionError)
