"""Choose the weights of a model that are worth holding in fewer bits."""

from typing import Any

import jax

from meshloom._base.paths import path_text
from meshloom.models._family import UNTRAINED
from meshloom.models._layers import Params
from meshloom.models._quantized import KINDS, quantized
from meshloom.models._registry import FAMILIES

_MATRICES = frozenset(name for family in FAMILIES for name in family.projections) | {"w1", "w2", "w3"}


def quantize(params: Params, kind: str) -> Params:
    """Hold the projections of a `Llama` or a `GPT2` in 8 or 4 bits, to train adapters beside them.

    Each block of 64 numbers in a row gets a float32 scale. Tables, norms and biases stay as they are. The model's
    methods, `LoRA` and `save` take the result in place of `params`.

    Args:
        params: The weights. Those from `load(..., lazy=True)` are quantized as a `Loop` reads them.
        kind: "int8", or "nf4", which is QLoRA's type of 4 bits.

    Returns:
        `params`, with a pair of leaves, `codes` and `scales`, for each projection's weight. They take no gradient.

    Raises:
        ValueError: `kind` is unknown, or these are the weights of another model.

    Example:
        ```python
        import jax
        import meshloom as ml

        model = ml.models.Llama(vocabulary=32, context=8, width=64, layers=1, heads=2)
        frozen, lora = ml.models.quantize(model.init(jax.random.key(0)), "nf4"), ml.models.LoRA(2)
        gradients = jax.grad(lambda adapters: model.loss(lora.apply(frozen, adapters), [[1, 2, 3]]))(lora.init(frozen))
        ```
    """
    if kind not in KINDS:
        raise ValueError(f"kind is one of {', '.join(map(repr, KINDS))}, not {kind!r}")

    def narrowed(keys: Any, leaf: Any) -> Any:
        *_, module, name = "", *path_text(keys).split("/")
        return quantized(leaf, kind) if name == "weight" and module in _MATRICES else leaf

    made = jax.tree.map_with_path(narrowed, params)
    if UNTRAINED in params or len(jax.tree.leaves(made)) == len(jax.tree.leaves(params)):
        raise ValueError("only the weights of a Llama, Mistral, Mixtral, Qwen or GPT-2 can be quantized, and only once")
    return made
