"""Tell which library wrote the files at a path, and open them with its reader."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from meshloom._checkpoint.errors import CheckpointError
from meshloom._checkpoint.importers import keras_files, orbax_files, safetensors_files, tensorflow_files
from meshloom._checkpoint.importers.tensors import Tensor, reported
from meshloom._checkpoint.io.store import Folder, Location, as_named
from meshloom._checkpoint.run import runs

# In order of preference, for a folder that holds one model in several formats.
_FINDERS = {
    "safetensors": safetensors_files.find,
    "orbax": orbax_files.find,
    "tensorflow": tensorflow_files.find,
    "keras": keras_files.find,
}


@dataclass(frozen=True)
class Opened:
    format: str
    path: str
    tensors: dict[str, Tensor]
    notes: list[str] = field(default_factory=list)
    huggingface: dict[str, Any] | None = None
    """What `meshloom train` recorded for an export."""


class Found(NamedTuple):
    format: str
    path: str

    def __str__(self) -> str:
        return self.path

    def open(self, *, readable_names: bool = True) -> Opened:
        """List the arrays. `readable_names` concerns only TensorFlow's."""
        path = Path(self.path)
        if self.format == "safetensors":
            return Opened(*self, safetensors_files.read(path))
        if self.format == "tensorflow":
            return Opened(*self, *tensorflow_files.read(path, readable_names=readable_names))
        return Opened(*self, *(keras_files if self.format == "keras" else orbax_files).read(path))


def find(location: Location) -> Found | None:
    """Another library's checkpoint on a local disk. None if there is none, or if one of Meshloom's is there too."""
    folder = Folder(location)
    if folder.remote:
        return None
    path = as_named(location)
    with reported(f"cannot read {path}", OSError):
        if path.is_dir() and (runs.is_checkpoint(folder) or runs.run_in(folder) is not None):
            return None
        for format, finder in _FINDERS.items():
            if found := finder(path):
                return Found(format, str(found))
        if path.is_file():
            raise CheckpointError(
                f"there is no checkpoint at {path}. The single files that Meshloom reads end in .safetensors, "
                ".weights.h5 or .keras. It never opens a pickle, such as PyTorch's .pt and .bin files: load that with "
                "its own library, and save it as safetensors."
            )
    return None
