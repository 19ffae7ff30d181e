"""The files of a published model, in a folder or on the Hugging Face hub."""

import json
import os
import re
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import jax
import numpy as np

from meshloom._checkpoint.importers.tensors import Tensor
from meshloom._layout.lazy import Index, Lazy

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "tokenizer.model",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    "generation_config.json",
)


def fetch(source: str | os.PathLike[str], *patterns: str, revision: str | None = None) -> Path:
    """The model's folder. From the hub, only the files that match `patterns` are downloaded."""
    folder = Path(source).expanduser()
    if folder.is_dir():
        return folder
    if folder.exists():
        raise NotADirectoryError(f"{source} is a file; name the folder that holds it and config.json")
    if not isinstance(source, str) or not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", source, re.ASCII):
        raise FileNotFoundError(f"there is no folder {source}")
    try:
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils import are_progress_bars_disabled, disable_progress_bars
    except ImportError:
        raise ImportError(
            f"{source} is not a folder, and to download it you need: pip install huggingface_hub"
        ) from None
    try:
        # Only weights take long enough to want a bar.
        is_quiet = not any("safetensors" in pattern for pattern in patterns) and not are_progress_bars_disabled()
        with disable_progress_bars() if is_quiet else nullcontext():
            return Path(snapshot_download(source, revision=revision, allow_patterns=list(patterns)))
    except OSError as error:
        reason = " ".join(str(error).split())
        raise OSError(f"{source} is not a folder, and the hub did not supply it: {reason}") from error


def tokenizer_files(folder: Path | None) -> dict[str, bytes]:
    """By their paths in the folder."""
    if folder is None:
        return {}
    files = (file for pattern in TOKENIZER_FILES for file in sorted(folder.glob(pattern)))
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def code_files(folder: str | None) -> dict[str, bytes]:
    return {} if folder is None else {file.name: file.read_bytes() for file in sorted(Path(folder).glob("*.py"))}


def as_json(value: object) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()


def fetch_config(folder: Path, source: object) -> dict[str, Any]:
    file = folder / "config.json"
    if not file.is_file():
        adapter = "; for an adapter, export the merged model" * file.with_name("adapter_config.json").exists()
        raise FileNotFoundError(f"{source} has no config.json, so it is not a Hugging Face model's folder{adapter}")
    return read_json(file)


def read_json(file: Path) -> dict[str, Any]:
    try:
        value = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{file} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{file} must hold a JSON object")
    return value


def checked_tensor(tensor: Tensor | None, name: str, shape: tuple[int, ...], source: object) -> Tensor:
    """The weight that the config calls for. `source` names the checkpoint in errors."""
    if tensor is None:
        raise ValueError(f"{source} lacks the tensor {name}, which config.json calls for")
    if not jax.dtypes.issubdtype(tensor.dtype, np.floating) or tensor.dtype.itemsize < 2:
        raise ValueError(f"{name} in {source} is {tensor.dtype}; quantized weights cannot be loaded")
    if tensor.shape != shape:
        raise ValueError(f"{name} in {source} is {tensor.shape}, but config.json calls for {shape}")
    return tensor


def lazy_weight(pieces: Mapping[tuple[int, ...], Tensor], shape: tuple[int, ...]) -> Lazy:
    """A float32 leaf that reads its tensors on demand. `pieces` has them by their index in its first dimensions."""
    rank = len(next(iter(pieces)))

    def fill(index: Index, out: np.ndarray) -> None:
        for place in np.ndindex(out.shape[:rank]):
            stored = tuple(part.start + offset for part, offset in zip(index, place, strict=False))
            out[place] = pieces[stored].load()[index[rank:]]

    return Lazy(shape, np.dtype(np.float32), fill)
