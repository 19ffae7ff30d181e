"""What training, loading and saving need to know of a family of language models."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from meshloom._checkpoint.importers.tensors import Tensor
from meshloom._ops.head import log_probs
from meshloom.models._layers import Params, Patterns
from meshloom.models._tokens import Tokens

NO_LIMIT = 2**20
"""The context of a model that names none."""
UNTRAINED = "(untrained)"
"""The key of what a model saves with its weights, and no optimizer may change."""

Score = Callable[
    [Any, Params, Tokens, jax.Array | None, jax.Array | None, jax.Array, float], tuple[jax.Array, jax.Array | None]
]
"""With a key for dropout, the places of the targets unless each is in its own, the targets and a temperature: their
log-probabilities, and the routing if the model has a balance loss."""


@dataclass(frozen=True, kw_only=True)
class Family:
    """Each function takes the model first. The model itself has `logits`, `generate` and `layouts`."""

    model: Any
    """Its class, which has `from_config`."""
    model_types: tuple[str, ...]
    """As a `config.json` names them."""
    shapes: Callable[[Any], Params] = lambda model: jax.eval_shape(lambda: model.init(jax.random.key(0)))
    from_tensors: Callable[[Any, Mapping[str, Tensor], object], Params]
    """Weights that read a checkpoint's tensors on demand. The last argument names the checkpoint in errors."""
    tensor_names: Callable[[Any, str], dict[str, tuple[int, ...]]]
    """The tensors in the leaf at a path, each with its index in the leaf's first dimensions."""
    as_saved: Callable[[Any, dict[str, Tensor]], dict[str, Tensor]] = lambda model, tensors: tensors
    """Those tensors, where a published checkpoint has them in another form."""
    score: Score
    kept_values: Callable[[Any, int], int]
    """About how many values a block keeps for the backward pass, for each token of a row of that length."""
    projections: tuple[str, ...]
    """The names of the matrices that take an adapter."""
    tables: Callable[[Any], Sequence[str]]
    """The names of those that have a row for each token."""
    staged_layouts: Callable[[Any], Patterns]
    """The model's own, with the layers of every stack over the axis `stage`, an adapter's too."""
    packs: Callable[[Any], bool] = lambda model: True
    """Whether it keeps the texts of a row apart."""
    shares_openings: bool = True
    """Whether it reads texts that are laid out as a tree."""
    has_dropout: Callable[[Any], bool] = lambda model: any(x for name, x in vars(model).items() if "dropout" in name)
    is_transposed: bool = False
    """Whether a projection is stored as `[inputs, outputs]`."""
    prefers_stacked: Callable[[Any], bool] = lambda model: False


def scoring(output: Callable[..., tuple[jax.Array, Any]], head: Callable[[Any, Params], jax.Array]) -> Score:
    """`output` gives the last layer's normed output and the routing, and `head` the matrix `[vocabulary, width]`."""

    def score(
        model: Any, params: Params, tokens: Tokens, key: Any, places: Any, targets: jax.Array, temperature: float
    ) -> tuple[jax.Array, jax.Array | None]:
        x, routing = output(model, params, tokens, key)
        x = x if places is None else jnp.take_along_axis(x, places[..., None], 1, mode="clip")
        return log_probs(x if temperature == 1 else x / temperature, head(model, params), targets), routing

    return score


def staged(stack: str, model: Any) -> Patterns:
    """For a model with `dims`, whose blocks have the name `stack`."""
    in_layers = (pattern for pattern in model.layouts if model.dims[pattern][0] == "layers")
    return model.layouts | {name: ("stage", *model.layouts[name][1:]) for name in in_layers} | {stack: ("stage",)}
