"""What the leading launcher orders, given what it knows of the others. No sockets, threads or clock."""

import signal
from dataclasses import dataclass, field

from meshloom._cluster import wire
from meshloom._cluster.identity import token
from meshloom._cluster.launch.account import with_loss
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
    outcome,
)
from meshloom._cluster.launch.settings import Launch

_STARTUP_RETRIES = 2
_MOST_ANCESTORS = 16
# How long a job that may begin with fewer hosts waits for them all.
_GATHERING_SECONDS = 30.0
_HARMLESS = ("finished", "paused")


@dataclass(frozen=True)
class View:
    members: list[Member]
    """Those that follow this launcher, itself first."""
    lost: dict[int, Member | None] = field(default_factory=dict)
    """By index, with what each said last."""
    silent: frozenset[int] = frozenset()
    """Those of them that may be alive behind a broken link."""
    is_settled: bool = True
    """Whether every known host is a member or lost."""


def decide(settings: Launch, view: View, last: Order, idle_seconds: float) -> Order:
    """`idle_seconds` is how long no member has run anything."""
    running = {start["name"]: start for member in view.members if is_running(member) and (start := member["start"])}
    ordered = last.get("start")
    if ordered and any(is_seated(member, ordered) and not has_joined(member, ordered) for member in view.members):
        running[ordered["name"]] = ordered
    if not running:
        return _next_order(settings, view, idle_seconds)
    causes = {name: _cause(settings, view, start, is_ordered=start is ordered) for name, start in running.items()}
    order = Order(stop={name: cause["message"] for name, cause in causes.items() if cause["kind"] not in _HARMLESS})
    if ordered and ordered["name"] in running.keys() - order["stop"].keys():
        order["start"] = ordered
    offered = _places([member["seat"] for member in view.members])
    order["pause"] = any(offered - _places(start["seats"]) for start in running.values())
    return order


def _next_order(settings: Launch, view: View, idle: float) -> Order:
    if not view.is_settled and idle < settings.silence + 2:
        return Order()
    senior = max(view.members, key=_seniority)
    if (last := senior["start"]) is None:
        is_gathering = not settings.min_processes or settings.host_index or idle < _GATHERING_SECONDS
        least = settings.min_processes or settings.full_count
        lacking = _lacking(settings, view, settings.full_count if is_gathering else least, idle)
        return lacking or Order(start=_first_start(settings, view, least))

    cause = _cause(settings, view, last, is_ordered=False)
    kind, message, count = cause["kind"], cause["message"], count_of(last["seats"])
    start: Start = last | {"is_doubted": False, "news": [message]}
    has_stepped = any(ended["has_stepped"] for ended in _outcomes(view, last))
    if kind == "finished":
        return Order(end=(0, ""))
    if kind == "paused":
        message, start["news"] = "a change of size", []
    elif kind == "superseded":
        if idle < 2 * settings.silence and len(view.members) <= len(last["seats"]):
            return Order(wait=f"{message}; waiting to rejoin them")
    elif kind == "transient" and last["retries"] < _STARTUP_RETRIES:
        start["retries"] += 1
        start["news"] = [message, f"trying again ({start['retries']} of {_STARTUP_RETRIES})"]
    elif _is_short(settings, count) and cause["status"] == 1 and kind in ("died", "failed") and not has_stepped:
        # Once may be chance.
        start["is_doubted"] = not last["is_doubted"]
        if last["is_doubted"]:
            start["least"], message = count + 1, f"the job does not run on {count} process(es): {message}"
            start["news"] = [message]
    elif last["restarts"] < settings.max_restarts:
        start["restarts"] += 1
        start["news"] = [message, f"restarting ({start['restarts']} of {settings.max_restarts})"]
    else:
        return Order(end=(cause["status"], f"the job failed: {message}"))

    if lacking := _lacking(settings, view, start["least"], idle, f"{message}\n"):
        return lacking
    if _is_outnumbered(view, last) and idle < 2 * settings.silence:
        return Order(wait=f"{message}\nwaiting, since this may be the host that is cut off")
    seats = _seats(view, start["least"])
    if count_of(seats) != count:
        start["news"] = [*start["news"], f"going on with {count_of(seats)} of {settings.full_count} processes"]
    past = [name for m in view.members if m["start"] for name in (m["start"]["name"], *m["start"]["ancestors"])]
    start["ancestors"] = list(dict.fromkeys([last["name"], *past]))[:_MOST_ANCESTORS]
    start["account"] = with_loss(senior["account"], message, is_fault=kind not in ("paused", "superseded"))
    start["number"] = 1 + max(m["start"]["number"] for m in view.members if m["start"])
    start["name"], start["seats"], start["coordinator"] = token(), seats, _coordinator(settings, view, seats)
    return Order(start=start)


def _first_start(settings: Launch, view: View, least: int) -> Start:
    seats = _seats(view, least)
    count = count_of(seats)
    return Start(
        job=token(),
        name=token(),
        number=0,
        ancestors=[],
        seats=seats,
        coordinator=_coordinator(settings, view, seats),
        restarts=0,
        retries=0,
        least=least,
        is_doubted=False,
        news=[f"beginning with {count} of {settings.full_count} processes"] * _is_short(settings, count),
        account=view.members[0]["account"],
    )


def _is_short(settings: Launch, count: int) -> bool:
    """A launcher that runs apart counts only its own processes."""
    return count < settings.full_count and not settings.is_apart


def _lacking(settings: Launch, view: View, least: int, idle: float, cause: str = "") -> Order | None:
    if settings.is_apart or count_of(_seats(view, least)) >= least:
        return None
    present = {member["seat"]["index"] for member in view.members}
    absent = ", ".join(map(str, sorted(set(range(settings.hosts)) - present)[:8]))
    if idle > settings.timeouts.startup:
        remedy = "Check that it has started, with the same options, or raise --startup-timeout."
        return Order(
            end=(1, f"the job failed: host {absent} did not come within {settings.timeouts.startup:g} s. {remedy}")
        )
    return Order(wait=f"{cause}waiting for host {absent}: the job needs {least} processes" * (idle > 1))


def _cause(settings: Launch, view: View, start: Start, *, is_ordered: bool) -> Outcome:
    """The one that most likely brought on the others."""
    found = _outcomes(view, start)
    is_finished = bool(found) and all(ended["kind"] == "finished" for ended in found)
    members = {member["seat"]["index"]: member for member in view.members}
    first = 0
    for seat in start["seats"]:
        index, ranks = seat["index"], range(first, first := first + len(seat["places"]))
        host = f"host {index}" + (f" (rank {ranks[0]}{f' to {ranks[-1]}' * (len(ranks) > 1)})" if ranks else "")
        last_word, member = view.lost.get(index), members.get(index)
        if not ranks:
            continue
        if last_word and has_joined(last_word, start) and (said := last_word["outcome"]) and said["kind"] == "left":
            # Its signal may have stopped every rank, with no error.
            if settings.min_processes or not is_finished:
                return outcome("left", f"{host} was told to stop", 1)
        elif (index in view.lost or (member and not is_seated(member, start))) and not is_finished:
            return outcome("lost", f"{host} was lost", 1)
        elif member and is_seated(member, start) and not has_joined(member, start) and not is_ordered:
            found.append(outcome("transient", f"{host} did not start with the others", 1))
    return min(found, key=_innocence, default=outcome("finished", "", 0))


def _innocence(ended: Outcome) -> tuple[bool, ...]:
    """A rank that was killed comes before those that gave up, or that JAX aborted, because of it."""
    kind, was_killed = ended["kind"], ended["is_own"] and ended["status"] not in (1, 128 + signal.SIGABRT)
    return (
        kind == "finished",
        kind == "paused",
        kind != "superseded",
        not was_killed,
        kind != "stalled",
        not ended["is_own"],
    )


def _outcomes(view: View, start: Start) -> list[Outcome]:
    return [ended for member in view.members if has_joined(member, start) and (ended := member["outcome"])]


def _seniority(member: Member) -> tuple[bool, int, int]:
    """After a broken link each side has a history. That of the side which was shut out does not count."""
    start, ended = member["start"], member["outcome"]
    if start is None:
        return False, -1, 0
    return not (ended and ended["kind"] == "superseded"), start["number"], member["account"]["steps"]


def _is_outnumbered(view: View, last: Start) -> bool:
    """Then the other side of a broken link, if there is one, should get the run's folder first."""
    silent = [seat["index"] for seat in last["seats"] if seat["index"] in view.silent]
    ours = [member["seat"]["index"] for member in view.members]
    return bool(silent) and (len(silent), -min(silent)) > (len(ours), -min(ours))


def _seats(view: View, least: int) -> list[Seat]:
    seats = [member["seat"] for member in view.members]
    if count_of(seats) >= least:
        return seats
    return [m["seat"] | {"places": sorted([*m["seat"]["places"], *m["benched"]])} for m in view.members]


def _coordinator(settings: Launch, view: View, seats: list[Seat]) -> str:
    if settings.coordinator and (settings.hosts == 1 or settings.is_apart):
        return settings.coordinator
    member = next(member for member, seat in zip(view.members, seats, strict=True) if seat["places"])
    return wire.format_address(wire.parse_address(member["seat"]["address"])[0], member["port"])


def _places(seats: list[Seat]) -> set[tuple[str, int]]:
    return {(seat["launcher"], place) for seat in seats for place in seat["places"]}
