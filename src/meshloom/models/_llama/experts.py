"""Mixtral's feed-forward layer. Tokens are sorted by expert, so none is dropped.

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
from meshloom.models._layers import Params, cast, product
from meshloom.models._llama.grouped import block_sizes, by_expert
from meshloom.models._llama.parts import gated, project
from meshloom.models._quantized import widened

_NOT_CHOSEN = -1
_LANES = 128
Product = Callable[..., jax.Array]
# Rows, tokens, experts and the hidden width. A dot is a dimension that stays whole.
_TOKENS = "bt."
_WEIGHTS = {"w2/weight": "e.f", "w2/lora_A/weight": "e.f"} | {
    f"{name}/{leaf}": "ef." for name in ("w1", "w3") for leaf in ("weight", "lora_B/weight")
}


def mixture(params: Params, x: jax.Array, per_token: int) -> tuple[jax.Array, jax.Array]:
    """The result, and the routing, `[rows, tokens, 2, experts]`: whether each is chosen, and its probability."""
    scores = project(params["gate"], x).astype(jnp.float32)
    choices = lax.top_k(lax.stop_gradient(scores), per_token)[1]
    is_chosen = _marked(choices, scores.shape[-1])
    shares = jax.nn.softmax(jnp.where(is_chosen, scores[:, :, None], 0).sum(-1))
    paths, weights, structure = flatten_with_paths(cast(widened(params["experts"], x.dtype), x.dtype))
    terms = (_TOKENS, _TOKENS, _TOKENS, *(_WEIGHTS.get(path, "e..") for path in paths))
    routing = jnp.stack([is_chosen.any(-2).astype(jnp.float32), jax.nn.softmax(scores)], -2)
    kernel = _Experts(per_token, scores.shape[-1], structure, terms)
    return _run(kernel, varying_alike(x, shares, choices, *weights)), routing


def _marked(choices: jax.Array, count: int) -> jax.Array:
    """`[rows, tokens, choices, experts]`, true at each token's first choice, its second, and so on."""
    return choices[..., None] == lax.broadcasted_iota(choices.dtype, (*choices.shape, count), 3)


@dataclass(frozen=True)
class _Experts(Kernel):
    """It takes tokens, their shares and choices, and the weights. It gives float32, as results may be partial sums.

    Only the weights have a dimension of experts, so that the router stays with the tokens.
    """

    per_token: int
    count: int
    """Of the experts, on all devices."""
    structure: Any
    """Of the weights."""
    terms: tuple[str, ...]
    """The dimensions of those operands."""
    trained: tuple[int, ...] = ()
    """If it has any, it takes the output's cotangent as well, and gives the gradients of these operands."""
    routes_rows = True

    def wanted_rows(self, operands: Sequence[Any], tile: Any) -> jax.Array:
        return (operands[2] // len(operands[3]) == tile).any(-1)

    def results(self, *operands: Any) -> Sequence[jax.ShapeDtypeStruct]:
        # As any bfloat16 product, a weight's gradient may be rounded on each device.
        made = [(i, operands[i]) for i in self.trained or (0,)]
        return [jax.ShapeDtypeStruct(x.shape, x.dtype if i > 1 and x.dtype == jnp.bfloat16 else "f4") for i, x in made]

    def compute(self, platform: str, *operands: jax.Array) -> Sequence[jax.Array]:
        has_kernel = backend_of(platform).skips_groups and _suits_kernel(operands, self.per_token, self.structure)

        def mix(*changing: jax.Array) -> jax.Array:
            given = dict(enumerate(operands[: len(self.terms)])) | dict(zip(self.trained, changing, strict=True))
            return self._mix(has_kernel, *given.values())

        # Products of bfloat16 are exact at the default precision, and a TPU's kernels refuse any other for them.
        with jax.default_matmul_precision(None if has_kernel else self.precision):
            found = jax.vjp(mix, *(operands[i] for i in self.trained))[1](operands[-1]) if self.trained else [mix()]
        return [x.astype(like.dtype) for x, like in zip(found, self.results(*operands), strict=True)]

    def mapped(self, size: int, operands: Sequence[jax.Array], flags: Sequence[bool]) -> Sequence[jax.Array]:
        def one(i: jax.Array) -> list[jax.Array]:
            return call(self, *(x[i] if flag else x for x, flag in zip(operands, flags, strict=True)))

        return lax.map(one, jnp.arange(size))

    def factors(self, node: Node) -> Factors:
        terms = (*self.terms, _TOKENS) if self.trained else self.terms
        made = [self.terms[i] for i in self.trained or (0,)]
        factors = {
            name: Factor(size, Kind.PARALLEL if all(name in each for each in made) else Kind.REDUCED)
            for term, value in zip(terms, node.inputs, strict=True)
            for name, size in zip(term, value.shape, strict=True)
        }

        def dims(terms: Sequence[str]) -> list[list[Dim]]:
            return [[() if name == "." else (factors[name],) for name in term] for term in terms]

        return Factors(dims(terms), dims(made), self._on_tiles)

    def flops(self, node: Node) -> int:
        x, _, _, *weights = node.inputs[: len(self.terms)]
        of_expert = sum(weight.size for weight in weights) // weights[0].shape[0]
        # The backward pass makes two of the three products again.
        products = 8 if self.trained[2:] else 5 if self.trained else 3
        return 2 * math.prod(x.shape[:2]) * self.per_token * of_expert * products // 3

    def _on_tiles(self, tiles: Tiles, *operands: jax.Array) -> Sequence[jax.Array]:
        own = [tiles.masked(i, x, _NOT_CHOSEN if i == 2 else 0, parallel_too=True) for i, x in enumerate(operands)]
        (experts,) = tiles.factors.operands[3][0]
        own[2] -= tiles.start(experts) if tiles.is_split((experts,)) else 0
        return call(self, *own)

    def _mix(self, has_kernel: bool, x: jax.Array, shares: jax.Array, choices: jax.Array, *weights: Any) -> jax.Array:
        count = len(weights[0])
        is_chosen = _marked(choices, count)
        shares = jnp.where(is_chosen, shares[..., None], 0).sum(-2)
        if count < self.per_token:  # A row for each expert here is then enough.
            is_chosen = is_chosen.any(-2, keepdims=True) & jnp.eye(count, dtype=bool)
        # Where another device has the expert, the row goes last, beyond every group, and comes out undefined.
        is_here = is_chosen.any(-1, keepdims=True)
        order = jnp.argsort(jnp.where(is_here[..., 0], is_chosen.argmax(-1), count).ravel())
        places, sizes = jnp.argsort(order), is_chosen.sum((0, 1, 2), jnp.int32)

        def sort(choices: jax.Array) -> jax.Array:
            return _permute(choices.reshape(len(order), -1), order, places)

        copies = jnp.where(is_here, x[:, :, None], 0)
        rows, scales = sort(copies), sort(jnp.where(is_chosen, shares[:, :, None], 0).sum(-1)).astype(x.dtype)
        if has_kernel:
            rows = self._expert(weights, rows, scales, partial(_by_kernel, sizes=sizes))
        else:
            tokens = math.prod(x.shape[:2])
            blocks = block_sizes(tokens * self.per_token / self.count, tokens)
            rows = by_expert(self._expert, blocks, list(weights), rows, scales, sizes)
        return jnp.where(is_here, _permute(rows, places, order).reshape(copies.shape), 0).sum(-2)

    def _expert(
        self, weights: Sequence[jax.Array], rows: jax.Array, scales: jax.Array, times: Product = product
    ) -> jax.Array:
        parts = self.structure.unflatten(weights)
        hidden = gated(project(parts["w1"], rows, times), project(parts["w3"], rows, times))
        # Scaled here, the shares' gradient does not need the last product.
        return project(parts["w2"], hidden * scales, times)


def _suits_kernel(operands: Sequence[jax.Array], per_token: int, structure: Any) -> bool:
    x, _, _, *weights = operands[: 3 + structure.num_leaves]
    lengths = math.prod(x.shape[:2]) * min(per_token, len(weights[0])), *(n for w in weights for n in w.shape[1:])
    # With 64-bit types on, the kernel mixes two widths of index and does not lower.
    return x.dtype == jnp.bfloat16 and not any(length % _LANES for length in lengths) and not jax.enable_x64.value


def _by_kernel(rows: jax.Array, weights: jax.Array, sizes: jax.Array, *, interpret: bool = False) -> jax.Array:
    """JAX's megablox, for TPUs."""
    from jax.experimental.pallas.ops.tpu.megablox import gmm

    lengths = len(rows), rows.shape[1], weights.shape[1]
    # The backward pass swaps the last two, so they are alike.
    tiling = math.gcd(len(rows), 512), *[math.gcd(*lengths[1:], 1024)] * 2
    return gmm(rows, weights, sizes, rows.dtype, tiling, None, None, True, interpret)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _run(kernel: _Experts, operands: list[jax.Array]) -> jax.Array:
    return call(kernel, *operands)[0].astype(operands[0].dtype)


def _run_and_keep(kernel: _Experts, primals: list[Any]) -> tuple[jax.Array, Any]:
    operands = [primal.value for primal in primals]
    return _run(kernel, operands), (operands, [() if primal.perturbed else None for primal in primals[3:]])


def _pull_back(kernel: _Experts, kept: Any, cotangent: jax.Array) -> tuple[list[jax.Array | None]]:
    """A frozen weight gets no gradient."""
    operands, marks = kept
    trained = 0, 1, *(i for i, mark in enumerate(marks, 3) if mark is not None)
    gradients = dict(zip(trained, call(replace(kernel, trained=trained), *operands, cotangent), strict=True))
    return ([gradients[i].astype(x.dtype) if i in gradients else None for i, x in enumerate(operands)],)


_run.defvjp(_run_and_keep, _pull_back, symbolic_zeros=True)


@jax.custom_vjp
def _permute(rows: jax.Array, order: jax.Array, inverse: jax.Array) -> jax.Array:
    """Its gradient is another look-up, where autodiff would give a much slower scatter."""
    return rows.at[order].get(mode="promise_in_bounds", unique_indices=True)


_permute.defvjp(
    lambda rows, order, inverse: (_permute(rows, order, inverse), (inverse, order)),
    lambda orders, gradient: (_permute(gradient, *orders), None, None),
)
