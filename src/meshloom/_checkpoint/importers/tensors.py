"""Named arrays that load one at a time: what conversion, comparison and a restore see of any format."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from types import ModuleType

import ml_dtypes
import numpy as np

from meshloom._base.text import size_text
from meshloom._checkpoint.errors import CheckpointError
from meshloom._checkpoint.format import grid
from meshloom._checkpoint.io.store import MOST_FILE_BYTES


@dataclass(frozen=True)
class Parts:
    """How to read some of an array without the rest."""

    chunk_shape: tuple[int, ...]
    """The grid along which parts are cheapest to read."""
    read: Callable[[grid.Box], np.ndarray]


@dataclass(frozen=True)
class Tensor:
    shape: tuple[int, ...]
    dtype: np.dtype
    load: Callable[[], np.ndarray]
    parts: Parts | None = None

    @classmethod
    def in_parts(
        cls,
        shape: tuple[int, ...],
        dtype: np.dtype,
        read: Callable[[grid.Box], np.ndarray],
        chunk_shape: Sequence[int] | None = None,
    ) -> "Tensor":
        """With no `chunk_shape`, the array is stored in one row-major piece."""
        chunk = tuple(chunk_shape or grid.choose_chunk(shape, shape, dtype.itemsize))
        return cls(shape, dtype, partial(read, grid.whole(shape)), Parts(chunk, read))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def narrowed(self) -> "Tensor":
        if self.dtype != np.float32:
            return self
        return Tensor(self.shape, np.dtype(ml_dtypes.bfloat16), lambda: self.load().astype(ml_dtypes.bfloat16))


Listing = tuple[dict[str, Tensor], list[str]]
"""The numeric arrays of a file by name, and notes on what else it holds."""


def only_file(folder: Path, suffixes: Sequence[str]) -> Path | None:
    """The file in `folder` with the first of these suffixes that any has."""
    for suffix in suffixes:
        found = sorted(folder.glob(f"*{suffix}"))
        if len(found) > 1:
            raise CheckpointError(f"{folder} holds several {suffix} files. Name the one that you mean.")
        if found:
            return found[0]
    return None


def read_weight_map(path: Path, what: str, suffix: str) -> dict[str, list[str]]:
    """From the index of sharded weights, the files beside it that hold each name."""
    with reported(f"cannot read {path}", OSError):
        if path.stat().st_size > MOST_FILE_BYTES:
            raise CheckpointError(f"{path} is not {what}: it is over the limit of {size_text(MOST_FILE_BYTES)}")
        data = path.read_bytes()
    try:
        listed = json.loads(data)["weight_map"]
        homes = {name: files if isinstance(files, list) and files else [files] for name, files in listed.items()}
        strays = [f for files in homes.values() for f in files if Path(f).name != f or not f.endswith(suffix)]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise CheckpointError(f"{path} is not {what}: it has no readable weight_map") from None
    if strays:
        raise CheckpointError(f"{path} names {strays[0]!r}, which is not a {suffix} file beside it")
    return homes


def library(module: str, package: str, what: str) -> ModuleType:
    """Import the optional module that reads a format. `what` says which file needs it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise ImportError(f"{what}. To read it you need: pip install {package}") from error


@contextmanager
def reported(action: str, *kinds: type[Exception]) -> Iterator[None]:
    """Turn a library's errors of these kinds into a `CheckpointError` that starts with `action`."""
    try:
        yield
    except CheckpointError:
        raise
    except kinds as error:
        raise CheckpointError(f"{action}: {error}") from None
