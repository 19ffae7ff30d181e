"""Low-rank adapters: a tree shaped like the weights', which holds two thin matrices for each projection."""

import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from meshloom._base.counts import checked_count
from meshloom._base.paths import flatten_with_paths
from meshloom.models._family import UNTRAINED
from meshloom.models._layers import Dropout, Params
from meshloom.models._registry import FAMILIES
from meshloom.models._settings import check_positive, fill_rates
from meshloom.models._transformers.model import STACK

_FAMILY_BY_PROJECTION = {name: family for family in FAMILIES for name in family.projections}


@dataclass(frozen=True)
class LoRA:
    """Low-rank adapters for a causal language model, with the meaning that PEFT gives to their settings.

    Raises:
        ValueError: A setting is out of range.

    Example:
        ```python
        import jax
        import meshloom as ml

        model = ml.models.Llama(vocabulary=32, context=8, width=8, layers=1, heads=2)
        params, lora = model.init(jax.random.key(0)), ml.models.LoRA(2, alpha=4, targets=["q_proj", "v_proj"])
        gradients = jax.grad(lambda adapters: model.loss(lora.apply(params, adapters), [[1, 2, 3]]))(lora.init(params))
        ```
    """

    rank: int
    """The inner size of each pair of matrices."""
    alpha: float | None = None
    """An adapter's result is scaled by `alpha / rank`. None means `rank`."""
    dropout: float = 0.0
    """The rate of dropout on an adapter's input, in calls of `apply` that are given a key."""
    targets: Sequence[str] | None = None
    """The projections to adapt, such as "q_proj". None means all in the blocks, but for a mixture's experts."""

    def __post_init__(self) -> None:
        checked_count("rank", self.rank)
        object.__setattr__(self, "alpha", self.rank if self.alpha is None else self.alpha)
        check_positive("alpha", self.alpha)
        fill_rates(self)
        if self.targets is not None:
            names = (self.targets,) if isinstance(self.targets, str) else tuple(self.targets)
            object.__setattr__(self, "targets", names)

    def init(self, params: Params, seed: int = 0) -> Params:
        """Adapters that change nothing yet, as each `lora_B` is zero. A seed gives the same values stacked or not.

        Args:
            params: The model's weights, or only their shapes.
            seed: For the values of each `lora_A`.

        Returns:
            Float32 NumPy arrays, under the paths of their projections.

        Raises:
            ValueError: A target is not a projection of this model.

        Example:
            ```python
            import jax
            import meshloom as ml

            model = ml.models.GPT2(vocabulary=32, context=8, width=8, layers=1, heads=2)
            adapters = ml.models.LoRA(2).init(model.init(jax.random.key(0)))
            assert adapters["transformer"]["h"][0]["attn"]["c_attn"]["lora_B"]["weight"].shape == (24, 2)
            ```
        """
        present = {key for path in flatten_with_paths(params)[0] for key in path.split("/")}
        known = (
            _matrices_in_blocks(params) if UNTRAINED in params else [x for x in _FAMILY_BY_PROJECTION if x in present]
        )
        targets = known if self.targets is None else self.targets
        if not targets or set(targets) - set(known):
            raise ValueError(f"LoRA's targets are {list(targets)}; choose from this model's projections, {known}")
        generator = np.random.default_rng(seed)

        def values(path: str, shape: tuple[int, ...]) -> np.ndarray:
            if "lora_B" in path:
                return np.zeros(shape, np.float32)
            return (generator.uniform(-1, 1, shape) / np.sqrt(shape[-1])).astype(np.float32)

        paths, leaves, structure = flatten_with_paths(self._outline(params, targets, UNTRAINED not in params))
        layer_by_layer = sorted(zip(paths, leaves, strict=True), key=lambda pair: re.sub(r"/\d+/", "/", pair[0]))
        drawn = {path: values(path, leaf.shape) for path, leaf in layer_by_layer}
        return structure.unflatten([drawn[path] for path in paths])

    def apply(self, params: Params, adapters: Params, *, key: jax.Array | None = None) -> Params:
        """The weights that the model runs with. Nothing is merged, so the frozen weights get no gradient.

        Args:
            params: The model's weights.
            adapters: From `init`. Any other leaf in it takes the place of the weight at the same path.
            key: A PRNG key, which turns dropout on. Give another at each step.

        Returns:
            `params` with the adapters beside their projections, for any method of the model, or for `save`.

        Example:
            ```python
            import jax
            import meshloom as ml

            model, lora = ml.models.GPT2(vocabulary=32, context=8, width=8, layers=1, heads=2), ml.models.LoRA(2)
            params = model.init(jax.random.key(0))
            assert model.loss(lora.apply(params, lora.init(params)), [[1, 2]]) == model.loss(params, [[1, 2]])
            ```
        """
        numbers, scale = itertools.count(), (self.alpha or self.rank) / self.rank

        def joined(weights: Any, more: Any) -> Any:
            if isinstance(more, list):
                return list(map(joined, weights, more))
            if not isinstance(more, dict):
                return more
            if "lora_B" not in more:
                return weights | {name: joined(weights[name], more[name]) for name in sorted(more)}
            up = more["lora_B"]["weight"]
            more = more | {"lora_B": {"weight": up * scale}} if scale != 1 else more
            if key is None or not self.dropout:
                return weights | more
            keys = jax.random.split(jax.random.fold_in(key, next(numbers)), math.prod(up.shape[:-2]))
            return (
                weights | more | {"lora_dropout": Dropout(keys.reshape(up.shape[:-2] + keys.shape[1:]), self.dropout)}
            )

        return joined(params, adapters)

    def _outline(self, params: Any, targets: Sequence[str], is_ours: bool, name: str = "") -> Any:
        if isinstance(params, list):
            return [self._outline(layer, targets, is_ours) for layer in params]
        if not isinstance(params, dict):
            return None
        if name not in targets or "weight" not in params:
            return {
                key: found for key, inner in params.items() if (found := self._outline(inner, targets, is_ours, key))
            }
        *layers, outputs, inputs = params["weight"].shape
        if is_ours and _FAMILY_BY_PROJECTION[name].is_transposed:
            outputs, inputs = inputs, outputs
        shapes = {"lora_A": (*layers, self.rank, inputs), "lora_B": (*layers, outputs, self.rank)}
        return {key: {"weight": jax.ShapeDtypeStruct(shape, np.float32)} for key, shape in shapes.items()}


def _matrices_in_blocks(params: Params) -> list[str]:
    """For a model of Transformers. A mixture's router is left out."""
    found = (
        path.split("/")[-2]
        for path, leaf in zip(*flatten_with_paths(params)[:2], strict=True)
        if re.search(r"/\d+(-\d+)?/.*/weight$", path) and len(leaf.shape) == 2 + bool(STACK.search(path))
    )
    return [name for name in dict.fromkeys(found) if name not in ("gate", "router") and not name.isdigit()]
