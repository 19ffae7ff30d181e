"""Between a tree of weights and the tensors of a Transformers checkpoint, which has one for each layer and expert."""

import itertools
import re
from collections.abc import Mapping

import numpy as np

from meshloom._base.paths import flatten_with_paths
from meshloom._checkpoint.importers.tensors import Tensor
from meshloom._layout.lazy import Lazy
from meshloom.models._files import checked_tensor, lazy_weight
from meshloom.models._layers import Params
from meshloom.models._llama import weights
from meshloom.models._llama.settings import Settings

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_ROWS_COMPARED = 1024


def tensor_names(model: Settings, path: str) -> dict[str, tuple[int, ...]]:
    """The tensors in the leaf at `path`, an adapter's too, each with its index in the leaf's first dimensions.

    In a stacked model of two layers, `model/layers/mlp/up_proj/weight` gives
    `{"model.layers.0.mlp.up_proj.weight": (0,), "model.layers.1.mlp.up_proj.weight": (1,)}`.
    """
    counts = {"layers": model.layers if model.stacked else None, "experts": model.experts}
    keys = path.split("/")
    pattern = ".".join(f"{key}.{{}}" if counts.get(key) else key for key in keys)
    indices = itertools.product(*(range(count) for key in keys if (count := counts.get(key))))
    return {pattern.format(*index): index for index in indices}


def from_tensors(model: Settings, tensors: Mapping[str, Tensor], source: object) -> Params:
    """The tree, with float32 leaves that read from `tensors` on demand. `source` names them in errors."""
    unused = _respelled(tensors)
    if model.tied and _HEAD in unused:
        head = unused.pop(_HEAD)
        if not _are_equal(unused.setdefault(_EMBEDDING, head), head):
            raise ValueError(f"config.json ties {_HEAD} to the embedding, but in {source} they differ; give tied=False")

    def take(name: str, shape: tuple[int, ...]) -> Tensor:
        return checked_tensor(unused.pop(name, None), name, shape, source)

    def leaf(path: str, shape: tuple[int, ...]) -> Lazy:
        pieces = {index: take(name, shape[len(index) :]) for name, index in tensor_names(model, path).items()}
        return lazy_weight(pieces, shape)

    paths, shapes, structure = flatten_with_paths(weights.outline(model))
    params = structure.unflatten([leaf(path, x.shape) for path, x in zip(paths, shapes, strict=True)])
    # Other heads are left out, and old checkpoints hold the rotary frequencies.
    if extra := [name for name in unused if name.startswith("model.") and not name.endswith(".inv_freq")]:
        raise ValueError(f"{source} holds the tensor {min(extra)}, for which config.json gives the model no place")
    return params


def _respelled(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """By the names of published files. Transformers 5 may also save all experts in one tensor, gate above up."""

    def expert(tensor: Tensor, number: int, part: int, parts: int) -> Tensor:
        rows = tensor.shape[1] // parts
        index = number, slice(part * rows, (part + 1) * rows)
        return Tensor((rows, tensor.shape[2]), tensor.dtype, lambda: tensor.load()[index])

    found = {}
    for name, tensor in tensors.items():
        name = re.sub(r"^(?=layers\.|norm\.|embed_tokens\.)", "model.", name)
        name = re.sub(r"\.mlp\.(?=gate\.|experts\.)", ".block_sparse_moe.", name)
        fused = re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj", name)
        if fused is None or len(tensor.shape) != 3:
            found[name] = tensor
            continue
        parts = ("w2",) if fused[2] == "down" else ("w1", "w3")
        for number, (part, key) in itertools.product(range(tensor.shape[0]), enumerate(parts)):
            found[f"{fused[1]}.{number}.{key}.weight"] = expert(tensor, number, part, len(parts))
    return found


def _are_equal(one: Tensor, other: Tensor) -> bool:
    if one is other or one.shape != other.shape:
        return one is other
    parts = (slice(start, start + _ROWS_COMPARED) for start in range(0, one.shape[0], _ROWS_COMPARED))
    return all(np.array_equal(one.load()[part], other.load()[part]) for part in parts)
