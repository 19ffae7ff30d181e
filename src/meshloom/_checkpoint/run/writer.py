"""The one writer of a run's folder, which adds its steps and prunes them."""

import os
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Self

from meshloom._checkpoint.errors import CheckpointError, DamagedError
from meshloom._checkpoint.format import manifest
from meshloom._checkpoint.io.claim import Claim
from meshloom._checkpoint.io.reuse import Neighbours
from meshloom._checkpoint.io.store import Folder
from meshloom._checkpoint.run import runs
from meshloom._checkpoint.run.history import LEFT, History
from meshloom._checkpoint.run.resumption import Resumption
from meshloom._checkpoint.run.retention import Retention, Summary

# By process too, since a forked child inherits this.
_open: dict[tuple[int, str], "Writer"] = {}
# Reentrant, since the collector may close a writer at any point.
_lock = threading.RLock()


def open_writer(run: Folder) -> "Writer":
    """Claim the folder, or join this process's claim to it. Close the result, or use it as a context manager."""
    key = os.getpid(), str(run)
    with _lock:
        writer = _open.get(key)
        if writer is not None:
            writer.share()
    if writer is not None:
        if writer.claim.is_held():
            return writer
        writer.close()
    writer = _open[key] = Writer(run)
    return writer


class Writer:
    """As nobody else adds steps, it remembers them, and a save costs the same however long the run has been."""

    def __init__(self, run: Folder) -> None:
        self._run = run
        self._users = 1
        self._summaries: dict[int, Summary] = {}
        """Of the steps whose manifests have been found sound."""
        runs.check_can_hold_steps(run)
        self.claim = Claim(run)
        self._history: History | None = None
        self._needed_by: dict[str, int] = {}
        """For a shared array, one step that refers to it."""
        self._saves = 0
        self._sweeping = threading.Lock()

    def share(self) -> Self:
        """Keep the claim until one more `close`."""
        with _lock:
            self._users += 1
        return self

    def close(self) -> None:
        with _lock:
            self._users -= 1
            if self._users:
                return
            if _open.get(key := (os.getpid(), str(self._run))) is self:
                del _open[key]
        self.claim.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def check_resumed(self, resumption: Resumption | None) -> None:
        """Refuse to add to steps that the state does not come from."""
        if resumption is not None and resumption.seen is None:
            return
        history = self._listed()
        for step in history.newest_first():
            is_known = resumption is not None and step in (resumption.seen or ())
            if not is_known and runs.step_folder(self._run, step).has(manifest.NAME):
                cause = "has gone on since this job restored it" if resumption else "this job has not resumed"
                raise CheckpointError(
                    f"{self._run} holds step {step} of a run that {cause}, and saving there would replace or prune "
                    "it. To go on with that run, call the manager's restore first. For a new run, give the manager "
                    "another folder, or delete this one."
                )

    def neighbours(self, new: Summary, base: int | None, retention: Retention, damaged: Collection[str]) -> Neighbours:
        """For a step that is about to be saved."""
        history = self._listed()
        passed = history.passed_over(new.step, base)
        order = sorted((step for step in history.newest_first() if step != new.step), key=passed.__contains__)
        sound = (s for step in order if (s := self._summary(step)) and not self._is_among(step, damaged))
        earlier = list(islice(sound, None if retention.last == 1 else 2))
        fallbacks = retention.kept([new, *earlier])[1:]
        return Neighbours([summary.step for summary in earlier[:2]], fallbacks[0] if fallbacks else None)

    def steps_from(self, step: int) -> list[int]:
        return [other for other in self._listed().steps.copy() if other >= step]

    def prepare_commit(self, step: int, base: int | None) -> None:
        """Make `step` the newest from the moment of its commit. `base` is the step that it goes on from."""
        history = self._listed()
        history.leave_behind([other for other in history.passed_over(step, base) if self._is_ours(other)])
        if base is not None and base < step and base in history.steps:
            history.take_up(base)

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Keeps the shared arrays that no manifest names yet from another manager of this process."""
        with self._sweeping:
            self._saves += 1
        try:
            yield
        finally:
            with self._sweeping:
                self._saves -= 1

    def prune(self, newest: int, retention: Retention, damaged: Collection[str]) -> None:
        """Call once `newest` is committed."""
        history = self._listed()
        history.take_up(newest)
        self._summaries.pop(newest, None)
        order = [newest, *(step for step in history.newest_first() if step != newest)]
        sound = [s for step in order if (s := self._summary(step)) and not self._is_among(step, damaged)]
        kept = retention.kept(sound)
        # A damaged step does not count, and goes only once enough whole ones have been saved after it.
        full = retention.last is not None and len(sound) >= retention.last
        spared = {*kept, *order[: order.index(sound[(retention.last or 0) - 1].step) if full else None]}
        for step in order[1:]:
            folder = runs.step_folder(self._run, step)
            if step in spared and step in self._summaries:
                continue
            self._summaries.pop(step, None)  # Before anything is deleted, it is read again.
            if not self._is_ours(step):
                continue
            # Another manager of this process may be writing a step that has no manifest.
            if (step not in spared) if folder.has(manifest.NAME) else self._saves <= 1:
                self.claim.check()
                _delete(folder)
                history.forget(step)
                self._summaries.pop(step, None)
        with self._sweeping:
            if self._run.remote and self._saves <= 1:
                self._sweep(newest)

    def _sweep(self, newest: int) -> None:
        """Delete the shared arrays that no step refers to."""
        # The newest may have replaced a save of the same step.
        others = self._listed().steps - {newest}
        self._needed_by = {place: step for place, step in self._needed_by.items() if step in others}
        unused = manifest.shared_places(self._run) - set(self._needed_by)

        def steps() -> Iterator[int]:
            yield newest
            yield from reversed(runs.steps(self._run))

        if not unused:
            return
        for step in steps():
            folder = runs.step_folder(self._run, step)
            try:
                entries = manifest.load(folder).arrays if folder.has(manifest.NAME) else []
            except CheckpointError:
                return  # It may need any of them.
            self._needed_by |= {entry.place: step for entry in entries if entry.place in unused}
            unused.difference_update(self._needed_by)
            if not unused:
                return
        self.claim.check()
        for place in unused:
            self._run.delete_subfolder(place)

    def _summary(self, step: int) -> Summary | None:
        if step not in self._summaries:
            with suppress(CheckpointError):
                if (saved := manifest.load(runs.step_folder(self._run, step))).step == step:
                    self._summaries[step] = Summary.of(step, saved)
        return self._summaries.get(step)

    def _is_ours(self, step: int) -> bool:
        """Whether a manager saved it as this step, or began to."""
        folder = runs.step_folder(self._run, step)
        try:
            return manifest.load(folder).step == step
        except DamagedError:
            return bool(manifest.generations(folder))
        except CheckpointError:
            return False  # A later version wrote it, or it cannot be read just now.

    def _is_among(self, step: int, folders: Collection[str]) -> bool:
        return bool(folders) and str(runs.step_folder(self._run, step)) in folders

    def _listed(self) -> History:
        # A store can list its steps only by listing every chunk. A disk just reads one folder.
        if self._history is None or not self._run.remote:
            self._history = History.read(self._run)
        return self._history


def _delete(folder: Folder) -> None:
    # The manifest goes first, so that what an interruption leaves does not look committed.
    folder.delete_file(manifest.NAME)
    for name in manifest.generations(folder):
        folder.delete_subfolder(name)
    folder.delete_file(LEFT)
    folder.remove_if_empty()
