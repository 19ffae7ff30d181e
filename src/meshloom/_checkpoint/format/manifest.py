"""The file that says what a checkpoint holds. docs/checkpoint-format.md is its specification."""

import hashlib
import json
import math
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Any

import numpy as np

from meshloom._checkpoint.errors import CheckpointError, DamagedError
from meshloom._checkpoint.format import dtypes, finite, grid
from meshloom._checkpoint.io.store import Folder

NAME = "manifest.json"
_FORMAT = "meshloom-checkpoint"
_VERSION = 2
GENERATION_PREFIX = "arrays-"
SHARED = "../shared/"
"""Where the arrays that several steps refer to are, as seen from a step. Only they need version 2."""

_GENERATION = re.compile(GENERATION_PREFIX + "[0-9a-f]{16}")
_ARRAY_FOLDER = re.compile(_GENERATION.pattern + "/[0-9]+")
_DIGEST = re.compile("[0-9a-f]{16}")
_MOST_DIMENSIONS = 32
_MOST_BYTES = 1 << 48


@dataclass
class Entry:
    """One stored array."""

    paths: list[str]
    """The leaves that it is the value of: several when they are one variable."""
    folder: str
    shape: tuple[int, ...]
    dtype: str
    stored_dtype: str
    chunk_shape: tuple[int, ...]
    python_number: bool = False
    digests: list[str] = field(default_factory=list)
    worst: str | None = None
    """Whether it is all finite, or else holds an infinity or a NaN. None if its manifest does not say."""

    @property
    def shared(self) -> bool:
        return self.folder.startswith(SHARED)

    def home(self, checkpoint: Folder) -> Folder:
        """The folder that `place` and the chunks' files are relative to."""
        return checkpoint.parent if self.shared else checkpoint

    @property
    def place(self) -> str:
        return self.folder.removeprefix("../")

    @property
    def stored(self) -> np.dtype:
        return np.dtype(self.stored_dtype)

    @property
    def restored(self) -> np.dtype:
        """The dtype that it comes back in when nobody asks for another."""
        return self.stored if dtypes.KEY.fullmatch(self.dtype) else np.dtype(self.dtype)

    @property
    def stored_bytes(self) -> int:
        return math.prod(self.shape) * self.stored.itemsize

    @property
    def chunk_count(self) -> int:
        return math.prod(grid.counts(self.shape, self.chunk_shape))

    def number(self, position: grid.Position) -> int:
        """A chunk's index in `digests`."""
        number = 0
        for index, count in zip(position, grid.counts(self.shape, self.chunk_shape), strict=True):
            number = number * count + index
        return number

    def box(self, position: grid.Position) -> grid.Box:
        return grid.box_at(position, self.shape, self.chunk_shape)

    def positions(self, box: grid.Box | None = None) -> list[grid.Position]:
        return list(grid.positions(grid.whole(self.shape) if box is None else box, self.chunk_shape))

    def chunk_file(self, position: grid.Position) -> str:
        return ".".join([f"{self.place}/c", *map(str, position)])

    @property
    def content(self) -> tuple[Any, ...]:
        """Equal for arrays whose files have the same bytes."""
        return self.shape, self.dtype, self.stored_dtype, self.chunk_shape, *self.digests

    @property
    def first_file(self) -> str:
        return self.chunk_file((0,) * len(self.shape))


@dataclass
class Manifest:
    arrays: list[Entry]
    step: int | None = None
    position: Any = None
    extra: Any = None
    loss: float | None = None

    def by_path(self) -> dict[str, Entry]:
        return {path: entry for entry in self.arrays for path in entry.paths}


def generations(folder: Folder) -> list[str]:
    """The subfolders that saves have made, committed or not."""
    return [name for name in folder.subfolders(GENERATION_PREFIX) if _GENERATION.fullmatch(name)]


def shared_places(run: Folder) -> set[str]:
    """The `place` of each shared array that saves have made, committed or not."""
    prefix = SHARED.removeprefix("../")
    places = {file.rpartition("/")[0] for file in run.files(prefix + GENERATION_PREFIX)}
    return {place for place in places if _ARRAY_FOLDER.fullmatch(place.removeprefix(prefix))}


def incomplete(folder: Folder, entries: Sequence[Entry]) -> Entry | None:
    """The first of a checkpoint's `entries` that lacks a chunk, found with one listing of each generation."""
    present: dict[str, set[str]] = {}
    for entry in entries:
        generation = entry.place.rpartition("/")[0]
        if generation not in present:
            present[generation] = set(entry.home(folder).files(f"{generation}/"))
        if not present[generation].issuperset(map(entry.chunk_file, entry.positions())):
            return entry
    return None


def encode(manifest: Manifest) -> bytes:
    version = 2 if any(entry.shared for entry in manifest.arrays) else 1
    head = {"format": _FORMAT, "version": version, **vars(manifest)}
    arrays = ",\n".join(json.dumps(asdict(entry)) for entry in head.pop("arrays"))
    return seal(f'{json.dumps(head)[1:-1]},\n"arrays": [\n{arrays}\n]}}\n'.encode())


def seal(body: bytes) -> bytes:
    """`body` after a first line that holds its checksum."""
    return b'{"sha256": "%s",\n%s' % (hashlib.sha256(body).hexdigest().encode(), body)


def load(folder: Folder) -> Manifest:
    data = folder.read_small(NAME)
    if data is None:
        raise DamagedError(f"{folder}/{NAME} is missing: the save never finished, or the file was deleted")
    return decode(data, f"{folder}/{NAME}")


def decode(data: bytes, where: str) -> Manifest:
    try:
        content = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise DamagedError(f"{where} is damaged: it is not JSON ({error})") from None
    if not isinstance(content, dict) or content.get("format") != _FORMAT:
        raise DamagedError(f"{where} is damaged, or is not the manifest of a Meshloom checkpoint")
    intact = seal(data.partition(b"\n")[2]) == data
    version = content.get("version")
    if _is_count(version) and version > _VERSION:  # type: ignore[operator]
        newer = f"{where} has format version {version}, newer than the {_VERSION} that this Meshloom reads"
        if intact:
            raise CheckpointError(f"{newer}. Upgrade Meshloom.")
        raise DamagedError(f"{newer}, and its checksum does not match: it was edited or damaged")
    if not intact:
        raise DamagedError(f"{where} does not match its checksum: it was edited or damaged")
    try:
        return _parse(content)
    except KeyError as error:
        raise DamagedError(f"{where} is invalid: {error} is missing") from None
    except (TypeError, ValueError) as error:
        raise DamagedError(f"{where} is invalid: {error}") from None


def _parse(content: dict[str, Any]) -> Manifest:
    _require(content["version"] in (1, 2), f"there is no format version {content['version']!r}")
    _require(content["step"] is None or _is_count(content["step"]), "the step is not a whole number")
    arrays = [_parse_entry(item, content["version"]) for item in content["arrays"]]
    manifest = Manifest(arrays, content["step"], content["position"], content["extra"], content.get("loss"))
    _require(type(manifest.loss) in (float, type(None)), "the loss is not a number")
    _require(len(manifest.by_path()) == sum(len(entry.paths) for entry in arrays), "a path is listed twice")
    return manifest


def _parse_entry(item: dict[str, Any], version: int) -> Entry:
    required = {known.name: item[known.name] for known in fields(Entry) if known.name != "worst"}
    entry = Entry(**required, worst=item.get("worst"))
    entry.shape, entry.chunk_shape = tuple(entry.shape), tuple(entry.chunk_shape)
    _require(
        isinstance(entry.paths, list) and entry.paths and all(isinstance(path, str) for path in entry.paths),
        "an array has no paths",
    )
    name = f"array {entry.paths[0]!r}"
    _require(entry.worst in (None, *finite.SEVERITY), f"{name} has an unknown worst value")
    _require(
        _ARRAY_FOLDER.fullmatch(str(entry.folder).removeprefix(SHARED if version > 1 else "")),
        f"{name} is not in one of the checkpoint's own folders",
    )
    _require(
        dtypes.named(entry.stored_dtype) is not None
        and (dtypes.named(entry.dtype) is not None or dtypes.KEY.fullmatch(entry.dtype)),
        f"{name} has an unknown dtype",
    )
    _require(dtypes.is_lossless(entry.stored, entry.restored), f"{name} is stored wider than its dtype")
    _require(
        len(entry.shape) == len(entry.chunk_shape) <= _MOST_DIMENSIONS
        and all(map(_is_count, entry.shape + entry.chunk_shape))
        and all(1 <= n <= max(size, 1) for n, size in zip(entry.chunk_shape, entry.shape, strict=True))
        and math.prod(max(size, 1) for size in entry.shape) * entry.stored.itemsize <= _MOST_BYTES,
        f"{name} claims an impossible shape, {entry.shape} in chunks of {entry.chunk_shape}",
    )
    _require(
        len(entry.digests) == entry.chunk_count and all(map(_DIGEST.fullmatch, entry.digests)),
        f"{name} claims the shape {entry.shape}, but has no digests for {entry.chunk_count} chunks",
    )
    return entry


def _is_count(value: Any) -> bool:
    return type(value) is int and value >= 0


def _require(condition: Any, problem: str) -> None:
    if not condition:
        raise ValueError(problem)
