"""A count of steps on standard error."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

Show = Callable[[int, str, bool], None]
"""From the steps done and some figures. They go on a terminal's bar, and if the last is true on a line too."""


def in_terminal(console: Any) -> bool:
    return console.is_terminal and not console.is_dumb_terminal


@contextmanager
def step_bar(console: Any, total: int | None, done: int = 0) -> Iterator[Show]:
    # Here, since most runs show nothing and the import takes a while.
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    def show(step: int, figures: str, as_line: bool) -> None:
        bar.update(task, completed=step, description=figures)
        if as_line:
            line = f"step {step}{f'/{total}' if total else ''}  {figures}"
            console.print(line, soft_wrap=True, markup=False, highlight=False, emoji=False)

    figures = TextColumn("{task.description}", markup=False)
    columns = "step", MofNCompleteColumn(), BarColumn(), figures, TimeRemainingColumn()
    # What a callback prints goes above the bar, unless it is bound for a file.
    with Progress(
        *columns, console=console, redirect_stdout=sys.stdout.isatty(), disable=not in_terminal(console)
    ) as bar:
        task = bar.add_task("compiling", total=total, completed=done)
        yield show
