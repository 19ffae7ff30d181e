"""Keras 3 weights, read through h5py. The model's configuration is never read, so none of its code can run."""

import io
import math
import struct
import zipfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import ml_dtypes
import numpy as np

from meshloom._checkpoint.errors import CheckpointError
from meshloom._checkpoint.format import dtypes, grid
from meshloom._checkpoint.importers.tensors import Listing, Tensor, library, only_file, read_weight_map, reported

_INDEX, _WEIGHTS, _ARCHIVE = ".weights.json", ".weights.h5", ".keras"
_MEMBER = "model.weights.h5"
# What h5py and zipfile raise on a damaged file.
_DAMAGE = (OSError, KeyError, RuntimeError, TypeError, ValueError, EOFError, struct.error, zipfile.BadZipFile)

Span = tuple[int, int] | None
"""The start and the size of an HDF5 file inside an archive."""


def find(path: Path) -> Path | None:
    """The weights, their index or the archive that `path` is or holds."""
    if path.is_dir():
        return only_file(path, (_INDEX, _WEIGHTS, _ARCHIVE))
    return path if path.name.endswith((_INDEX, ".h5", _ARCHIVE)) else None


def read(path: Path) -> Listing:
    """A weight is named by its layers and its place in the innermost, as in `encoder/query/0`."""
    homes = read_weight_map(path, "an index of Keras weights", _WEIGHTS) if path.name.endswith(_INDEX) else {}
    span = _find_member(path) if path.suffix == _ARCHIVE else None
    shards = sorted({file for files in homes.values() for file in files})
    arrays: dict[str, Tensor | None] = {}
    layers: dict[str, str] = {}
    for file in [path.with_name(shard) for shard in shards] or [path]:
        found, named = _list(file, span)
        listed = {group.strip("/") for group, files in homes.items() if file.name in files}
        if homes and (odd := listed ^ {key.rpartition("/")[0] for key in found} or found.keys() & arrays.keys()):
            raise CheckpointError(f"{file} and {path} disagree about {min(odd)!r}. Are they from different saves?")
        arrays |= found
        layers |= named
    notes = [f"left out {key}: not numeric" for key, tensor in arrays.items() if tensor is None]
    tensors = {key: tensor for key, tensor in arrays.items() if tensor is not None}
    by_layer = {_layer_path(key, layers): tensor for key, tensor in tensors.items()}
    if len(by_layer) < len(tensors):
        return tensors, [*notes, "two layers have one name, so all weights keep the file's own keys"]
    return by_layer, notes


def _layer_path(key: str, layers: dict[str, str]) -> str:
    """`layers` has the name of each group that is a layer. Lists of layers, and the model itself, add nothing."""
    group, _, place = key.partition("/vars/")
    if group not in layers:
        return key
    parts = group.split("/")
    enclosing = ("/".join(parts[:end]) for end in range(1, len(parts) + 1))
    return "/".join([*(layers[outer] for outer in enclosing if outer in layers), place])


def _find_member(path: Path) -> Span:
    """Keras leaves the weights in an archive uncompressed, so they are read where they lie."""
    with reported(f"cannot read {path}", *_DAMAGE), zipfile.ZipFile(path) as archive, path.open("rb") as raw:
        if _MEMBER not in archive.namelist():
            raise CheckpointError(f"{path} holds no {_MEMBER}. Save the weights again with model.save_weights.")
        member = archive.getinfo(_MEMBER)
        if member.compress_type != zipfile.ZIP_STORED:
            raise CheckpointError(f"{path} was compressed after Keras saved it. Unzip it, and name the folder.")
        with archive.open(member) as stream:
            while stream.read(grid.CHUNK_BYTES):  # At the end, zipfile compares the checksum.
                pass
        raw.seek(member.header_offset + 26)
        name_bytes, extra_bytes = struct.unpack("<HH", raw.read(4))
        return raw.tell() + name_bytes + extra_bytes, member.file_size


def _list(path: Path, span: Span) -> tuple[dict[str, Tensor | None], dict[str, str]]:
    """The arrays of one file by key, and the names of its layers by group."""
    h5py = library("h5py", "h5py", f"{path} holds Keras weights")
    opener = partial(_opened, h5py.File, path, span)
    arrays, layers = {}, {}
    with reported(f"cannot read {path}", *_DAMAGE), opener() as file:
        keys: list[str] = []
        file.visit_links(keys.append)
        for key in keys:
            # HDF5 can refer to any other file of this machine. Keras never has it do so.
            node = file[key] if isinstance(file.get(key, getlink=True), h5py.HardLink) else None
            is_array = isinstance(node, h5py.Dataset)
            if node is None or (is_array and (node.is_virtual or node.external)):
                raise CheckpointError(f"cannot read {key!r} in {path}: it only refers to data elsewhere")
            if is_array:
                arrays[key] = _tensor(node, opener, f"cannot read {key!r} in {path}")
            elif key.endswith("/vars") and isinstance(name := node.attrs.get("name"), str):
                layers[key.removesuffix("/vars")] = name
    return arrays, layers


def _tensor(dataset: Any, opener: Callable[[], AbstractContextManager[Any]], action: str) -> Tensor | None:
    is_bfloat16 = dataset.dtype == np.dtype("V2") and str(dataset.attrs.get("dtype")) == "bfloat16"
    dtype = np.dtype(ml_dtypes.bfloat16) if is_bfloat16 else dtypes.named(dataset.dtype.name)
    if dtype is None or dataset.shape is None:
        return None
    if dataset.chunks:
        written = dataset.id.get_num_chunks() >= math.prod(grid.counts(dataset.shape, dataset.chunks))
    else:
        written = dataset.id.get_storage_size() >= dataset.nbytes
    if not written:  # HDF5 would give zeros.
        raise CheckpointError(f"{action}: its values were never written")
    key = dataset.name

    def read_part(box: grid.Box) -> np.ndarray:
        # A file that stayed open would keep Keras from saving to it again.
        with reported(action, *_DAMAGE), opener() as file:
            values = np.asarray(file[key][box])
        return values.view(dtype) if is_bfloat16 else values.astype(dtype, copy=False)

    return Tensor.in_parts(dataset.shape, dtype, read_part)


@contextmanager
def _opened(open_hdf5: Callable[..., AbstractContextManager[Any]], path: Path, span: Span) -> Iterator[Any]:
    with ExitStack() as stack:
        source = path if span is None else _Window(stack.enter_context(path.open("rb")), *span)
        yield stack.enter_context(open_hdf5(source, "r"))


class _Window(io.RawIOBase):
    """A stretch of a file, as a file. To seek in zipfile's own, Python 3.11 reads all that comes before."""

    def __init__(self, file: BinaryIO, start: int, size: int) -> None:
        self._file, self._start, self._size = file, start, size

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = {io.SEEK_SET: 0, io.SEEK_CUR: self.tell(), io.SEEK_END: self._size}[whence]
        return self._file.seek(self._start + origin + offset) - self._start

    def tell(self) -> int:
        return self._file.tell() - self._start

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(max(0, min(len(buffer), self._size - self.tell())))
        memoryview(buffer).cast("B")[: len(data)] = data
        return len(data)
