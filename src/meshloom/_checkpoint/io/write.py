"""Saving: arrays go into a new subfolder, and replacing the manifest commits them."""

from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial

import jax
import numpy as np
from numpy.typing import DTypeLike

from meshloom._base.text import size_text
from meshloom._checkpoint.errors import CheckpointError, DamagedError
from meshloom._checkpoint.format import finite, grid, manifest
from meshloom._checkpoint.format.arrays import StoredArray
from meshloom._checkpoint.format.manifest import Manifest
from meshloom._checkpoint.io.claim import Claim
from meshloom._checkpoint.io.draft import chunks, draft
from meshloom._checkpoint.io.parallel import Task, run_all, together
from meshloom._checkpoint.io.reuse import Neighbours, Reuse
from meshloom._checkpoint.io.sources import Source, Tiles, collect
from meshloom._checkpoint.io.store import MOST_FILE_BYTES, Folder, Location
from meshloom._checkpoint.run import runs

# Beyond this, one flush of the file system is far quicker than one for each file.
_MANY_FILES = 1024
# Gives a step whose arrays are all shared a generation, by which it is known even if its manifest is damaged.
_NOTICE = "SHARED.txt", b"This step is whole only under its own name, beside the run's shared/ folder.\n"


def save(path: Location, loop_or_tree: object, *, dtype: DTypeLike | None = None) -> None:
    """Save a loop's state, or any pytree of arrays, variables and numbers.

    The checkpoint records no mesh, so it can be restored onto any. In a job of several processes, all must call this,
    and each writes the parts that its devices hold.

    Args:
        path: The folder to write. It is local, or starts with `s3://` or `gs://`. A checkpoint that is already there
            is replaced only once the new one is complete.
        loop_or_tree: A `Loop`, or a pytree.
        dtype: `"bfloat16"` stores the float32 leaves in half the space, rounded. They come back as float32.

    Raises:
        CheckpointError: A leaf cannot be saved, the folder cannot be written, another save is writing to it, or it is
            the folder of a run.

    Example:
        ```python
        import numpy as np
        import meshloom as ml

        ml.save("saved", {"params": {"w": np.ones((4, 2), np.float32)}, "step": 7})
        assert ml.restore("saved")["params/w"].shape == (4, 2)
        ```
    """
    save_single(Folder(path), lambda: collect(loop_or_tree, dtype))


def save_single(folder: Folder, sources: Callable[[], Sequence[Source]]) -> None:
    """Write a checkpoint that is no step of a run, under a claim of its own."""
    claim: Claim | None = None

    def begin() -> Sequence[Source]:
        nonlocal claim
        found = sources()
        if jax.process_index() == 0:
            if runs.run_in(folder) is not None:
                raise CheckpointError(
                    f"cannot save {folder}: it is the folder of a run, whose steps this checkpoint would hide. "
                    "Choose another folder, or add a step with the CheckpointManager's save."
                )
            cleanup.callback(folder.remove_if_empty)
            claim = Claim(folder, patient=False)
            cleanup.callback(claim.release)
        return found

    def check_claim() -> None:
        if claim is not None and not claim.is_held():
            raise CheckpointError(f"another job began to write to {folder} at the same time. Give each its own folder.")

    with ExitStack() as cleanup:
        Save(folder, begin, Manifest([])).finish(check_claim)


class Save:
    """One save. It begins in the caller's thread, and may finish in another."""

    def __init__(self, folder: Folder, sources: Callable[[], Sequence[Source]], header: Manifest) -> None:
        """`header` is the manifest, less its arrays."""
        self._folder = folder
        self._first = jax.process_index() == 0
        self._superseded: list[str] = []
        self._written: list[tuple[int, int, str, str]] = []
        """For each chunk: its array, its number, its digest and its worst value."""
        self._generation, self._sources, self._manifest = draft(partial(self._begin, sources, header.step), header)
        self._reuse: Reuse | None = None

    def reuse(self, neighbours: Neighbours) -> None:
        """Have a run's step take over the arrays that earlier ones hold already."""
        self._reuse = Reuse(self._folder, self._sources, self._manifest.arrays)
        self._reuse.choose(neighbours)

    @property
    def _taken(self) -> Collection[int]:
        return self._reuse.taken if self._reuse else ()

    def copy_to_host(self) -> None:
        """Copy this process's tiles to the host, after which their buffers may be donated."""
        copies: list[deque] = [deque() for _ in self._sources]

        def copy(index: int, box: grid.Box, values: np.ndarray) -> None:
            copies[index].append((box, np.array(values, self._sources[index].stored, order="C")))

        def tasks() -> Iterator[Task]:
            for index, entry in enumerate(self._manifest.arrays):
                for position, values in self._chunks(index):
                    yield partial(copy, index, entry.box(position), values)

        together("a save's copy", lambda: run_all(tasks(), threads=4))
        self._sources = [
            replace(source, tiles=partial(_late, source) if index in self._taken else partial(_drain, copies[index]))
            for index, source in enumerate(self._sources)
        ]

    def finish(
        self,
        check_claim: Callable[[], None] = lambda: None,
        before_commit: Callable[[], None] = lambda: None,
        after_commit: Callable[[], None] = lambda: None,
    ) -> None:
        """Write and commit. Only the first process calls the functions, while the others wait."""

        def prepare() -> None:
            check_claim()
            before_commit()

        try:
            if self._reuse:
                self._reuse.secure(self._generation)
            shares = together(f"writing {self._generation}", self._write)
            together(f"checking {self._generation}", prepare if self._first else lambda: None)
        except BaseException:
            if self._first:
                with suppress(CheckpointError):
                    self._folder.delete_subfolder(self._generation)
                    self._folder.remove_if_empty()
            raise

        def commit() -> None:
            for index, _, digest, worst in sorted(chunk for share in shares for chunk in share):
                entry = self._manifest.arrays[index]
                entry.digests.append(digest)
                entry.worst = max(entry.worst or worst, worst, key=finite.SEVERITY.index)
            if self._first:
                self._commit(check_claim)
                after_commit()

        together(f"committing {self._generation}", commit)
        if self._reuse:
            self._reuse.remember()

    def _begin(self, sources: Callable[[], Sequence[Source]], step: int | None) -> Sequence[Source]:
        found = sources()
        if self._first:
            self._superseded = manifest.generations(self._folder)
            self._check_destination(step)
        return found

    def _check_destination(self, step: int | None) -> None:
        if not self._folder.has(manifest.NAME):
            return
        try:
            ours = manifest.load(self._folder).step == step or step is None
        except DamagedError:
            ours = bool(self._superseded)
        if not ours:
            raise CheckpointError(
                f"cannot save {self._folder}: something else wrote the {manifest.NAME} there. "
                "Move it away, or choose another folder."
            )

    def _chunks(self, index: int) -> Iterator[tuple[grid.Position, np.ndarray]]:
        return iter(()) if index in self._taken else chunks(self._sources[index], self._manifest.arrays[index])

    def _write(self) -> list[tuple[int, int, str, str]]:
        self._folder.create(self._generation)
        files = sum(entry.chunk_count + 1 for entry in self._manifest.arrays)
        folder = Folder(self._folder.location, in_bulk=files > _MANY_FILES)
        run_all(self._tasks(folder), folder.threads)
        folder.flush(self._generation)
        return self._written

    def _tasks(self, folder: Folder) -> Iterator[Task]:
        if self._first and any(entry.shared for entry in self._manifest.arrays):
            yield partial(folder.write, f"{self._generation}/{_NOTICE[0]}", _NOTICE[1])
        for index, entry in enumerate(self._manifest.arrays):
            array = StoredArray(folder, entry)
            if self._first and not (entry.shared and index in self._taken):
                yield array.write_metadata
            for position, values in self._chunks(index):
                yield partial(self._write_chunk, array, index, position, values)

    def _write_chunk(self, array: StoredArray, index: int, position: grid.Position, values: np.ndarray) -> None:
        values = np.asarray(values, array.entry.stored, order="C")
        digest = array.write_chunk(position, values)
        self._written.append((index, array.entry.number(position), digest, finite.worst_in(values)))

    def _commit(self, check_claim: Callable[[], None]) -> None:
        entries = self._manifest.arrays
        unwritten = next((entry for entry in entries if len(entry.digests) != entry.chunk_count), None)
        if entry := unwritten or manifest.incomplete(self._folder, entries):
            raise CheckpointError(
                f"cannot save {self._folder}: chunks of {entry.paths[0]!r} are not there after writing. "
                "Every process must see the same folder, and only one job may save to it at a time."
            )
        data = manifest.encode(self._manifest)
        if len(data) > MOST_FILE_BYTES:
            raise CheckpointError(
                f"cannot save {self._folder}: its manifest would be over the limit of {size_text(MOST_FILE_BYTES)}. "
                "Put large data in the tree, not in `position` or `extra`."
            )
        check_claim()  # Again, since this host may have stood still while the job went on without it.
        self._folder.write(manifest.NAME, data)
        for name in self._superseded:
            self._folder.delete_subfolder(name)


def _late(source: Source) -> Tiles:
    """The tiles of a leaf that was not copied, for when its earlier files prove damaged. Training has gone on."""
    try:
        yield from source.tiles()
    except (RuntimeError, ValueError) as error:
        raise CheckpointError(
            f"the earlier files of {source.paths[0]!r} cannot be used, and its buffer was donated or deleted before it "
            "could be written again. Save again, which writes its present value."
        ) from error


def _drain(held: deque) -> Tiles:
    """Gives each copy up as it is written."""
    while held:
        yield held.popleft()
