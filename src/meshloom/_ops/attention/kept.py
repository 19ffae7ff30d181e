"""Use a library's kernel with results that were kept, where it would compute its own for the backward pass."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp


class Differentiated:
    """The pullback of `attend(q, k, v)` holds the result, and the logarithms of the rows' sums."""

    def __init__(self, attend: Callable[..., jax.Array], operands: Sequence[jax.Array]) -> None:
        self.out, pull_back = jax.vjp(attend, *operands)
        self._leaves, self._structure = jax.tree.flatten(pull_back)
        floats = (x for x in self._leaves if jnp.issubdtype(x.dtype, jnp.floating) and x.size)
        computed = sorted((x for x in floats if all(x is not given for given in operands)), key=jnp.ndim)
        assert [x.ndim for x in computed] == [self.out.ndim - 1, self.out.ndim], "the kernel keeps other residuals"
        self.total, self._kept_out = computed

    def pull_back(self, out: jax.Array, total: jax.Array, cotangent: jax.Array) -> Any:
        """The kernel's forward pass is then dead code. On a ring these are of all keys, which it could not work out."""
        kept = {id(self._kept_out): out, id(self.total): total}
        return jax.tree.unflatten(self._structure, [kept.get(id(x), x) for x in self._leaves])(cotangent)
