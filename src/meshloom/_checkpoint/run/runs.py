"""A run's folder: one checkpoint for each saved step."""

import re
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

from meshloom._checkpoint.errors import CheckpointError, DamagedError, bulleted
from meshloom._checkpoint.format import manifest
from meshloom._checkpoint.format.manifest import Entry
from meshloom._checkpoint.io.store import Folder
from meshloom._checkpoint.run.history import PREFIX, History, name_of, step_named

T = TypeVar("T")
Place = TypeVar("Place")

# Where `meshloom train` keeps its run, under --out.
TRAINING_SUBFOLDER = "checkpoints"


def step_folder(run: Folder, step: int) -> Folder:
    return run / name_of(step)


def steps(run: Folder) -> list[int]:
    """The steps that have a folder, whole or not, by number."""
    return sorted(step for name in run.subfolders(PREFIX) if (step := step_named(name)) is not None)


def run_in(folder: Folder) -> Folder | None:
    """The folder with the steps that a restore from `folder` would read, if there are any."""
    if steps(folder):
        return folder
    with suppress(CheckpointError):  # It may be a file.
        if steps(folder / TRAINING_SUBFOLDER):
            return folder / TRAINING_SUBFOLDER
    return None


def check_can_hold_steps(folder: Folder) -> None:
    """Refuse a folder whose checkpoints a manager would overlook, and its steps hide or be hidden by."""
    if manifest.generations(folder) and folder.has(manifest.NAME):
        raise CheckpointError(
            f"{folder} is a single checkpoint, not the folder of a run. Read it with ml.restore or loop.restore, "
            "and give the CheckpointManager a folder of its own."
        )
    if (run := run_in(folder)) not in (None, folder):
        raise CheckpointError(f"the steps of this run are in {run}. Give the CheckpointManager that folder.")


def refuse_renamed(run: Folder) -> None:
    """For a run with no step to resume from: raise if it has one under another name."""
    for name in run.subfolders(""):
        with suppress(DamagedError):
            if (step := manifest.load(run / name).step) is not None:
                raise CheckpointError(
                    f"{run} has no step to resume from, but {name!r} there was saved as step {step}. Rename it to "
                    f"{name_of(step)}, or move it away to start afresh."
                )
            if step_named(name) is not None:
                raise CheckpointError(
                    f"{run} has no step to resume from, and {name!r} there was not saved by a CheckpointManager. "
                    "Move it away, and read it with loop.restore or ml.restore."
                )


def is_checkpoint(folder: Folder) -> bool:
    """Whether a save has written there, even if it never finished."""
    return folder.has(manifest.NAME) or bool(manifest.generations(folder))


def find(folder: Folder) -> list[Folder]:
    """The checkpoint at `folder`, or those of the run there, newest first."""
    if is_checkpoint(folder):
        return [folder]
    if (run := run_in(folder)) is not None:
        return [step_folder(run, step) for step in History.read(run).newest_first()]
    hint = ". If it is another library's, copy it to a local disk first." if folder.remote else ""
    raise CheckpointError(f"there is no checkpoint at {folder}: it has no {manifest.NAME} and no saved steps{hint}")


def first_whole(candidates: list[Place], attempt: Callable[[Place], T]) -> T:
    """The result of `attempt` on the first checkpoint that it does not find damaged."""
    if len(candidates) == 1:
        return attempt(candidates[0])
    problems = []
    for folder in candidates:
        try:
            return attempt(folder)
        except DamagedError as error:
            problems.append(str(error))
            warn_skipped(folder, error)
    raise DamagedError(f"no checkpoint of the run is whole:{bulleted(problems)}")


def check_shared(folder: Folder, entries: Sequence[Entry], *, listing: bool = True) -> None:
    """Refuse a step that has been parted from the arrays that it shares. Without `listing`, go by its name alone."""
    shared = [entry for entry in entries if entry.shared]
    # Pruning looks only at steps, so under another name it would last only by chance.
    if shared and not re.fullmatch(f".*/{PREFIX}[0-9]+", str(folder)):
        problem = "it is not named as a step"
    elif listing and (entry := manifest.incomplete(folder, shared)):
        problem = f"files of array {entry.paths[0]!r} are missing from {folder.parent}/{entry.place}"
    else:
        return
    raise DamagedError(
        f"{folder} shares arrays with other steps of its run, but {problem}. To copy such a step, keep its name, "
        "and copy the run's shared/ folder beside it."
    )


def warn_skipped(folder: object, reason: object) -> None:
    warnings.warn(f"skipping the checkpoint {folder}: {reason}", RuntimeWarning, stacklevel=4)
