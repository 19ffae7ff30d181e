"""The instructions that the job's processors have."""

from contextlib import suppress
from functools import cache
from pathlib import Path

import jax

from meshloom import _cluster

_everywhere: set[str] = set()


@cache
def own_flags() -> frozenset[str]:
    """As Linux names them. Elsewhere none are known."""
    with suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text("utf-8").splitlines()
        return frozenset(next((line.partition(":")[2].split() for line in lines if line.startswith("flags")), ()))
    return frozenset()


def share_flags() -> None:
    """Every process calls this once, as it joins the job."""
    _everywhere.update(own_flags().intersection(*_cluster.exchange("the processors", sorted(own_flags()))))


def common_flags() -> frozenset[str]:
    """The same on every process, since programs that differ may put their collectives in different orders."""
    return own_flags() if jax.process_count() == 1 else frozenset(_everywhere)
