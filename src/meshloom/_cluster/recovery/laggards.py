"""Which rank is steadily slower than the rest.

All ranks end a step together, so their times say nothing. One that is slow on its host comes last to each exchange.
One whose device is slow is waited for inside the step, unseen, so each also times a fixed piece of arithmetic.
"""

import statistics
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from meshloom._base.host import is_host
from meshloom._cluster.recovery import journal

_WINDOW_SECONDS = 0.5
_LEAST_LOOKS, _MOST_LOOKS, _STEADY = 8, 100, 0.8
_LATE_SHARE, _SLOW_RATIO = 0.1, 1.25


class _Votes:
    """Each look blames one rank by some amount, or none."""

    def __init__(self, kind: str, sentence: str) -> None:
        self._kind, self._sentence = kind, sentence
        self._looks: deque[tuple[int | None, float]] = deque(maxlen=_MOST_LOOKS)
        self._verdict: str | None = None

    def add(self, rank: int | None, amount: float) -> None:
        self._looks.append((rank, amount))
        blamed, count = Counter(rank for rank, _ in self._looks).most_common(1)[0]
        verdict = None
        if blamed is not None and count >= max(_LEAST_LOOKS, _STEADY * len(self._looks)):
            typical = statistics.median(amount for rank, amount in self._looks if rank == blamed)
            verdict = f"rank {blamed} is steadily slower than the rest: {self._sentence.format(typical)}"
        if verdict != self._verdict:
            self._verdict = verdict
            journal.note("slow", [self._kind, verdict])


class Lateness:
    """Rank 0's view of who comes last."""

    def __init__(self) -> None:
        self._votes = _Votes("host", "between steps, the others wait for it for {:.0%} of the time")
        self._waited: dict[int, float] = {}
        self._since, self._step = 0.0, 0

    def add(self, arrivals: Sequence[float], step: int) -> None:
        """The times at which the ranks came to one exchange."""
        *_, before, last = sorted(range(len(arrivals)), key=arrivals.__getitem__)
        self._waited[last] = self._waited.get(last, 0) + arrivals[last] - arrivals[before]
        if step != self._step and (seconds := arrivals[last] - self._since) >= _WINDOW_SECONDS:
            rank = max(self._waited, key=self._waited.__getitem__)
            if self._step:
                self._votes.add(
                    rank if self._waited[rank] > _LATE_SHARE * seconds else None, self._waited[rank] / seconds
                )
            self._waited, self._since, self._step = {}, arrivals[last], step


_devices = _Votes("device", "its device takes {:.1f} times as long over the same arithmetic")


def compare_devices(seconds: Sequence[float]) -> None:
    """Of `time_devices`, by rank."""
    rank = max(range(len(seconds)), key=seconds.__getitem__)
    ratio = seconds[rank] / statistics.median([*seconds[:rank], *seconds[rank + 1 :]])
    _devices.add(rank if ratio > _SLOW_RATIO else None, ratio)


def time_devices() -> float:
    """The slowest of this process's, which must be idle. It takes each some milliseconds."""
    import jax

    devices, seconds = jax.local_devices(), []
    for device in devices[:1] if is_host(devices[0]) else devices:
        products, start = _products(device), time.perf_counter()
        products().block_until_ready()
        seconds.append(time.perf_counter() - start)
    return max(seconds)


@cache
def _products(device: Any) -> Callable[[], Any]:
    import jax
    import numpy as np

    from meshloom._cluster.recovery.programs import KeptProgram

    size, count = (256, 32) if is_host(device) else (2048, 64)

    def products(seed: Any) -> Any:
        return jax.lax.fori_loop(0, count, lambda _, x: x @ x, jax.numpy.full((size, size), seed))[0, 0]

    seed = jax.device_put(np.float32(1 / size), device)
    program = KeptProgram(jax.jit(products).lower(seed), [device]).runnable()
    return lambda: program(seed)
