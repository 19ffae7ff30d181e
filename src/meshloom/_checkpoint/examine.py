"""Describing, verifying and comparing checkpoints, as plain reports."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from meshloom._checkpoint.errors import CheckpointError, DamagedError
from meshloom._checkpoint.format import grid, manifest
from meshloom._checkpoint.format.arrays import StoredArray
from meshloom._checkpoint.importers.libraries import Opened
from meshloom._checkpoint.importers.tensors import Tensor
from meshloom._checkpoint.io.parallel import Task, run_all
from meshloom._checkpoint.io.store import Folder
from meshloom._checkpoint.run import runs


def describe(folder: Folder) -> dict[str, Any]:
    """One checkpoint, with no array read."""
    saved = manifest.load(folder)
    runs.check_shared(folder, saved.arrays)
    arrays = [
        {
            "path": path,
            "shape": list(entry.shape),
            "dtype": entry.dtype,
            "stored_dtype": entry.stored_dtype,
            "bytes": entry.stored_bytes,
            "chunks": entry.chunk_count,
            "zarr": f"{entry.home(folder)}/{entry.place}",
        }
        for path, entry in saved.by_path().items()
    ]
    total = sum(entry.stored_bytes for entry in saved.arrays)
    return {"path": str(folder), **vars(saved), "bytes": total, "arrays": arrays}


def describe_foreign(opened: Opened) -> dict[str, Any]:
    """Another library's checkpoint, with no array read."""
    arrays = [
        {"path": path, "shape": list(t.shape), "dtype": t.dtype.name, "stored_dtype": t.dtype.name, "bytes": t.nbytes}
        for path, t in opened.tensors.items()
    ]
    total = sum(tensor.nbytes for tensor in opened.tensors.values())
    head = {"path": opened.path, "format": opened.format, "step": None, "notes": opened.notes}
    return {**head, "bytes": total, "arrays": arrays}


def find_problems(folder: Folder) -> list[str]:
    """Read every file of one checkpoint, and say what is wrong with any."""
    try:
        entries = manifest.load(folder).arrays
        runs.check_shared(folder, entries)
    except CheckpointError as error:
        return [str(error)]
    problems: list[str] = []

    def passes(check: Any, *args: Any) -> Any:
        try:
            check(*args)
        except DamagedError as error:
            problems.append(str(error))
            return False
        return True

    def tasks() -> Iterator[Task]:
        for entry in entries:
            array = StoredArray(folder, entry)
            yield partial(passes, array.check_metadata)
            if passes(array.check_size):
                yield from (partial(passes, array.read_chunk, position) for position in entry.positions())

    run_all(tasks(), folder.threads)
    return sorted(problems)


def newest_whole(folder: Folder) -> Folder:
    """The checkpoint at `folder`, or the newest of the run there that passes verification."""

    def verified(candidate: Folder) -> Folder:
        if problems := find_problems(candidate):
            raise DamagedError(problems[0])
        return candidate

    candidates = runs.find(folder)
    return candidates[0] if len(candidates) == 1 else runs.first_whole(candidates, verified)


def compare(first: dict[str, Tensor], second: dict[str, Tensor], *, atol: float, rtol: float) -> dict[str, Any]:
    changed = []
    shared = [name for name in first if name in second]
    for name in shared:
        a, b = first[name], second[name]
        change: dict[str, Any] = {}
        if a.dtype != b.dtype:
            change["dtypes"] = [a.dtype.name, b.dtype.name]
        if a.shape != b.shape:
            change["shapes"] = [list(a.shape), list(b.shape)]
        else:
            change |= _compare_values(a.load().reshape(-1), b.load().reshape(-1), atol, rtol)
        if change:
            changed.append({"path": name, **change})
    only_first = [name for name in first if name not in second]
    only_second = [name for name in second if name not in first]
    return {
        "equal": not (changed or only_first or only_second),
        "same": len(shared) - len(changed),
        "changed": changed,
        "only_in_first": only_first,
        "only_in_second": only_second,
    }


def _compare_values(first: np.ndarray, second: np.ndarray, atol: float, rtol: float) -> dict[str, Any]:
    count, gaps = 0, []
    length = grid.CHUNK_BYTES // 8
    for start in range(0, first.size, length):
        a, b = first[start : start + length], second[start : start + length]
        wide = np.complex128 if "c" in (a.dtype.kind, b.dtype.kind) else np.float64
        with np.errstate(all="ignore"):
            if a.dtype == b.dtype and a.dtype.kind in "iu":
                # Large integers that differ can be the same float.
                gap = (np.maximum(a, b).astype(np.uint64) - np.minimum(a, b).astype(np.uint64)).astype(float)
                differs = gap > atol + rtol * np.abs(b.astype(float))
            else:
                a, b = a.astype(wide), b.astype(wide)
                gap = np.abs(a - b)
                differs = ~np.isclose(a, b, rtol=rtol, atol=atol, equal_nan=True)
        if differs.any():
            count += int(differs.sum())
            gaps.append(gap[differs].max())
    if not count:
        return {}
    largest = float(np.max(gaps))
    return {"values_that_differ": count, "max_difference": largest if math.isfinite(largest) else None}
