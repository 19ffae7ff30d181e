"""What training, loading and saving need to know of a family of language models."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax

from meshloom._checkpoint.importers.tensors import Tensor
from meshloom.models._layers import Params
from meshloom.models._tokens import Tokens


@dataclass(frozen=True, kw_only=True)
class Family:
    """Each function takes the model first. The model itself has `init`, `logits`, `generate` and `layouts`."""

    model: Any
    """Its class, which has `from_config`."""
    model_types: tuple[str, ...]
    """As a `config.json` names them."""
    from_tensors: Callable[[Any, Mapping[str, Tensor], object], Params]
    """Weights that read a checkpoint's tensors on demand. The last argument names the checkpoint in errors."""
    tensor_names: Callable[[Any, str], dict[str, tuple[int, ...]]]
    """The tensors in the leaf at a path, each with its index in the leaf's first dimensions."""
    output: Callable[[Any, Params, Tokens, jax.Array | None], tuple[jax.Array, jax.Array | None]]
    """With a key for dropout: the last layer's normed output, and the routing if the model has a balance loss."""
    head: Callable[[Any, Params], jax.Array]
    """The output matrix, `[vocabulary, width]`."""
    kept_values: Callable[[Any, int], int]
    """About how many values a block keeps for the backward pass, for each token of a row of that length."""
    projections: tuple[str, ...]
    """The names of the matrices that take an adapter."""
    tables: tuple[str, ...]
    """The names of those that have a row for each token."""
    stack: str
    """The name of the blocks."""
    is_transposed: bool = False
    """Whether a projection is stored as `[inputs, outputs]`."""
    prefers_stacked: bool = False
