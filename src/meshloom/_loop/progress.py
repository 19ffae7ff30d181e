"""Show how far `Loop.run` has come, on standard error."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import jax.numpy as jnp

from meshloom._base.paths import flatten_with_paths
from meshloom._base.progress import in_terminal, step_bar
from meshloom._base.text import printable
from meshloom._feeds.batches import PyTree
from meshloom._loop.metrics import Metrics

_METRICS_SHOWN = 4
_SECONDS_BETWEEN_LINES = 10.0


@contextmanager
def showing_progress(metrics: Metrics, total: int | None) -> Iterator[Callable[[], None]]:
    """Yields a function that brings the display up to date. A terminal gets a bar; a log or a notebook, lines."""
    from rich.console import Console

    console, shown = Console(stderr=True, force_jupyter=False), 0
    started = next_line = time.monotonic()

    def update(at_end: bool = False) -> None:
        nonlocal next_line, shown
        now = time.monotonic()
        if metrics.steps != shown and (in_terminal(console) or at_end or now >= next_line):
            shown, next_line = metrics.steps, now + _SECONDS_BETWEEN_LINES
            figures = [*_scalars(metrics.last_finished()), f"{shown / max(now - started, 1e-6):,.1f} steps/s"]
            show(shown, "  ".join(figures), not in_terminal(console))

    with step_bar(console, total) as show:
        try:
            yield update
        finally:
            update(at_end=True)


def _scalars(rows: PyTree) -> list[str]:
    """The last step's first few."""
    paths, columns, _ = flatten_with_paths(rows)
    numbers = [
        f"{printable(path)} {float(column[-1]):.4g}".lstrip()
        for path, column in zip(paths, columns, strict=True)
        if column.ndim == 1
        and (jnp.issubdtype(column.dtype, jnp.floating) or jnp.issubdtype(column.dtype, jnp.integer))
    ]
    return numbers[:_METRICS_SHOWN]
