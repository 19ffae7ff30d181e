"""The order in which a run's steps were saved. It is that of their numbers, except where the run has gone back."""

from collections.abc import Collection
from dataclasses import dataclass, field

from meshloom._checkpoint.io.store import Folder

PREFIX = "step-"
LEFT = "left-behind.txt"
_NOTE = "The run went on from another step. The number counts how often it has done so."


@dataclass
class History:
    run: Folder
    steps: set[int] = field(default_factory=set)
    """Those that have a folder, whole or not."""
    left: dict[int, int] = field(default_factory=dict)
    """For each step that the run has left behind, at which of its turns."""

    @classmethod
    def read(cls, run: Folder) -> "History":
        if run.remote:
            files = set(run.files(PREFIX))
            names = {file.partition("/")[0] for file in files if "/" in file}
        else:
            names = set(run.subfolders(PREFIX))
        history = cls(run, {step for name in names if (step := step_named(name)) is not None})
        for step in history.steps:
            file = f"{name_of(step)}/{LEFT}"
            if (not run.remote or file in files) and (note := run.read_small(file)) is not None:
                turn = note.partition(b"\n")[0][:9]
                history.left[step] = int(turn) if turn.isdigit() else 0
        return history

    def newest_first(self) -> list[int]:
        """The steps that were left behind come last: even an older step is a better place to resume from."""
        return sorted(self.steps, key=lambda step: (step not in self.left, self.left.get(step, 0), step), reverse=True)

    def passed_over(self, step: int, base: int | None) -> list[int]:
        """The steps that a run leaves behind by saving `step`, having been restored from `base`."""
        order = self.newest_first()
        later = order[: order.index(base)] if base in order else []
        return [other for other in order if other not in (step, *self.left) and (other > step or other in later)]

    def leave_behind(self, steps: Collection[int]) -> None:
        turn = max(self.left.values(), default=0) + 1
        for step in steps:
            self.run.write(f"{name_of(step)}/{LEFT}", f"{turn}\n{_NOTE}\n".encode())
            self.left[step] = turn

    def take_up(self, step: int) -> None:
        self.steps.add(step)
        if self.left.pop(step, None) is not None:
            self.run.delete_file(f"{name_of(step)}/{LEFT}")

    def forget(self, step: int) -> None:
        self.steps.discard(step)
        self.left.pop(step, None)


def name_of(step: int) -> str:
    return f"{PREFIX}{step:08d}"


def step_named(name: str) -> int | None:
    digits = name.removeprefix(PREFIX)
    return int(digits) if digits.isascii() and digits.isdigit() and name == name_of(int(digits)) else None
