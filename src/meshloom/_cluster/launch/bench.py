"""The places of this host that keep failing, as one with a broken GPU does. A job that may shrink leaves them out."""

import time

from meshloom._cluster.launch.settings import Launch

# A failure this soon after the last is no chance. It is also the first time out, which doubles with each.
_SECONDS = 60.0


class Bench:
    def __init__(self, settings: Launch) -> None:
        self._settings = settings
        self._suspect: int | None = None
        self._until: dict[int, float] = {}
        self._times: dict[int, int] = {}

    def offered(self) -> list[int]:
        return [place for place in range(self._settings.processes) if self._until.get(place, 0) <= time.monotonic()]

    def note(self, place: int | None, seconds: float) -> None:
        """A start has ended after so many seconds, by the fault of this place or of none here."""
        if place is None or not self._settings.min_processes:
            return
        if seconds >= _SECONDS:
            self._times.pop(place, None)
        elif place == self._suspect or place in self._times:
            self._until[place] = time.monotonic() + _SECONDS * 2 ** self._times.get(place, 0)
            self._times[place] = self._times.get(place, 0) + 1
        self._suspect = place
