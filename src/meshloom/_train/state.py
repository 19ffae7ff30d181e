"""A run's state: its weights, any adapters or reference, and the optimizer's slots."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

import jax
import jax.numpy as jnp

from meshloom._base.paths import flatten_with_paths
from meshloom._train.base import Base
from meshloom._train.step import State, Step
from meshloom.models import LoRA, quantize
from meshloom.models._registry import family_of


@dataclass(frozen=True, eq=False)
class Outline:
    """What the state holds, known before any weight is read."""

    base: Base
    model: Any
    lora: LoRA | None
    has_reference: bool
    is_narrow: bool = False
    """Whether frozen weights came in 16 bits, and are held so."""

    @cached_property
    def shapes(self) -> Any:
        family = family_of(self.model)
        return family.shapes(self.model) if family else jax.eval_shape(lambda: self.base.weights(self.model))

    @property
    def weights(self) -> int:
        return _count(self.shapes)

    @cached_property
    def trained_weights(self) -> int:
        return _count(jax.eval_shape(self._adapters, self.shapes)) if self.lora else self.weights

    @cached_property
    def frozen_bytes(self) -> int:
        if not (self.lora or self.has_reference):
            return 0
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(jax.eval_shape(self._frozen, self.shapes)))

    def maker(self, step: Step, *, is_resumed: bool) -> Callable[[], State]:
        """A function, so that what it computes is made in shards. A run that resumes reads no weights."""
        given = None if is_resumed else self.base.weights(self.model)

        def state() -> State:
            params = _zeros(self.shapes) if is_resumed else given
            params = self.model.init(jax.random.key(step.seed)) if params is None else params
            made = {"params": params}
            if self.lora:
                made["adapters"] = _zeros(self._adapters(params)) if is_resumed else self._adapters(params)
            if self.lora or self.has_reference:
                made["params" if self.lora else "reference"] = self._frozen(params)
            return made | {"optimizer": step.optimizer(0.0).init(_zeros(made[step.trained]))}

        return state

    def _frozen(self, params: Any) -> Any:
        params = jax.tree.map(lambda x: x.astype(jnp.dtype(self.base.dtype)), params) if self.is_narrow else params
        return quantize(params, kind) if (kind := self.base.settings.quantize) else params

    def _adapters(self, params: Any) -> Any:
        """With the tables, if they have new tokens to learn."""
        family = family_of(self.model)
        assert self.lora and family
        adapters = self.lora.init(params, self.base.settings.seed or 0)
        tables = family.tables(self.model) if self.base.has_new_tokens else ()
        for path, leaf in zip(*flatten_with_paths(params)[:2], strict=True):
            *outer, name = path.split("/")
            if outer and outer[-1] in tables:
                reduce(lambda holder, key: holder.setdefault(key, {}), outer, adapters)[name] = leaf
        return adapters


def _count(tree: Any) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(tree))


def _zeros(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), tree)
