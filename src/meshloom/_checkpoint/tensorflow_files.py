"""TensorFlow checkpoints, read through TensorFlow."""

import os
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from meshloom._checkpoint import dtypes
from meshloom._checkpoint.errors import CheckpointError
from meshloom._checkpoint.tensors import Tensor


def find(path: Path) -> Path | None:
    """The prefix that `path` is, or is the index of, or the folder that says which prefix is its newest."""
    if path.suffix == ".index" and path.is_file():
        return path.with_suffix("")
    for prefix in (path, path / "variables" / "variables"):
        if Path(f"{prefix}.index").is_file():
            return prefix
    return path if (path / "checkpoint").is_file() else None


def read(prefix: Path) -> tuple[dict[str, Tensor], list[str]]:
    """The numeric tensors by key, and the keys of the others, such as the object graph."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    try:
        import tensorflow as tf
    except ImportError:
        raise ImportError(f"{prefix} is a TensorFlow checkpoint. To read it you need: pip install tensorflow") from None

    def explained(call: Any, argument: str) -> Any:
        try:
            return call(argument)
        except (tf.errors.OpError, RuntimeError, IndexError, ValueError) as error:
            raise CheckpointError(f"TensorFlow cannot read {argument!r}: {error}") from None

    reader = explained(tf.train.load_checkpoint, str(prefix))
    shapes = reader.get_variable_to_shape_map()
    tensors, skipped = {}, []
    for key, tf_dtype in sorted(reader.get_variable_to_dtype_map().items()):
        dtype: np.dtype | None = dtypes.named(tf_dtype.name)
        if dtype is None:
            skipped.append(key)
        else:
            load = partial(explained, lambda key: np.asarray(reader.get_tensor(key)), key)
            tensors[key] = Tensor(tuple(shapes[key]), dtype, load)
    return tensors, skipped
