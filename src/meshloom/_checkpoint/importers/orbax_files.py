"""Orbax checkpoints. Orbax lists the arrays and says where each is, and TensorStore reads the parts."""

import json
import re
from collections.abc import Callable
from contextlib import closing, suppress
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any

import jax
import numpy as np
import tensorstore as ts

from meshloom._base.paths import path_text
from meshloom._checkpoint.errors import CheckpointError
from meshloom._checkpoint.format import dtypes, grid
from meshloom._checkpoint.importers.tensors import Listing, Tensor, library, reported
from meshloom._checkpoint.io.store import explained

_METADATA = "_METADATA"
_TREE_FILES = (_METADATA, "manifest.ocdbt", "_sharding")
_STEP = re.compile(r"(.*_|)([0-9]+)")
_UNFINISHED = ".orbax-checkpoint-tmp"
_STEP_METADATA, _SUCCESS = "_CHECKPOINT_METADATA", "commit_success.txt"


def find(path: Path) -> Path | None:
    """`path` if it is a saved pytree or a step that holds some, or the newest step of the manager there."""
    if not path.is_dir():
        return None
    if _is_tree(path):
        return path
    # A plain checkpointer may have saved the steps, and then each is a tree itself.
    if not (path / _STEP_METADATA).exists():
        named = [match for folder in _folders(path) if (match := _STEP.fullmatch(folder.name))]
        steps = [match for match in named if _is_tree(path / match[0]) or _items(path / match[0])]
        if len({step[1] for step in steps}) > 1:
            raise CheckpointError(f"{path} holds Orbax steps under several prefixes. Name the step that you mean.")
        if steps:
            return path / max(steps, key=lambda step: (_is_committed(path / step[0]), int(step[2])))[0]
    return path if _items(path) else None


def read(path: Path) -> Listing:
    """The names start with their item's only if the step has several items that are pytrees."""
    orbax = library("orbax.checkpoint", "orbax-checkpoint", f"{path} is an Orbax checkpoint")
    items = [path] if _is_tree(path) else _items(path)
    for folder in (path.parent, path, *items):
        if not _is_committed(folder):
            raise CheckpointError(f"Orbax never finished saving {folder}. Use an earlier checkpoint.")
    others = [] if items == [path] else [folder for folder in _folders(path) if folder not in items]
    tensors, notes = {}, [f"left out the item {folder.name}: not a pytree" for folder in others]
    for item in items:
        for name, tensor in _read_tree(orbax, item).items():
            name = f"{item.name}/{name}" if len(items) > 1 else name
            if tensor is None:
                notes.append(f"left out {name}: not numeric")
            else:
                tensors[name] = tensor
    return tensors, notes


def _read_tree(orbax: ModuleType, item: Path) -> dict[str, Tensor | None]:
    from etils import epath  # Orbax's own kind of path.

    handlers, folder = orbax.type_handlers, epath.Path(item)
    # Orbax passes on whatever its parsers raise on a damaged file.
    with reported(f"Orbax cannot read {item}", Exception), explained(f"Orbax cannot read {item}"):
        # Without this, a chunk that is missing stands for zeros.
        stores_zeros = json.loads((item / _METADATA).read_bytes()).get("store_array_data_equal_to_fill_value", False)
        with closing(orbax.PyTreeCheckpointHandler()) as handler:
            metadata = handler.metadata(folder)
    in_ocdbt = handlers.is_ocdbt_checkpoint(folder)
    context = handlers.get_ts_context(use_ocdbt=in_ocdbt)

    def open_array(name: str) -> ts.TensorStore:
        info = handlers.ParamInfo(name=name, parent_dir=folder, use_zarr3=metadata.use_zarr3, ts_context=context)
        spec = handlers.get_json_tspec_read(info, in_ocdbt, raise_array_data_missing_error=bool(stores_zeros))
        return ts.open(spec, open=True, context=context).result()

    def tensor(name: str, leaf: Any) -> Tensor | None:
        dtype = dtypes.named(np.dtype(leaf.dtype).name) if isinstance(leaf, orbax.metadata.ArrayMetadata) else None
        if dtype is None:
            return None
        part = partial(_read_part, cache(partial(open_array, leaf.name)), f"cannot read {name!r} in {item}")
        return Tensor.in_parts(tuple(leaf.shape), dtype, part, leaf.storage and leaf.storage.chunk_shape)

    leaves = {path_text(keys): leaf for keys, leaf in jax.tree.leaves_with_path(metadata.tree)}
    return {name: tensor(name, leaf) for name, leaf in leaves.items()}


def _read_part(array: Callable[[], ts.TensorStore], action: str, box: grid.Box) -> np.ndarray:
    with explained(action):
        return array()[box].read().result()


def _is_committed(folder: Path) -> bool:
    """On a disk Orbax commits by renaming. In a bucket it writes under the final name, and marks the step last."""
    if _UNFINISHED in folder.name:
        return False
    if (folder / _SUCCESS).is_file():
        return True
    with suppress(OSError, ValueError):
        metadata = json.loads((folder / _STEP_METADATA).read_bytes())
        if isinstance(metadata, dict) and "init_timestamp_nsecs" in metadata:
            return metadata.get("commit_timestamp_nsecs") is not None
    step = _STEP.fullmatch(folder.name)
    if step is None or not (_is_tree(folder) or _items(folder)):
        return True
    return not any(_STEP.fullmatch(other.name) and (other / _SUCCESS).is_file() for other in _folders(folder.parent))


def _is_tree(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _TREE_FILES)


def _items(step: Path) -> list[Path]:
    return [folder for folder in _folders(step) if _is_tree(folder)]


def _folders(path: Path) -> list[Path]:
    return sorted(child for child in path.iterdir() if child.is_dir())
