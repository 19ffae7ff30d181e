"""Safetensors: one file, or several with an index, named as Hugging Face names them."""

import json
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from meshloom._checkpoint.errors import CheckpointError
from meshloom._checkpoint.format import dtypes, grid
from meshloom._checkpoint.importers.tensors import Tensor, only_file, read_weight_map, reported

SUFFIX = ".safetensors"
INDEX_SUFFIX = ".safetensors.index.json"

# The library writes these from NumPy, but looks for their types in NumPy itself when it reads them.
_FLOAT8 = {
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
_DTYPES = {"BOOL": "bool", "BF16": "bfloat16", "C64": "complex64", **_FLOAT8}
_DTYPES |= {f"F{bits}": f"float{bits}" for bits in (16, 32, 64)}
_DTYPES |= {
    f"{code}{bits}": f"{kind}{bits}" for code, kind in (("I", "int"), ("U", "uint")) for bits in (8, 16, 32, 64)
}


def find(path: Path) -> Path | None:
    """The file or the index that `path` is or holds."""
    if not path.is_dir():
        return path if path.name.endswith((SUFFIX, INDEX_SUFFIX)) else None
    return only_file(path, (INDEX_SUFFIX, SUFFIX))


def read(path: Path, *, mapped: bool = False) -> dict[str, Tensor]:
    """If `mapped`, loading a tensor gives a read-only map of the file, of which only the parts used are read."""
    if path.name.endswith(SUFFIX):
        return _read_file(path, mapped)
    homes = {name: files[0] for name, files in read_weight_map(path, "a safetensors index", SUFFIX).items()}
    files = {file: _read_file(path.parent / file, mapped) for file in set(homes.values())}
    for name, file in homes.items():
        if name not in files[file]:
            raise CheckpointError(f"{path} puts {name!r} in {file}, which does not hold it")
    for file, tensors in files.items():
        if unlisted := tensors.keys() - homes.keys():
            raise CheckpointError(f"{file} holds {min(unlisted)!r}, which {path} does not list")
    return {name: files[file][name] for name, file in homes.items()}


def write(path: Path, tensors: dict[str, Tensor], shard_bytes: float) -> None:
    """Write one file if `path` names one and all fits in `shard_bytes`, or else shards and their index."""
    for name, tensor in tensors.items():
        if name == "__metadata__" or tensor.dtype.name not in _DTYPES.values():
            raise CheckpointError(f"safetensors cannot hold {name!r}, of dtype {tensor.dtype}")
    shards: list[dict[str, Tensor]] = [{}]
    size = 0
    for name, tensor in tensors.items():
        if shards[-1] and size + tensor.nbytes > shard_bytes:
            shards.append({})
            size = 0
        shards[-1][name] = tensor
        size += tensor.nbytes
    if len(shards) == 1 and path.name.endswith(SUFFIX):
        _write_file(path, tensors)
        return
    stem = path.name.removesuffix(INDEX_SUFFIX).removesuffix(SUFFIX)
    homes: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"{stem}-{number:05d}-of-{len(shards):05d}{SUFFIX}"
        _write_file(path.with_name(file), shard)
        homes |= dict.fromkeys(shard, file)
    index = {
        "metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values())},
        "weight_map": homes,
    }
    path.with_name(stem + INDEX_SUFFIX).write_text(json.dumps(index, indent=2))


def _read_file(path: Path, mapped: bool) -> dict[str, Tensor]:
    tensors = {}
    with _explained(f"cannot read {path}"), safe_open(path, framework="numpy") as file:
        # The library has checked that the tensors follow the header in this order, with no gap.
        with path.open("rb") as raw:
            offset = 8 + int.from_bytes(raw.read(8), "little")
        for name in file.offset_keys():
            header = file.get_slice(name)
            dtype = dtypes.named(_DTYPES.get(header.get_dtype(), ""))
            if dtype is None:
                raise CheckpointError(f"cannot read {name!r} in {path}: its dtype is {header.get_dtype()}")
            shape = tuple(header.get_shape())
            place = path, name, offset, shape, dtype
            tensor = Tensor.in_parts(shape, dtype, partial(_read_part, partial(_map, *place)))
            tensors[name] = replace(tensor, load=partial(_map if mapped else _load, *place))
            offset += tensors[name].nbytes
    return tensors


def _load(path: Path, name: str, offset: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    with _explained(f"cannot read {name!r} in {path}"), safe_open(path, framework="numpy") as file:
        if dtype.name in _FLOAT8.values():
            return np.fromfile(path, np.uint8, math.prod(shape), offset=offset).view(dtype).reshape(shape)
        return file.get_tensor(name)


def _map(path: Path, name: str, offset: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    with _explained(f"cannot read {name!r} in {path}"):
        if path.stat().st_size < offset + math.prod(shape) * dtype.itemsize:
            raise OSError("the file has become shorter since it was opened")
        return np.memmap(path, dtype, "r", offset, shape)


def _read_part(mapped: Callable[[], np.ndarray], box: grid.Box) -> np.ndarray:
    """A map of its own, whose pages leave the process's memory with it."""
    return np.asarray(mapped()[box])


def _write_file(path: Path, tensors: dict[str, Tensor]) -> None:
    values = {name: np.asarray(tensor.load(), order="C") for name, tensor in tensors.items()}
    with _explained(f"cannot write {path.name}"):
        # The library makes files that only their owner can read, whatever the umask.
        path.touch()
        mode = path.stat().st_mode
        save_file(values, path, metadata={"format": "pt"})
        path.chmod(mode)


def _explained(action: str) -> AbstractContextManager[None]:
    return reported(action, SafetensorError, OSError)
