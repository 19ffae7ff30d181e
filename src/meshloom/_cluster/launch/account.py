"""Where a job's time went, from one start to the next, and the summary of it."""

import copy
import time
from typing import TypedDict

from meshloom._cluster.recovery.journal import Journal

_MOST_MARKS = 32


class Loss(TypedDict):
    cause: str
    is_fault: bool
    steps: int
    seconds: float


class Account(TypedDict):
    began: float
    steps: int
    """Those that the present state comes from."""
    seconds: float
    """What they took."""
    until: float
    """The time up to which all is accounted for."""
    marks: dict[str, list[tuple[int, int, float]]]
    """For the last saves and snapshots, the number that the script gave each, and `steps` and `seconds` there."""
    losses: list[Loss]
    settled: int
    """How many of those were followed by a step."""
    slow: dict[str, str]


def new_account() -> Account:
    now = time.time()
    return Account(began=now, steps=0, seconds=0, until=now, marks={}, losses=[], settled=0, slow={})


def with_loss(account: Account, cause: str, *, is_fault: bool) -> Account:
    return account | {"losses": [*account["losses"], Loss(cause=cause, is_fault=is_fault, steps=0, seconds=0)]}


def after(account: Account, journal: Journal) -> Account:
    """With a start that has just ended."""
    account = copy.deepcopy(account)
    unsettled, resumed = account["losses"][account["settled"] :], journal.first or time.time()
    if unsettled:
        unsettled[-1]["seconds"] += max(resumed - account["until"], 0)
    account["until"] = journal.last or resumed
    if not journal.steps:
        return account
    restored = [value for kind, value, steps, _ in journal.events if kind == "restored" and not steps]
    marks = [mark for marks in account["marks"].values() for mark in marks if [mark[0]] == restored[-1:]]
    _, steps, seconds = marks[-1] if marks else (0, 0, 0.0)
    if unsettled:
        unsettled[0]["steps"] += max(account["steps"] - steps, 0)
        unsettled[0]["seconds"] += max(account["seconds"] - seconds, 0)
    for kind, value, steps_before, seconds_before in journal.events:
        if kind in ("saved", "snapshot"):
            mark = value, steps + steps_before, seconds + seconds_before
            account["marks"][kind] = [*account["marks"].get(kind, []), mark][-_MOST_MARKS:]
        elif kind == "slow":
            account["slow"] = {k: v for k, v in (account["slow"] | {value[0]: value[1]}).items() if v}
    account["steps"], account["seconds"] = steps + journal.steps, seconds + journal.last - journal.first
    account["settled"] = len(account["losses"])
    return account


def summary(account: Account) -> list[str]:
    total = max(time.time() - account["began"], account["seconds"], 1e-9)
    faults = _counted(sum(loss["is_fault"] for loss in account["losses"]), "fault")
    return [
        f"summary: {account['seconds'] / total:.0%} of {total:,.0f} s went to training, with {faults}",
        *(
            f"  {loss['cause'].splitlines()[0]}: lost {_counted(loss['steps'], 'step')} and {loss['seconds']:,.1f} s"
            for loss in account["losses"]
        ),
        *(f"  {sentence}" for sentence in account["slow"].values()),
    ]


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
