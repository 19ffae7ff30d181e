"""What a run shows while it goes, on standard error."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console

from meshloom._base.progress import in_terminal, step_bar
from meshloom._base.text import printable


class Display:
    """Only the leading process shows anything."""

    def __init__(self, *, leader: bool) -> None:
        self._console = Console(stderr=True, quiet=not leader, markup=False, highlight=False, emoji=False)

    def say(self, message: str) -> None:
        self._console.print(printable(message, keep="\n"), soft_wrap=True)

    @contextmanager
    def warnings_as_notes(self) -> Iterator[None]:
        """Show the library's warnings without a file name and a line of our source."""
        with warnings.catch_warnings():
            warnings.simplefilter("module", RuntimeWarning)
            warnings.showwarning = lambda message, *where: self.say(f"warning: {message}")
            yield

    @contextmanager
    def progress(self, done: int, steps: int) -> Iterator[Callable[[dict[str, Any], float], None]]:
        """Yields a function of a step's metrics and the scored tokens a second. A log gets lines, not a bar."""
        with step_bar(self._console, steps, done) as show:
            shown = -1

            def update(row: dict[str, Any], speed: float) -> None:
                nonlocal shown
                step, main = row["step"], "reward" if "reward" in row else "loss"
                figures = f"{main} {row[main]:.3f}  {speed:,.0f} tokens/s"
                if is_scored := f"held_out_{main}" in row:
                    figures += f"  held out {row[f'held_out_{main}']:.3f}"
                as_line = is_scored or (not in_terminal(self._console) and 10 * step // steps > shown)
                shown = 10 * step // steps if as_line else shown
                show(step, figures, as_line)

            yield update
