"""The checkpoints of one run: saved in the background, pruned, and resumed from."""

import json
import math
import os
import signal
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self, SupportsFloat

import jax
import numpy as np
from numpy.typing import DTypeLike

from meshloom._base.counts import checked_count
from meshloom._base.text import some_text
from meshloom._checkpoint.errors import CheckpointError, DamagedError, bulleted
from meshloom._checkpoint.format import manifest
from meshloom._checkpoint.format.manifest import Manifest
from meshloom._checkpoint.holders import TreeHolder
from meshloom._checkpoint.io import read
from meshloom._checkpoint.io.parallel import alone, together
from meshloom._checkpoint.io.reuse import Neighbours
from meshloom._checkpoint.io.sources import Source, collect, wants_narrowing
from meshloom._checkpoint.io.store import Folder, Location
from meshloom._checkpoint.io.write import Save
from meshloom._checkpoint.run import failures, resumption, runs
from meshloom._checkpoint.run.foreign import refuse_foreign
from meshloom._checkpoint.run.history import History
from meshloom._checkpoint.run.resumption import Resumption
from meshloom._checkpoint.run.retention import Retention, Summary
from meshloom._checkpoint.run.stopping import StopRequests
from meshloom._checkpoint.run.writer import Writer, open_writer


@dataclass(frozen=True)
class Saved:
    """One checkpoint of a run, as `CheckpointManager.restore` and `CheckpointManager.latest` return it.

    Attributes:
        step: The step that it was saved as.
        position: The `position` that was saved with it, as JSON gives it back.
        extra: The `extra` that was saved with it, as JSON gives it back.
        path: The checkpoint's own folder, which `meshloom.restore` can read.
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
    path: str
    state: Any = None
    loss: float | None = None
    missing: tuple[str, ...] = ()
    unused: tuple[str, ...] = ()


class CheckpointManager:
    """Saves the steps of a run in the background, deletes old ones, and resumes from the newest.

    Use it in a `with` block, whose end waits for the last save. In a job of several processes, all must call `save`,
    `restore`, `wait` and `stop_requested` in the same order. From the first save until the block ends or the manager
    is dropped, no other job may save to the folder. A folder that has steps already must be restored from first.

    Args:
        folder: The run's folder. It is local, or starts with `s3://` or `gs://`. Each step gets a subfolder.
        keep: How many of the newest steps to keep. None keeps all. The last step before a NaN is kept as well.
        keep_every: Also keep each step whose number is a multiple of this.
        keep_best: Also keep this many steps with the lowest `loss`, of those that `save` was given one for.
        dtype: `"bfloat16"` stores the float32 leaves in half the space, rounded.

    Raises:
        CheckpointError: A count is out of range, `dtype` is another type, or `folder` is another kind of URL.

    Example:
        ```python
        import numpy as np
        import meshloom as ml

        loop = ml.Loop(lambda total, batch: (total + batch.sum(), {}), np.float32(0))
        with ml.CheckpointManager("run", keep=2) as manager:
            saved = manager.restore(loop)  # None in a new run
            for done in range(saved.step if saved else 0, 4):
                loop.step(np.ones(8, np.float32))
                manager.save(done + 1, loop)
        ```
    """

    def __init__(
        self,
        folder: Location,
        *,
        keep: int | None = 3,
        keep_every: int | None = None,
        keep_best: int = 1,
        dtype: DTypeLike | None = None,
    ) -> None:
        if keep is not None and checked_count("keep", keep, least=0, error=CheckpointError) < 1:
            raise CheckpointError("keep must be at least 1, or None to keep every checkpoint")
        wants_narrowing(dtype)
        self._run = Folder(folder)
        every = None if keep_every is None else checked_count("keep_every", keep_every, error=CheckpointError)
        self._retention = Retention(keep, every, checked_count("keep_best", keep_best, least=0, error=CheckpointError))
        self._resumption: Resumption | None = None
        """Of this manager's last restore, until it next saves."""
        self._has_saved = False
        self._dtype = dtype
        self._damaged: set[str] = set()
        self._thread: threading.Thread | None = None
        self._writer: Writer | None = None
        """On the first process, once it has saved."""
        self._claims = ExitStack()
        self._stops = StopRequests()
        self._entered = False
        self._failures: list[Exception] = []
        weakref.finalize(self, self._claims.close)

    def save(
        self,
        step: int,
        loop_or_tree: object,
        *,
        position: object = None,
        extra: object = None,
        loss: SupportsFloat | None = None,
    ) -> None:
        """Copy the state to the host and return, leaving a thread to write it.

        It first waits for the previous save. Large leaves that have not changed since they were saved to this run, or
        restored from it, are written only twice in all.

        Args:
            step: The number to save it under. It becomes the newest, whatever its number, and replaces a step of the
                same number.
            loop_or_tree: A `Loop`, or a pytree of arrays, variables and numbers.
            position: The place in the data, such as an `Infeed`'s `position`. It is anything that JSON can hold.
            extra: Anything else that JSON can hold, such as the run's settings.
            loss: What `keep_best` ranks this step by, such as its held-out loss. Negate a score that should be high.

        Raises:
            CheckpointError: The previous save failed, a value cannot be saved, another job is saving to the folder,
                or the folder holds a run that was not resumed.

        Example:
            ```python
            import numpy as np
            import meshloom as ml

            with ml.CheckpointManager("run") as manager:
                manager.save(10, {"w": np.ones(4)}, position=320, extra={"seed": 0})
            ```
        """
        self.wait()
        step = checked_count("step", step, least=0, error=CheckpointError)
        header = Manifest([], step, _as_json("position", position), _as_json("extra", extra), _as_loss(loss))
        folder = runs.step_folder(self._run, step)
        resumed = self._resumption or (None if self._has_saved else resumption.find(str(self._run), loop_or_tree))
        base = resumed.base if resumed else None
        save = Save(folder, partial(self._begin, loop_or_tree, resumed), header)
        new = Summary(step, header.loss)
        save.reuse(Neighbours(*together("a run's earlier steps", partial(self._neighbours, new, base))[0]))
        save.snapshot()
        self._has_saved, self._resumption = True, None
        resumption.note_save(str(self._run), loop_or_tree)
        failures.watch_exit(os.getpid())
        self._damaged.discard(str(folder))
        # The thread has its own share of the claim, since it may outlive the manager.
        writer = self._writer and self._writer.share()
        arguments = save, str(self._run), step, base, writer, self._retention, self._damaged, self._failures
        self._thread = threading.Thread(target=_finish, args=arguments, name="meshloom-checkpoint")
        self._thread.start()

    def wait(self) -> None:
        """Return once every save so far is complete on the disk or in the store.

        Raises:
            CheckpointError: The last save failed. Earlier checkpoints are untouched.

        Example:
            ```python
            import numpy as np
            import meshloom as ml

            manager = ml.CheckpointManager("run")
            manager.save(10, {"w": np.ones(4)})
            manager.wait()
            assert ml.restore("run/step-00000010")["w"].sum() == 4
            ```
        """
        if self._thread is not None:
            self._thread.join()
            self._thread = None
        if self._failures:
            failures.clear(str(self._run))
            raise self._failures.pop()

    def latest(self) -> Saved | None:
        """Describe the checkpoint that was saved last, without reading or checking its arrays.

        Returns:
            A record with its `step`, `position`, `extra` and `path`, or None if no save was ever completed.

        Raises:
            CheckpointError: Every manifest is damaged, or the folder holds another library's checkpoints.

        Example:
            ```python
            import numpy as np
            import meshloom as ml

            with ml.CheckpointManager("run") as manager:
                manager.save(10, {"w": np.ones(4)}, position=320)
                assert manager.latest().position == 320
            ```
        """
        return self._newest(alone, lambda saved, _: saved)

    def restore(self, loop_or_like: object = None, *, step: int | None = None, partial: bool = False) -> Saved | None:
        """Restore the newest undamaged checkpoint, with a warning for each newer one that is skipped.

        Args:
            loop_or_like: A `Loop` to fill; or a pytree or None, as the `like` of `meshloom.restore`.
            step: A kept step to go back to, in place of the newest. The next save goes on from it, and the steps that
                came after it are then the first to be pruned.
            partial: Whether to allow leaves that only the checkpoint has, or only the state. The latter keep their
                values. Both are shown, and returned as `unused` and `missing`.

        Returns:
            A record with the checkpoint's `step`, `position`, `extra` and `path`, and, unless a loop was filled, the
            restored tree as `state`. None if no save was ever completed.

        Raises:
            CheckpointError: Every checkpoint is damaged, the newest does not fit the state, `step` is not kept or
                is damaged, or the folder holds another library's checkpoints.

        Example:
            ```python
            import numpy as np
            import meshloom as ml

            with ml.CheckpointManager("run") as manager:
                manager.save(10, {"w": np.ones(4)})
                saved = manager.restore({"w": np.zeros(4)})
            assert (saved.step, saved.state["w"].sum()) == (10, 4)
            ```
        """

        def fill(saved: Saved, seen: frozenset[int]) -> Saved:
            def attempt() -> None:
                nonlocal saved
                if isinstance(loop_or_like, TreeHolder):
                    unmatched = loop_or_like.restore(saved.path, partial=partial)
                else:
                    state, unmatched = read.restore(saved.path, loop_or_like, partial=partial, report=True)
                    saved = replace(saved, state=state)
                saved = replace(saved, missing=unmatched.missing, unused=unmatched.unused)

            # Even where each process reads for itself, all must settle on one step.
            together("a run's restore", attempt)
            self._resumption = Resumption(saved.step, seen)
            resumption.note_restore(saved.path, seen)
            return saved

        if step is not None:
            step = checked_count("step", step, least=0, error=CheckpointError)
        return self._newest(together, fill, step)

    def stop_requested(self) -> signal.Signals | None:
        """Ask whether any process has been told to stop, so that the job can save before it is preempted.

        From the first call until the `with` block ends, SIGTERM and SIGINT only change this answer. Another Ctrl-C, a
        second or more later, interrupts as usual.

        Returns:
            The signal that any process has had, or None. Every process gets the same answer.

        Raises:
            CheckpointError: The call is not inside the manager's `with` block.

        Example:
            ```python
            import numpy as np
            import meshloom as ml

            loop = ml.Loop(lambda total, batch: (total + batch.sum(), {}), np.float32(0))
            with ml.CheckpointManager("run") as manager:
                while loop.steps < 20 and not manager.stop_requested():
                    loop.step(np.ones(8, np.float32))
                manager.save(loop.steps, loop)
            ```
        """
        if not self._entered:
            raise CheckpointError(
                "stop_requested catches signals until the manager's `with` block ends, so call it inside one: "
                "`with ml.CheckpointManager(folder) as manager:`"
            )
        return self._stops.stop_requested()

    def __enter__(self) -> Self:
        self._entered = True
        return self

    def __exit__(self, *exception: object) -> None:
        with self._stops, self._claims:
            self._entered, self._writer = False, None
            self.wait()

    def _begin(self, loop_or_tree: object, resumed: Resumption | None) -> list[Source]:
        sources = collect(loop_or_tree, self._dtype)
        if jax.process_index() == 0:
            if self._writer is None or not self._writer.claim.is_held():
                if self._writer is not None:
                    self._writer.claim.check()
                self._claims.close()
                self._writer = self._claims.enter_context(open_writer(self._run))
            if not self._has_saved:
                try:
                    self._writer.check_resumed(resumed)
                except CheckpointError:
                    self._writer = None
                    self._claims.close()
                    raise
        return sources

    def _neighbours(self, new: Summary, base: int | None) -> Neighbours | None:
        return self._writer.neighbours(new, base, self._retention, self._damaged) if self._writer else None

    def _steps(self) -> list[int]:
        steps = History.read(self._run).newest_first()
        if not steps:
            runs.check_can_hold_steps(self._run)
        return steps

    def _newest(
        self, share: Callable[..., list[Any]], use: Callable[[Saved, frozenset[int]], Saved], only: int | None = None
    ) -> Saved | None:
        self.wait()
        steps, problems = share("a run's steps", self._steps)[0], []
        if only is not None and only not in steps:
            kept = some_text(list(map(str, sorted(steps, reverse=True))), 20) if steps else "none"
            raise CheckpointError(f"{self._run} has no step {only}. The steps that it keeps are: {kept}.")
        for step in steps if only is None else [only]:
            folder = runs.step_folder(self._run, step)
            try:
                header = share("a run's manifest", partial(_header, folder, step))[0]
                if isinstance(header, dict):
                    return use(Saved(step, **header, path=str(folder)), frozenset(steps))
                if only is not None:
                    raise CheckpointError(f"cannot go back to {folder}: {header}")
                runs.warn_skipped(folder, header)
            except DamagedError as error:
                self._damaged.add(str(folder))
                if only is not None:
                    raise
                problems.append(str(error))
                runs.warn_skipped(folder, error)
        if problems:
            raise DamagedError(
                f"no checkpoint in {self._run} is whole; move it away to start afresh:{bulleted(problems)}"
            )
        share("a run's other files", partial(_check_is_new, self._run))
        return None


def _check_is_new(run: Folder) -> None:
    runs.refuse_renamed(run)
    refuse_foreign(run)


def _finish(
    save: Save,
    run: str,
    step: int,
    base: int | None,
    writer: Writer | None,
    retention: Retention,
    damaged: set[str],
    failed: list[Exception],
) -> None:
    try:
        if writer is None:
            save.finish()
        else:
            with writer, writer.saving():
                save.finish(partial(writer.prepare_commit, step, base), partial(writer.prune, step, retention, damaged))
        failures.clear(run)
    except Exception as error:
        failed.append(CheckpointError(f"saving step {step} failed: {error}"))
        failed[-1].__cause__ = error
        # Without its cause, whose frames would keep the snapshot alive.
        failures.note(run, CheckpointError(str(failed[-1])))


def _header(folder: Folder, step: int) -> dict[str, Any] | str:
    """What was saved beside the arrays, or the reason that this step was never committed."""
    if not folder.has(manifest.NAME):
        return f"it has no {manifest.NAME}, as when a save is interrupted"
    saved = manifest.load(folder)
    if saved.step != step:
        return f"it was not saved as step {step} of a run"
    runs.check_shared(folder, saved.arrays)
    return {"position": saved.position, "extra": saved.extra, "loss": saved.loss}


def _as_json(name: str, value: Any) -> Any:
    """A copy, as it will be read back."""

    def plain(item: Any) -> Any:
        if isinstance(item, np.generic | np.ndarray | jax.Array):
            return item.tolist()
        raise TypeError(f"it holds a {type(item).__name__}")

    try:
        return json.loads(json.dumps(value, default=plain, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise CheckpointError(f"{name} must be something that JSON holds: {error}") from None


def _as_loss(loss: SupportsFloat | None) -> float | None:
    """One that is not finite is never the best."""
    if loss is None:
        return None
    if not hasattr(loss, "__float__") or np.ndim(loss):  # type: ignore[arg-type]
        raise CheckpointError(f"loss must be one number, not {loss!r}")
    return float(loss) if math.isfinite(loss) else None
