"""Gradient accumulation over microbatches."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from meshloom._placement.counts import checked_count
from meshloom._placement.formats import is_key
from meshloom._placement.paths import flatten_with_paths


@dataclass
class Override:
    """A plan's choice of microbatches, and the count that the traced step asked for, if it did."""

    microbatches: int | None
    asked: int | None = None


_override: ContextVar[Override | None] = ContextVar("meshloom_microbatches", default=None)


@contextmanager
def overriding(override: Override) -> Iterator[None]:
    token = _override.set(override)
    try:
        yield
    finally:
        _override.reset(token)


def accumulate(loss_fn: Callable[[Any, Any], Any], params: Any, batch: Any, *, microbatches: int) -> tuple[Any, Any]:
    """The loss and the gradients of a batch, computed one microbatch at a time.

    `loss_fn(params, microbatch)` returns a mean loss, or `(mean loss, weight)`, where the weight is the number of
    valid tokens. Microbatch `i` has the rows `i, i + microbatches, ...`, so no row changes device. Every
    microbatch sees the batch's scalars, and its own fold of a scalar PRNG key.
    """
    microbatches = checked_count("microbatches", microbatches)
    if (override := _override.get()) is not None:
        override.asked, microbatches = microbatches, override.microbatches or microbatches
    paths, leaves, structure = flatten_with_paths(batch)
    lengths = {path: leaf.shape[0] for path, leaf in zip(paths, leaves, strict=True) if getattr(leaf, "shape", ())}
    if len(set(lengths.values())) > 1:
        raise ValueError(
            f"accumulate cuts every array of the batch, but their lengths differ: {lengths}. "
            "Leave out those that are not per example, and let loss_fn close over them."
        )
    stacks = [_cut(path, leaf, microbatches) for path, leaf in zip(paths, leaves, strict=True)]

    def weighted(pieces: list[Any]) -> tuple[Any, Any, Any]:
        microbatch = structure.unflatten([a if b is None else b for a, b in zip(leaves, pieces, strict=True)])

        def loss_and_weight(params: Any) -> tuple[Any, Any]:
            result = loss_fn(params, microbatch)
            pair = result if isinstance(result, tuple) else (result, None)
            if len(pair) != 2 or not _is_scalar(pair[0]) or not (pair[1] is None or _is_scalar(pair[1])):
                raise ValueError("loss_fn must return a scalar mean loss, or (mean loss, count of valid tokens).")
            return pair

        loss, pull_back, weight = jax.vjp(loss_and_weight, params, has_aux=True)
        scale = jnp.asarray(1 if weight is None else weight, jnp.promote_types(loss.dtype, jnp.float32))
        sums = jax.tree.map(_wide, (loss, pull_back(jnp.ones_like(loss))[0]))
        if weight is not None:
            # The mean of no tokens is NaN, which a weight of zero would not remove.
            sums = jax.tree.map(lambda x: jnp.where(scale > 0, x * scale, 0), sums)
        return sums[0], sums[1], scale

    if microbatches == 1:
        loss, gradients, total = weighted([None] * len(leaves))
    else:
        traced = jax.jit(lambda pieces: weighted(pieces))
        shapes = traced.eval_shape([None if stack is None else stack[0] for stack in stacks])
        (loss, gradients, total), _ = lax.scan(
            lambda sums, pieces: (jax.tree.map(jnp.add, sums, traced(pieces)), None),
            jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes),
            stacks,
            length=microbatches,
        )
    total = jnp.where(total > 0, total, 1)
    return loss / total, jax.tree.map(lambda g, p: (g / total).astype(p.dtype), gradients, params)


def _is_scalar(value: Any) -> bool:
    return isinstance(value, int | float) or getattr(value, "shape", None) == ()


def _wide(array: jax.Array) -> jax.Array:
    return array.astype(jnp.promote_types(array.dtype, jnp.float32))


def _cut(path: str, leaf: Any, count: int) -> jax.Array | None:
    shape = getattr(leaf, "shape", ())
    if not shape:
        if is_key(getattr(leaf, "dtype", int)):
            return jax.vmap(jax.random.fold_in, (None, 0))(leaf, jnp.arange(count))
        return None
    if shape[0] % count:
        raise ValueError(
            f"Batch leaf {path or '(the batch)'!r} has {shape[0]} rows, which {count} microbatches do not divide "
            f"({shape[0]} = {count} x {shape[0] // count} + {shape[0] % count}). Change the count or the batch size."
        )
    return jnp.swapaxes(jnp.reshape(leaf, (shape[0] // count, count, *shape[1:])), 0, 1)
