"""Run each expert on its own rows alone, in plain JAX. XLA's `ragged_dot` multiplies every row by every expert.

Shapes are fixed when a program is compiled, so an expert takes its rows in the smallest of a few sizes that holds
them. With the usual share of the rows that is one block, and at most a fifth of that share is padding.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Arrays = Sequence[jax.Array]
Expert = Callable[[Arrays, jax.Array, jax.Array], jax.Array]
"""From one expert's weights, some rows and a scale for each, to rows of the same shape."""

_STEPS_IN_A_SHARE, _ALIGNMENT = 5, 8


def block_sizes(share: float, most: int) -> tuple[int, ...]:
    """For experts that get `share` rows on average, and never more than `most`."""
    if share >= most:
        return (most,)
    step = max(int(share / _STEPS_IN_A_SHARE) // _ALIGNMENT, 1) * _ALIGNMENT
    usual = round(share / step)
    counts = sorted({1, 2, *range(max(usual - 1, 1), usual + 2)})
    return tuple(dict.fromkeys(min(count * step, most) for count in counts))


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def by_expert(
    expert: Expert, blocks: tuple[int, ...], weights: Arrays, rows: jax.Array, scales: jax.Array, counts: jax.Array
) -> jax.Array:
    """The rows are sorted by expert, and `counts` has each one's. Those beyond them all come out undefined."""
    padded = [_with_room(x, blocks) for x in (rows, scales)]

    def block(own: Arrays, size: int, start: jax.Array, stop: jax.Array, out: jax.Array) -> jax.Array:
        # What runs over into the next expert's rows is written again by that one.
        made = expert(own, *(lax.dynamic_slice_in_dim(x, start, size) for x in padded))
        return lax.dynamic_update_slice_in_dim(out, made, start, 0)

    def one(out: jax.Array, given: Any) -> tuple[jax.Array, None]:
        own, start, stop = given
        return _over_blocks(partial(block, own), blocks, start, stop, out), None

    return lax.scan(one, jnp.zeros_like(padded[0]), (list(weights), *_bounds(counts)))[0][: len(rows)]


def _keep(expert: Expert, blocks: tuple[int, ...], *primals: Any) -> tuple[jax.Array, Any]:
    values = jax.tree.map(lambda primal: primal.value, primals)
    # The structure says which weights are frozen, and holds no array.
    return by_expert(expert, blocks, *values), (values, [() if weight.perturbed else None for weight in primals[0]])


def _pull_back(expert: Expert, blocks: tuple[int, ...], kept: Any, cotangent: jax.Array) -> tuple[Any, ...]:
    (weights, rows, scales, counts), marks = kept
    trained = [position for position, mark in enumerate(marks) if mark is not None]
    padded = [_with_room(x, blocks) for x in (rows, scales, cotangent)]

    def block(own: Arrays, size: int, start: jax.Array, stop: jax.Array, sums: Any) -> Any:
        def of_trained(changing: Arrays, *inputs: jax.Array) -> jax.Array:
            changed = dict(zip(trained, changing, strict=True))
            return expert([changed.get(position, weight) for position, weight in enumerate(own)], *inputs)

        is_own = lax.broadcasted_iota(np.int32, (size, 1), 0) < stop - start
        *inputs, slopes = (jnp.where(is_own, lax.dynamic_slice_in_dim(x, start, size), 0) for x in padded)
        of_weights, *of_inputs = jax.vjp(of_trained, [own[position] for position in trained], *inputs)[1](slopes)
        written = [lax.dynamic_update_slice_in_dim(*pair, start, 0) for pair in zip(sums[1], of_inputs, strict=True)]
        return list(map(jnp.add, sums[0], of_weights)), written

    def one(of_inputs: Any, given: Any) -> tuple[Any, Arrays]:
        own, start, stop = given
        zeros = [
            jnp.zeros_like(own[position], jnp.promote_types(own[position].dtype, np.float32)) for position in trained
        ]
        totals, of_inputs = _over_blocks(partial(block, own), blocks, start, stop, (zeros, of_inputs))
        return of_inputs, [total.astype(own[position].dtype) for total, position in zip(totals, trained, strict=True)]

    of_inputs, totals = lax.scan(one, list(map(jnp.zeros_like, padded[:2])), (list(weights), *_bounds(counts)))
    of_weights = dict(zip(trained, totals, strict=True))
    return [of_weights.get(position) for position in range(len(weights))], *(x[: len(rows)] for x in of_inputs), None


by_expert.defvjp(_keep, _pull_back, symbolic_zeros=True)


def _over_blocks(
    block: Callable[..., Any], blocks: tuple[int, ...], start: jax.Array, stop: jax.Array, sums: Any
) -> Any:
    sizes = np.array(blocks, np.int32)

    def add(carry: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
        start, sums = carry
        # The largest that would have less padding than the smallest has rows.
        choice = (sizes[1:] - sizes[0] < stop - start).sum(dtype=np.int32)
        sums = lax.switch(choice, [partial(block, size) for size in blocks], start, stop, sums)
        return start + jnp.asarray(sizes)[choice], sums

    return lax.while_loop(lambda carry: carry[0] < stop, add, (start, sums))[1]


def _bounds(counts: jax.Array) -> tuple[jax.Array, jax.Array]:
    stops = jnp.cumsum(counts, dtype=np.int32)
    return stops - counts, stops


def _with_room(rows: jax.Array, blocks: tuple[int, ...]) -> jax.Array:
    return jnp.pad(rows, [(0, blocks[0]), (0, 0)])
