"""What a launcher tells its ranks about this start of the job."""

import json
import os
from dataclasses import dataclass
from functools import lru_cache

from meshloom._cluster import environment


@dataclass(frozen=True)
class Attempt:
    job: str
    name: str
    number: int
    ancestors: list[str]
    """The attempts that one of its hosts has left, and that therefore can agree on nothing more."""
    can_restart: bool
    full_count: int
    """The processes of the job when it has all its hosts."""
    first_rank: int
    """The lowest on this host."""
    own_count: int
    """The processes on this host."""
    shelf: str
    """The address of this host's launcher, for its own ranks."""
    host: int
    other_shelves: list[tuple[int, str]]
    """The index and the address of each other host's."""
    copy_to: int | None
    """The host that keeps a copy of this one's snapshots."""

    @property
    def is_first_here(self) -> bool:
        return environment.whole_number(environment.RANK) == self.first_rank


def current_attempt() -> Attempt | None:
    """None with no launcher, in a rank's child, and on several hosts whose launchers never restart."""
    text = os.environ.get(environment.ATTEMPT)
    return _parsed(text) if text and environment.is_member() else None


def can_restart() -> bool:
    return (attempt := current_attempt()) is not None and attempt.can_restart


@lru_cache(maxsize=1)
def _parsed(text: str) -> Attempt:
    return Attempt(**json.loads(text))
