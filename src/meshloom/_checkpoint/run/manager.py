"""The checkpoints of one run: saved in the background, pruned, and resumed from."""

import json
import math
import os
import signal
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, Self, SupportsFloat

import jax
import numpy as np
from numpy.typing import DTypeLike

from meshloom._base.counts import checked_count
from meshloom._checkpoint.errors import CheckpointError
from meshloom._checkpoint.format.manifest import Manifest
from meshloom._checkpoint.holders import TreeHolder
from meshloom._checkpoint.io import read
from meshloom._checkpoint.io.parallel import alone, together
from meshloom._checkpoint.io.reuse import Neighbours
from meshloom._checkpoint.io.sources import Source, collect, wants_narrowing
from meshloom._checkpoint.io.store import Folder, Location
from meshloom._checkpoint.io.unmatched import Unmatched
from meshloom._checkpoint.io.write import Save
from meshloom._checkpoint.memory.keeper import SnapshotKeeper, checksum
from meshloom._checkpoint.memory.snapshot import Lineage
from meshloom._checkpoint.run import failures, resumption, runs
from meshloom._checkpoint.run.newest import Saved, Search
from meshloom._checkpoint.run.resumption import Resumption
from meshloom._checkpoint.run.retention import Retention, Summary
from meshloom._checkpoint.run.stopping import StopRequests
from meshloom._checkpoint.run.writer import Writer, open_writer
from meshloom._cluster.recovery import journal


class CheckpointManager:
    """Saves the steps of a run in the background, deletes old ones, and resumes from the newest.

    Use it in a `with` block, whose end waits for the last save. In a job of several processes, all must call `save`,
    `snapshot`, `restore`, `wait` and `stop_requested` in the same order. From the first save or snapshot until the
    block ends or the manager is dropped, no other job may save to the folder. A folder that has steps already must be
    restored from first.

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
        self._base: int | None = None
        """The step on disk that was last saved or restored."""
        self._snapshots = SnapshotKeeper(self._run)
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
        resumed = self._resumed(loop_or_tree)
        base = resumed.base if resumed else None
        save = Save(folder, partial(self._begin, loop_or_tree, resumed, self._dtype), header)
        new = Summary(step, header.loss)
        save.reuse(Neighbours(*together("a run's earlier steps", partial(self._neighbours, new, base))[0]))
        save.copy_to_host()
        self._snapshots.discard(from_step=step + 1)
        journal.note("saved", step)
        self._has_saved, self._resumption, self._base = True, None, step
        resumption.note_save(str(self._run), loop_or_tree)
        failures.watch_exit(os.getpid())
        self._damaged.discard(str(folder))
        # The thread has its own share of the claim, since it may outlive the manager.
        writer = self._writer and self._writer.share()
        arguments = save, str(self._run), step, base, writer, self._retention, self._damaged, self._failures
        self._thread = threading.Thread(target=_finish, args=arguments, name="meshloom-checkpoint")
        self._thread.start()
        self._snapshots.pause_if_asked(self.wait)

    def snapshot(
        self, step: int, loop_or_tree: object, *, position: object = None, extra: object = None, if_due: bool = False
    ) -> bool:
        """Keep the state in memory, from where `restore` takes it if it is newer than any checkpoint.

        Under `meshloom launch` that memory outlives the process, and another host keeps a copy. Training waits only for
        the copy from the devices. Each snapshot replaces the last, and all are freed when the job ends. With no
        launcher, one lasts as long as the manager.

        When a job with `--min-processes` can grow, this and `save` raise `SystemExit` once the state is safe, and the
        launcher starts the script again.

        Args:
            step: The number that `restore` gives back with it.
            loop_or_tree: As for `save`. It is kept exactly, whatever the manager's `dtype`.
            position: As for `save`.
            extra: As for `save`.
            if_due: Whether to take one only if the last is 4 seconds old, so that this can be called at every step.
                The interval grows if training would otherwise wait for over 4% of the time.

        Returns:
            Whether it was taken. If a host has too little memory it is not, and there is a warning.

        Raises:
            CheckpointError: As for `save`.

        Example:
            ```python
            import numpy as np
            import meshloom as ml

            with ml.CheckpointManager("run") as manager:
                manager.save(10, {"w": np.zeros(4)})
                manager.snapshot(12, {"w": np.ones(4)}, position=384)
                saved = manager.restore({"w": np.zeros(4)})
            assert (saved.step, saved.position, saved.state["w"].sum()) == (12, 384, 4)
            ```
        """
        step, resumed = checked_count("step", step, least=0, error=CheckpointError), self._resumed(loop_or_tree)
        header = Manifest([], step, _as_json("position", position), _as_json("extra", extra))

        def lineage() -> Lineage:
            # A save of this same step may have no checksum yet. It is then restored first, which is as good.
            later = self._writer.steps_from(step) if self._writer else []
            return Lineage(base=resumed.base if resumed else self._base, passed=[checksum(self._run, s) for s in later])

        if self._base is not None and self._base > step:
            self.wait()
        if is_taken := self._snapshots.take(
            partial(self._begin, loop_or_tree, resumed, None), header, lineage, if_due=if_due
        ):
            self._snapshots.pause_if_asked(self.wait)
        return is_taken

    def wait(self) -> None:
        """Return once every save so far is complete on the disk or in the store, and every snapshot in memory.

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
        self._snapshots.wait()
        if self._thread is not None:
            self._thread.join()
            self._thread = None
        if self._failures:
            failures.clear(str(self._run))
            raise self._failures.pop()

    def latest(self) -> Saved | None:
        """Describe the checkpoint or snapshot that was saved last, without reading or checking its arrays.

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
        return self._search(alone).newest(lambda saved, *_: saved)

    def restore(self, loop_or_like: object = None, *, step: int | None = None, partial: bool = False) -> Saved | None:
        """Restore the newest undamaged checkpoint or snapshot, with a warning for each newer one that is skipped.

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

        def fill(saved: Saved, source: Any, resumed: Resumption) -> Saved:
            def attempt() -> None:
                nonlocal saved
                state: object = None
                unmatched = Unmatched()
                if isinstance(loop_or_like, TreeHolder):
                    unmatched = loop_or_like.restore(source, partial=partial)
                elif loop_or_like is None:
                    state = read.restore(source)
                else:
                    state, unmatched = read.restore_into(source, loop_or_like, partial=partial, rename=None, grow=False)
                saved = replace(saved, state=state, missing=unmatched.missing, unused=unmatched.unused)

            # Even where each process reads for itself, all must settle on one step.
            together("a run's restore", attempt)
            self._resumption, self._base = resumed, resumed.base
            resumption.note_resumed(str(self._run), resumed)
            journal.note("restored", saved.step)
            return saved

        if step is not None:
            step = checked_count("step", step, least=0, error=CheckpointError)
        return self._search(together).newest(fill, step)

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

    def _resumed(self, loop_or_tree: object) -> Resumption | None:
        return self._resumption or (None if self._has_saved else resumption.find(str(self._run), loop_or_tree))

    def _begin(self, loop_or_tree: object, resumed: Resumption | None, dtype: DTypeLike | None) -> list[Source]:
        sources = collect(loop_or_tree, dtype)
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

    def _search(self, share: Callable[..., list[Any]]) -> Search:
        self.wait()
        return Search(self._run, self._snapshots, share, self._damaged)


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
                prepare, prune = (
                    partial(writer.prepare_commit, step, base),
                    partial(writer.prune, step, retention, damaged),
                )
                save.finish(writer.claim.check, prepare, prune)
        failures.clear(run)
    except Exception as error:
        failed.append(CheckpointError(f"saving step {step} failed: {error}"))
        failed[-1].__cause__ = error
        # Without its cause, whose frames would keep the copy alive.
        failures.note(run, CheckpointError(str(failed[-1])))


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
