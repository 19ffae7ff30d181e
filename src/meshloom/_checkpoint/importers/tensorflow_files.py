"""TensorFlow checkpoints, read through TensorFlow."""

import os
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from meshloom._checkpoint.format import dtypes
from meshloom._checkpoint.importers.tensors import Listing, Tensor, library, reported

_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
_VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"
_SLOT = "/.OPTIMIZER_SLOT/"


def find(path: Path) -> Path | None:
    """The prefix that `path` is, or is the index of, or the folder that says which prefix is its newest."""
    if path.suffix == ".index" and path.is_file():
        return path.with_suffix("")
    for prefix in (path, path / "variables" / "variables"):
        if Path(f"{prefix}.index").is_file():
            return prefix
    return path if (path / "checkpoint").is_file() else None


def read(prefix: Path, *, readable_names: bool) -> Listing:
    """The numeric tensors, by their keys or by names from the object graph."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    tf = library("tensorflow", "tensorflow", f"{prefix} is a TensorFlow checkpoint")
    from google.protobuf.message import DecodeError

    errors = (tf.errors.OpError, RuntimeError, IndexError, ValueError, DecodeError)

    def load(key: str) -> np.ndarray:
        with reported(f"TensorFlow cannot read {key!r}", *errors):
            return np.asarray(reader.get_tensor(key))

    with reported(f"TensorFlow cannot read {str(prefix)!r}", *errors):
        reader = tf.train.load_checkpoint(str(prefix))
        shapes = reader.get_variable_to_shape_map()
        # A checkpoint of TensorFlow 1 has no graph, and its keys are the variables' names already.
        names = _names(reader.get_tensor(_GRAPH), list(shapes)) if readable_names and _GRAPH in shapes else {}
    tensors, notes = {}, []
    for key, tf_dtype in sorted(reader.get_variable_to_dtype_map().items()):
        dtype = dtypes.named(tf_dtype.name)
        if dtype is None:
            notes.append(f"left out {key}: not numeric")
        else:
            tensors[names.get(key, key)] = Tensor(tuple(shapes[key]), dtype, partial(load, key))
    return tensors, notes


def _names(graph: bytes, keys: list[str]) -> dict[str, str]:
    """By key: the variable's own name, if that has a layer in it and is unique, and else its attributes' path."""
    from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph

    nodes: list[Any] = list(TrackableObjectGraph.FromString(graph).nodes)
    own = {value.checkpoint_key: value.full_name for node in nodes for value in node.attributes}
    uses = Counter(own.values())

    def name(key: str) -> str:
        # A slot's own name does not say which slot it is, and under its weight's it could not be a leaf of a tree.
        weight, is_slot, slot = key.partition(_SLOT)
        if is_slot:
            return f"{slot.removesuffix(_VALUE)}/{name(weight + _VALUE)}"
        return own[key] if "/" in own.get(key, "") and uses[own[key]] == 1 else key.removesuffix(_VALUE)

    names = {key: name(key) for key in keys}
    takers = Counter(names.values())
    return {key: new for key, new in names.items() if takers[new] == 1}
