"""Find the newest state of a run that is whole, on disk or in memory."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax

from meshloom._base.text import some_text
from meshloom._checkpoint.errors import CheckpointError, DamagedError, bulleted
from meshloom._checkpoint.format import manifest
from meshloom._checkpoint.io.parallel import together
from meshloom._checkpoint.io.store import Folder
from meshloom._checkpoint.memory.contents import Located
from meshloom._checkpoint.memory.keeper import SnapshotKeeper, checksum
from meshloom._checkpoint.run import runs
from meshloom._checkpoint.run.foreign import refuse_foreign
from meshloom._checkpoint.run.history import History
from meshloom._checkpoint.run.resumption import Resumption


@dataclass(frozen=True)
class Saved:
    """One checkpoint or snapshot of a run, as `CheckpointManager.restore` and `CheckpointManager.latest` return it.

    Attributes:
        step: The step that it was saved as.
        position: The `position` that was saved with it, as JSON gives it back.
        extra: The `extra` that was saved with it, as JSON gives it back.
        path: The checkpoint's own folder, which `meshloom.restore` can read. It is None for a snapshot.
        state: The restored tree. It is None from `latest`, and from a `restore` that filled a loop.
        loss: The `loss` that was saved with it, if that was finite.
        missing: After a partial restore, the paths that only the state has. They keep their values.
        unused: After a partial restore, the paths that only the checkpoint has.

    Example:
        ```python
        import meshloom as ml

        with ml.CheckpointManager("run") as manager:
            manager.save(3, {"count": 5}, extra={"seed": 0})
            saved = manager.restore({"count": 0})
        assert (saved.step, saved.extra, saved.state) == (3, {"seed": 0}, {"count": 5})
        ```
    """

    step: int
    position: Any
    extra: Any
    path: str | None
    state: Any = None
    loss: float | None = None
    missing: tuple[str, ...] = ()
    unused: tuple[str, ...] = ()


Use = Callable[[Saved, Any, Resumption], Saved]
"""It is given what to read from as well, and raises `DamagedError` to be given an older state."""


@dataclass(frozen=True)
class Search:
    run: Folder
    snapshots: SnapshotKeeper
    share: Callable[..., list[Any]]
    """`together`, or `alone` for a look that changes nothing."""
    damaged: set[str]
    """The folders that turn out to be so are added."""

    def newest(self, use: Use, only: int | None = None) -> Saved | None:
        order: list[int | Located] = self.share("a run's steps", self._order)[0]
        steps, problems = [step for step in order if isinstance(step, int)], []
        if only is not None and only not in steps:
            kept = some_text(list(map(str, sorted(steps, reverse=True))), 20) if steps else "none"
            raise CheckpointError(f"{self.run} has no step {only}. The steps that it keeps are: {kept}.")
        for step in order if only is None else [only]:
            if not isinstance(step, int):
                if saved := self._from_memory(step, use, frozenset(steps)):
                    return saved
                continue
            folder = runs.step_folder(self.run, step)
            try:
                header = self.share("a run's manifest", partial(_header, folder, step))[0]
                if isinstance(header, dict):
                    return use(Saved(step, **header, path=str(folder)), str(folder), Resumption(step, frozenset(steps)))
                if only is not None:
                    raise CheckpointError(f"cannot go back to {folder}: {header}")
                runs.warn_skipped(folder, header)
            except DamagedError as error:
                self.damaged.add(str(folder))
                if only is not None:
                    raise
                problems.append(str(error))
                runs.warn_skipped(folder, error)
        if problems:
            raise DamagedError(
                f"no checkpoint in {self.run} is whole; move it away to start afresh:{bulleted(problems)}"
            )
        self.share("a run's other files", self._check_is_new)
        return None

    def _order(self) -> list[int | Located]:
        """The steps on disk and the snapshots, newest first."""
        if self.share is together and jax.process_index():
            return []
        history = History.read(self.run)
        order: list[int | Located] = list(steps := history.newest_first())
        if not steps:
            runs.check_can_hold_steps(self.run)
        for located in reversed(self.snapshots.located()):
            record = located["record"]
            later = [s for s in steps if s >= record["step"] and s not in history.left]
            newer = [step for step in later if checksum(self.run, step) not in record["passed"]]
            order.insert(max((order.index(step) + 1 for step in newer), default=0), located)
        return order

    def _from_memory(self, located: Located, use: Use, steps: frozenset[int]) -> Saved | None:
        record = located["record"]
        try:
            contents = self.snapshots.open(located)
            saved = Saved(record["step"], contents.manifest.position, contents.manifest.extra["extra"], None)
            saved = use(saved, contents, Resumption(contents.manifest.extra["base"], steps))
        except DamagedError as error:
            runs.warn_skipped(f"of step {record['step']} in memory", error)
            if self.share is together:
                self.snapshots.discard(from_step=record["step"])
            return None
        if self.share is together:  # The fault may have come before every host had noted that it was whole.
            self.snapshots.commit(record)
        return saved

    def _check_is_new(self) -> None:
        runs.refuse_renamed(self.run)
        refuse_foreign(self.run)


def _header(folder: Folder, step: int) -> dict[str, Any] | str:
    """What was saved beside the arrays, or the reason that this step was never committed."""
    if not folder.has(manifest.NAME):
        return f"it has no {manifest.NAME}, as when a save is interrupted"
    saved = manifest.load(folder)
    if saved.step != step:
        return f"it was not saved as step {step} of a run"
    runs.check_shared(folder, saved.arrays)
    return {"position": saved.position, "extra": saved.extra, "loss": saved.loss}
