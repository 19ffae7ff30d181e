"""Conversion between Meshloom checkpoints and other formats."""

import math
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from meshloom._checkpoint import examine
from meshloom._checkpoint.errors import CheckpointError
from meshloom._checkpoint.format import manifest
from meshloom._checkpoint.importers import libraries, safetensors_files
from meshloom._checkpoint.importers.libraries import Opened
from meshloom._checkpoint.importers.tensors import Tensor
from meshloom._checkpoint.io.contents import OwnContents
from meshloom._checkpoint.io.renaming import Rename, renamed
from meshloom._checkpoint.io.sources import from_host, wants_narrowing
from meshloom._checkpoint.io.store import Folder, is_remote
from meshloom._checkpoint.io.write import save_single

_OTHER_SUFFIXES = (".npz", ".npy", ".pt", ".pth", ".bin", ".pkl", ".h5", ".keras", ".msgpack", ".onnx", ".gguf", ".zip")
_SHARD_BYTES = 5_000_000_000


class Export(NamedTuple):
    """A folder for Transformers or PEFT."""

    stem: str
    """Of the weights' file."""
    tensors: dict[str, Tensor]
    files: dict[str, bytes]
    """The others, by their paths in the folder."""
    notes: tuple[str, ...] = ()


Exporter = Callable[[Opened, str, str | None, str | None], Export]
"""From a run's checkpoint, and the format, the prefix and the dtype that were asked for."""


def open_any(location: str, *, readable_names: bool | None = None) -> Opened:
    """A Meshloom checkpoint or run, or another library's."""
    if found := libraries.find(location):
        return found.open(readable_names=readable_names is not False)
    contents = OwnContents(examine.newest_whole(Folder(location)))
    extra = contents.manifest.extra
    huggingface = extra.get("huggingface") if isinstance(extra, dict) else None
    return Opened("meshloom", contents.place, contents.tensors(), huggingface=huggingface)


def check_readable_names(*opened: Opened) -> None:
    if all(one.format != "tensorflow" for one in opened):
        raise CheckpointError(
            f"--readable-names and --raw-names are only for TensorFlow checkpoints, and {opened[0].path} is not one"
        )


def convert(
    source: str,
    destination: str,
    *,
    to: str | None,
    prefix: str | None,
    separator: str,
    rename: Rename | None,
    readable_names: bool | None,
    dtype: str | None,
    shard_bytes: int | None,
    exporter: Exporter,
) -> dict[str, Any]:
    if not separator:
        raise CheckpointError("--separator cannot be empty")
    opened = open_any(source, readable_names=readable_names)
    if readable_names is not None:
        check_readable_names(opened)
    to = to or _infer_format(opened, destination)
    tensors, notes = opened.tensors, list(opened.notes)
    if opened.format == to == "meshloom" and not rename:
        raise CheckpointError(
            f"{source} is a Meshloom checkpoint already. To move it, copy the folder, and any shared/ beside it."
        )
    if opened.format == to == "meshloom" and separator != "/":
        raise CheckpointError("--separator is for the names of another format, and both sides are Meshloom checkpoints")
    if to == "meshloom" and shard_bytes:
        raise CheckpointError("--max-shard-size is for safetensors, and not for a Meshloom checkpoint; drop it")
    if not tensors:
        raise CheckpointError(f"{opened.path} holds no numeric array")
    _check_destination(source, opened, destination, to)
    report = {"source": opened.path, "from": opened.format, "destination": destination, "to": to}
    if to in ("huggingface", "peft"):
        if rename:
            raise CheckpointError(
                f"--to {to} writes the names that its library expects, so it takes no --rename or --drop. "
                "For names of your own, use --to safetensors."
            )
        if to == "peft" and (_names_a_file(destination) or prefix or shard_bytes):
            raise CheckpointError(
                "PEFT loads a folder that holds a whole adapter in one file. Name a folder, and give neither --prefix "
                "nor --max-shard-size."
            )
        export = exporter(opened, to, prefix, dtype)
        write_export(export, destination, 2**62 if to == "peft" else shard_bytes)
        return {**report, "arrays": len(export.tensors), "notes": [*notes, *export.notes]}
    narrow, tensors = wants_narrowing(dtype), renamed(tensors, rename)
    if opened.format != "meshloom":
        tensors = _separated(tensors, separator, "/")
    tensors = under(tensors, prefix)
    if isinstance(opened.huggingface, dict) and opened.huggingface.get("adapters"):
        notes.append("the run's adapters are not merged into its weights; --to huggingface merges them")
    if to == "meshloom":
        folder = Folder(destination)
        if folder.has(manifest.NAME):
            raise _occupied(folder)
        sources = [from_host([name], tensor.shape, tensor.dtype, tensor.load) for name, tensor in tensors.items()]
        save_single(folder, lambda: [source.narrowed() if narrow else source for source in sources])
    else:
        tensors = _separated(tensors, "/", separator)
        tensors = {name: tensor.narrowed() if narrow else tensor for name, tensor in tensors.items()}
        write_export(Export("model", tensors, {}), destination, shard_bytes)
    return {**report, "arrays": len(tensors), "notes": notes}


def write_export(export: Export, destination: str, shard_bytes: int | None = None) -> None:
    with _staged(destination, export.stem) as weights:
        write_files(weights.parent, export.files)
        one_file = destination.endswith(safetensors_files.SUFFIX)
        safetensors_files.write(weights, export.tensors, shard_bytes or (math.inf if one_file else _SHARD_BYTES))


def write_files(folder: Path, files: dict[str, bytes]) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


def _check_destination(source: str, opened: Opened, destination: str, to: str) -> None:
    if destination.lower().endswith(_OTHER_SUFFIXES) or (to == "meshloom" and _names_a_file(destination)):
        raise CheckpointError(
            f"{destination} is the name of a file, but a folder would be written there. Name a folder. The only "
            f"single files that convert writes are safetensors, whose names end in {safetensors_files.SUFFIX}."
        )
    # From the folder that was named down to the step that was found in it.
    outer, place, inner = (f"{Folder(location)}/" for location in (source, destination, opened.path))
    if place.startswith(outer) and inner.startswith(place):
        raise CheckpointError(f"{destination} holds the source itself. Choose another destination.")


def _infer_format(opened: Opened, destination: str) -> str:
    if _names_a_file(destination):
        return "safetensors"
    if opened.format != "meshloom":
        return "meshloom"
    return "huggingface" if opened.huggingface else "safetensors"


def _names_a_file(destination: str) -> bool:
    return destination.endswith((safetensors_files.SUFFIX, safetensors_files.INDEX_SUFFIX))


def _separated(tensors: dict[str, Tensor], old: str, new: str) -> dict[str, Tensor]:
    return renamed(tensors, lambda name: name.replace(old, new), remedy="Change --separator, or add a --rename.")


def under(tensors: dict[str, Tensor], prefix: str | None) -> dict[str, Tensor]:
    if not prefix:
        return tensors
    prefix = prefix.rstrip("/") + "/"
    chosen = {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
    if not chosen:
        raise CheckpointError(f"no path starts with {prefix!r}. `meshloom checkpoint ls` shows the paths.")
    return chosen


@contextmanager
def _staged(destination: str, stem: str) -> Iterator[Path]:
    """Where to write the weights. The files beside them move to `destination` once all are complete."""
    if is_remote(destination):
        raise CheckpointError(f"safetensors are written to local paths only, not to {destination}")
    path = Path(destination).expanduser()
    if not _names_a_file(destination):
        path /= stem + safetensors_files.SUFFIX
    # Loaders prefer a single file to an index, so either would hide or be hidden by the other.
    single = path.with_name(path.name.removesuffix(".index.json"))
    for rival in (single, Path(f"{single}.index.json")):
        if rival.exists():
            raise _occupied(rival)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".meshloom-", dir=path.parent) as stage:
        yield Path(stage) / path.name
        files = sorted(os.listdir(stage), key=lambda file: file.endswith(safetensors_files.INDEX_SUFFIX))
        for file in files:
            if path.with_name(file).exists():
                raise _occupied(path.with_name(file))
        for file in files:
            os.replace(Path(stage) / file, path.with_name(file))


def _occupied(place: object) -> CheckpointError:
    return CheckpointError(f"{place} exists already. Remove it, or choose another destination.")
