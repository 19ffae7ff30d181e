"""Mixtral's feed-forward layer. Tokens are sorted by expert, so none is dropped and none is padded.

A sort of the whole batch would send every token to every device. So the sort and the products are one kernel with a
rule of its own, and each device sorts its own tokens among its own experts.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from meshloom._base.paths import flatten_with_paths
from meshloom._compiler.backends import backend_of
from meshloom._graph.factors import Dim, Factor, Factors, Kind, Tiles
from meshloom._graph.graph import Node
from meshloom._graph.kernels import Kernel, call, varying_alike
from meshloom.models._layers import Params, cast
from meshloom.models._llama.parts import gated, project

_BY_GROUP = lax.RaggedDotDimensionNumbers((((1,), (2,)), ((), ())), [0], [0])
_NOT_CHOSEN = -1
_LANES = 128
Product = Callable[..., jax.Array]
# Rows, tokens, experts and the hidden width. A dot is a dimension that stays whole.
_TOKENS, _SHARES = "bt.", "bte"
_WEIGHTS = {"w2/weight": "e.f", "w2/lora_A/weight": "e.f"} | {
    f"{name}/{leaf}": "ef." for name in ("w1", "w3") for leaf in ("weight", "lora_B/weight")
}


def mixture(params: Params, x: jax.Array, per_token: int) -> tuple[jax.Array, jax.Array]:
    """The result, and the routing, `[rows, tokens, 2, experts]`: whether each is chosen, and its probability."""
    scores = project(params["gate"], x).astype(jnp.float32)
    is_chosen = _best(scores, per_token).any(-2)
    shares = jnp.where(is_chosen, jax.nn.softmax(jnp.where(is_chosen, scores, -jnp.inf)), _NOT_CHOSEN)
    paths, weights, structure = flatten_with_paths(cast(params["experts"], x.dtype))
    terms = (_TOKENS, _SHARES, *(_WEIGHTS.get(path, "e..") for path in paths))
    routing = jnp.stack([is_chosen.astype(jnp.float32), jax.nn.softmax(scores)], -2)
    return _run(_Experts(per_token, structure, terms), varying_alike(x, shares, *weights)), routing


def _best(scores: jax.Array, count: int) -> jax.Array:
    """`[rows, tokens, count, experts]`, true at each token's first choice, its second, and so on."""
    chosen = lax.top_k(lax.stop_gradient(scores), count)[1]
    return chosen[..., None] == lax.broadcasted_iota(jnp.int32, (*chosen.shape, scores.shape[-1]), 3)


@dataclass(frozen=True)
class _Experts(Kernel):
    """The kernel. It takes tokens, their shares and the weights, and gives float32, as results may be partial sums."""

    per_token: int
    structure: Any
    """Of the weights."""
    terms: tuple[str, ...]
    """The dimensions of those operands."""
    backward: bool = False
    """Whether to take the output's cotangent as well, and give the gradients of the other operands."""

    def results(self, *operands: Any) -> Sequence[jax.ShapeDtypeStruct]:
        # As any bfloat16 product, a weight's gradient may be rounded on each device.
        made = enumerate(operands[: -1 if self.backward else 1])
        return [jax.ShapeDtypeStruct(x.shape, x.dtype if i > 1 and x.dtype == jnp.bfloat16 else "f4") for i, x in made]

    def compute(self, platform: str, *operands: jax.Array) -> Sequence[jax.Array]:
        has_kernel = backend_of(platform).skips_groups
        mix = partial(self._mix, _by_kernel if has_kernel else _by_ragged_dot)
        # Products of bfloat16 are exact at the default precision, and a TPU's kernels refuse any other for them.
        is_default = has_kernel and operands[0].dtype == jnp.bfloat16
        with jax.default_matmul_precision(None if is_default else self.precision):
            found = jax.vjp(mix, *operands[:-1])[1](operands[-1]) if self.backward else [mix(*operands)]
        return [x.astype(like.dtype) for x, like in zip(found, self.results(*operands), strict=True)]

    def mapped(self, size: int, operands: Sequence[jax.Array], flags: Sequence[bool]) -> Sequence[jax.Array]:
        def one(i: jax.Array) -> list[jax.Array]:
            return call(self, *(x[i] if flag else x for x, flag in zip(operands, flags, strict=True)))

        return lax.map(one, jnp.arange(size))

    def factors(self, node: Node) -> Factors:
        terms = (*self.terms, _TOKENS) if self.backward else self.terms
        made = self.terms if self.backward else (_TOKENS,)
        factors = {
            name: Factor(size, Kind.PARALLEL if all(name in each for each in made) else Kind.REDUCED)
            for term, value in zip(terms, node.inputs, strict=True)
            for name, size in zip(term, value.shape, strict=True)
        }

        def dims(terms: Sequence[str]) -> list[list[Dim]]:
            return [[() if name == "." else (factors[name],) for name in term] for term in terms]

        return Factors(dims(terms), dims(made), self._on_tiles)

    def flops(self, node: Node) -> int:
        x, shares, *weights = node.inputs[: len(self.terms)]
        of_expert = sum(weight.size for weight in weights) // shares.shape[-1]
        # The backward pass makes two of the three products again.
        return 2 * math.prod(x.shape[:2]) * self.per_token * of_expert * (8 if self.backward else 3) // 3

    def _on_tiles(self, tiles: Tiles, *operands: jax.Array) -> Sequence[jax.Array]:
        fills = [0, _NOT_CHOSEN] + [0] * (len(operands) - 2)
        return call(self, *(tiles.masked(i, x, fills[i], parallel_too=True) for i, x in enumerate(operands)))

    def _mix(self, multiply: Product, x: jax.Array, shares: jax.Array, *weights: jax.Array) -> jax.Array:
        experts, count = self.structure.unflatten(weights), shares.shape[-1]
        is_chosen = _best(shares, min(self.per_token, count)) & (shares != _NOT_CHOSEN)[:, :, None]
        # Where another device has the expert, the row goes last, beyond every group, and comes out undefined.
        is_here = is_chosen.any(-1, keepdims=True)
        order = jnp.argsort(jnp.where(is_here[..., 0], is_chosen.argmax(-1), count).ravel())
        places, sizes = jnp.argsort(order), is_chosen.sum((0, 1, 2), jnp.int32)
        product = partial(multiply, sizes=sizes)

        def by_expert(choices: jax.Array) -> jax.Array:
            return _permute(choices.reshape(len(order), -1), order, places)

        copies = jnp.where(is_here, x[:, :, None], 0)
        rows, scales = by_expert(copies), by_expert(jnp.where(is_chosen, shares[:, :, None], 0).sum(-1))
        # Scaled here, the shares' gradient does not need the last product.
        hidden = gated(project(experts["w1"], rows, product), project(experts["w3"], rows, product))
        rows = project(experts["w2"], hidden * scales.astype(x.dtype), product)
        return jnp.where(is_here, _permute(rows, places, order).reshape(copies.shape), 0).sum(-2)


def _by_ragged_dot(rows: jax.Array, weights: jax.Array, sizes: jax.Array) -> jax.Array:
    return lax.ragged_dot_general(rows, weights, sizes, _BY_GROUP)


def _by_kernel(rows: jax.Array, weights: jax.Array, sizes: jax.Array, *, interpret: bool = False) -> jax.Array:
    """The TPU compiler has no kernel for the gradients of `ragged_dot`, and multiplies far too much."""
    from jax.experimental.pallas.ops.tpu.megablox import gmm

    lengths = len(rows), rows.shape[1], weights.shape[1]
    # With 64-bit types on, the kernel mixes two widths of index and does not lower.
    if rows.dtype != jnp.bfloat16 or any(length % _LANES for length in lengths) or jax.enable_x64.value:
        return _by_ragged_dot(rows, weights, sizes)
    # The backward pass swaps the last two, so they are alike.
    tiling = math.gcd(len(rows), 512), *[math.gcd(*lengths[1:], 1024)] * 2
    return gmm(rows, weights, sizes, rows.dtype, tiling, None, None, True, interpret)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _run(kernel: _Experts, operands: list[jax.Array]) -> jax.Array:
    return call(kernel, *operands)[0].astype(operands[0].dtype)


def _pull_back(kernel: _Experts, operands: list[jax.Array], cotangent: jax.Array) -> tuple[list[jax.Array]]:
    gradients = call(replace(kernel, backward=True), *operands, cotangent)
    return ([gradient.astype(x.dtype) for gradient, x in zip(gradients, operands, strict=True)],)


_run.defvjp(lambda kernel, operands: (_run(kernel, operands), operands), _pull_back)


@jax.custom_vjp
def _permute(rows: jax.Array, order: jax.Array, inverse: jax.Array) -> jax.Array:
    """Its gradient is another look-up, where autodiff would give a much slower scatter."""
    return rows.at[order].get(mode="promise_in_bounds", unique_indices=True)


_permute.defvjp(
    lambda rows, order, inverse: (_permute(rows, order, inverse), (inverse, order)),
    lambda orders, gradient: (_permute(gradient, *orders), None, None),
)
