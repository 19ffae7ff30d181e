"""The names that Hugging Face checkpoints give the weights."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import jax

from meshloom._base.paths import flatten_with_paths
from meshloom._checkpoint.importers.tensors import Tensor
from meshloom._layout.lazy import Lazy
from meshloom.models._files import checked_tensor, lazy_weight
from meshloom.models._layers import Params

if TYPE_CHECKING:
    from meshloom.models._gpt2.model import GPT2


def tensor_names(model: "GPT2", path: str) -> dict[str, tuple[int, ...]]:
    name = path.replace("/", ".")
    start, blocks, rest = f".{name}".partition(".h.")
    if not (model.stacked and blocks):
        return {name: ()}
    return {f"{start}.h.{layer}.{rest}"[1:]: (layer,) for layer in range(model.layers)}


def from_tensors(model: "GPT2", tensors: Mapping[str, Tensor], source: object) -> Params:
    stored = {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()}
    if any(name.startswith(f"h.{model.layers}.") for name in stored):
        raise ValueError(f"{source} holds more than the {model.layers} layers that config.json gives")

    def leaf(path: str, shape: tuple[int, ...]) -> Lazy:
        names = tensor_names(model, path.removeprefix("transformer/")).items()
        return lazy_weight({i: checked_tensor(stored.get(n), n, shape[len(i) :], source) for n, i in names}, shape)

    paths, leaves, structure = flatten_with_paths(jax.eval_shape(lambda: model.init(jax.random.key(0))))
    return structure.unflatten([leaf(path, x.shape) for path, x in zip(paths, leaves, strict=True)])
