"""The table from ATen's operations to JAX.

A function takes the first argument of the operation's schema by position, and the others by their names. It serves only
the overloads whose arguments it names, so no argument is ever ignored or taken for another. It may also ask for `like`,
the shape and type of the first result, and for `key`. Each result is cast to the type that PyTorch gives it.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

Function = TypeVar("Function", bound=Callable[..., Any])
Like = jax.ShapeDtypeStruct
Number = jax.Array | float
Ints = tuple[int, ...]

KEPT = "costly"
"""The name of the values that the backward pass of a rolled block does not compute again."""


@dataclass(frozen=True, eq=False)
class Lowering:
    function: Callable[..., Any]
    operands: Literal["wide", "result"] | None = None
    """The type that tensors are given in: the result's, or that but at least 32 bits, as PyTorch computes."""
    is_costly: bool = False
    writes: tuple[str, ...] = ()
    """The arguments that it changes, though its schema does not say so. Their new values follow its results."""
    draws: Callable[[Mapping[str, Any]], object] = lambda arguments: True
    """For a function that takes `key`, whether it needs one for these arguments."""

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    def asks_for(self, name: str) -> bool:
        return name in self.signature.parameters

    def takes(self, names: tuple[str, ...]) -> bool:
        given = dict.fromkeys((*names, *filter(self.asks_for, ("like", "key", "strides"))))
        try:
            self.signature.bind(None, **given)
        except TypeError:
            return False
        return True


TABLE: dict[str, list[Lowering]] = defaultdict(list)
"""By an operation's name, or by that and an overload's."""


def lowers(names: str, **traits: Any) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        for name in names.split():
            TABLE[name].append(Lowering(function, **traits))
        return function

    return register


def wide(dtype: Any) -> np.dtype:
    return np.dtype(np.float32 if jnp.issubdtype(dtype, jnp.floating) and np.dtype(dtype).itemsize < 4 else dtype)


def widened(x: jax.Array) -> jax.Array:
    return x.astype(wide(x.dtype))


def is_inexact(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact)


def axis_of(dim: int, x: Any) -> int:
    """PyTorch lets a scalar have the dimensions 0 and -1."""
    return dim % max(len(x.shape), 1)


def carrying(value: jax.Array, other: jax.Array) -> jax.Array:
    """`value`, with the gradient going to `other`."""
    return _carrying(jax.lax.stop_gradient(value), other) if is_inexact(value) else value


@jax.custom_jvp
def _carrying(value: jax.Array, other: jax.Array) -> jax.Array:
    return value


_carrying.defjvp(lambda primals, tangents: (_carrying(*primals), tangents[1]))
