"""What launchers tell each other. All of it is JSON."""

from typing import TypedDict

from meshloom._cluster.launch.account import Account


class Seat(TypedDict):
    """One host's part in a start."""

    index: int
    launcher: str
    address: str
    places: list[int]
    """The local ranks that it runs, which may be none."""


class Start(TypedDict):
    """One attempt at the job, as the leading launcher orders it."""

    job: str
    name: str
    number: int
    ancestors: list[str]
    seats: list[Seat]
    coordinator: str
    restarts: int
    retries: int
    least: int
    """The fewest processes that the job may go on with."""
    is_doubted: bool
    """Whether the last start, of this same size, failed before its first step."""
    news: list[str]
    account: Account


class Outcome(TypedDict):
    """How a start ended on one host."""

    kind: str
    """That of a `Fault`, or "finished", "paused", "superseded", "left" or "lost"."""
    message: str
    status: int
    is_own: bool
    """Whether a rank of this host is at fault."""
    has_stepped: bool


class Order(TypedDict, total=False):
    start: Start
    stop: dict[str, str]
    """By the name of a start, why it must."""
    pause: bool
    wait: str
    end: tuple[int, str]
    """The exit status, and what to say."""


class Member(TypedDict):
    """A launcher's state."""

    seat: Seat
    """With the places that it offers."""
    benched: list[int]
    """The places that keep failing, which are used only if there are too few without them."""
    terms: list[int | None]
    port: int
    """A free one, in case it has rank 0 next."""
    leader: int
    start: Start | None
    """The last that it joined."""
    outcome: Outcome | None
    """None while that runs."""
    account: Account
    order: Order
    """Its own, if it leads."""
    has_ended: bool


def count_of(seats: list[Seat]) -> int:
    return sum(len(seat["places"]) for seat in seats)


def is_running(member: Member) -> bool:
    return member["start"] is not None and member["outcome"] is None


def outcome(kind: str, message: str, status: int, *, is_own: bool = False, has_stepped: bool = False) -> Outcome:
    return Outcome(kind=kind, message=message, status=status, is_own=is_own, has_stepped=has_stepped)


def is_seated(member: Member, start: Start) -> bool:
    return any(seat["launcher"] == member["seat"]["launcher"] and seat["places"] for seat in start["seats"])


def has_joined(member: Member, start: Start) -> bool:
    return member["start"] is not None and member["start"]["name"] == start["name"]
