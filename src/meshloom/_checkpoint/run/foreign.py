"""Recognize the checkpoints of other libraries by their names, so that their run is not taken for a new one."""

import re

from meshloom._checkpoint.errors import CheckpointError
from meshloom._checkpoint.io.store import Folder

# Files that only a checkpoint has, by who writes them.
_MARKS = {
    "Orbax": re.compile(r"_CHECKPOINT_METADATA|_METADATA|manifest\.ocdbt|commit_success\.txt"),
    "TensorFlow": re.compile(r".*\.data-\d+-of-\d+"),
    "PyTorch": re.compile(r".*\.distcp"),
    "Flax": re.compile(r"checkpoint_\d+"),
}
# Files that may as well be data, or weights to start from. They count only under the name of a checkpoint.
_ARRAYS = re.compile(r".*\.(safetensors|pt|pth|ckpt|bin|msgpack|npz|pkl|eqx|h5|keras)")
_NAMED = re.compile(
    r"\d+|((global_|train_|pytorch_)?(checkpoint|ckpt|step|epoch|iter|model|state|weight|param)s?|last|latest|best)"
    r"([^a-z].*)?",
    re.IGNORECASE | re.DOTALL,
)
_NUMBERED = re.compile(r".*\d", re.DOTALL)
_DEPTH = 4


def refuse_foreign(folder: Folder) -> None:
    """Raise if the folder holds what looks like the run of another library."""
    for file in folder.walk(_is_candidate, _DEPTH):
        top, name = file.partition("/")[0], file.rpartition("/")[2]
        author = _author(name) or (_NAMED.fullmatch(top) and _ARRAYS.fullmatch(name) and "another library")
        if author:
            raise CheckpointError(
                f"{folder} holds no Meshloom checkpoint, but {file!r} looks like one from {author}, and the run would "
                "start again. Read that with loop.restore or with its own library, and give the CheckpointManager "
                "a folder of its own."
            )


def _is_candidate(name: str) -> bool:
    return bool(_NAMED.fullmatch(name) or _NUMBERED.fullmatch(name) or _author(name))


def _author(name: str) -> str | None:
    return next((author for author, mark in _MARKS.items() if mark.fullmatch(name)), None)
