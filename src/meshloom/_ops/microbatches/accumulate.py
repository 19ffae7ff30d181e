"""Gradient accumulation over microbatches."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from meshloom._base.counts import checked_count
from meshloom._feeds.batches import PyTree
from meshloom._ops.low_precision import is_narrowing
from meshloom._ops.microbatches.gradients import RECORDS, check_gradients
from meshloom._ops.microbatches.loss import Loss


@dataclass
class Override:
    """A plan's choice of microbatches, and what the traced step says of it."""

    microbatches: int | None
    is_probe: bool = False
    """Whether the step is only looked at, and so may be traced with a count that would change its numbers."""
    asked: set[int] = field(default_factory=set)
    obstacle: str | None = None
    """Why another count would change the numbers, if a probe has found that it would."""


_override: ContextVar[Override | None] = ContextVar("meshloom_microbatches", default=None)


@contextmanager
def overriding(override: Override) -> Iterator[None]:
    token = _override.set(override)
    try:
        yield
    finally:
        _override.reset(token)


def accumulate(
    loss_fn: Callable[[PyTree, PyTree], jax.Array | tuple[PyTree, ...]],
    params: PyTree,
    batch: PyTree,
    *,
    microbatches: int,
    weighted: bool = False,
    has_aux: bool = False,
    independent: bool = False,
) -> tuple[PyTree, PyTree]:
    """The loss and the gradients of a batch, computed one microbatch at a time.

    It gives what `jax.value_and_grad(loss_fn)(params, batch)` does, or refuses. It is plain JAX outside a loop.
    Microbatch `i` has the rows `i, i + microbatches, ...`, so no row changes device. The records of Flax's fp8 layers
    come back as their maximum.

    Args:
        loss_fn: A function of `(params, microbatch)` that returns a mean or a sum over the rows.
        params: A pytree of floating-point arrays.
        batch: A pytree of arrays of one length. Every microbatch sees its scalars. A scalar key gives each row noise
            of its own.
        microbatches: How many there are. It must divide the rows. A plan replaces it if that changes no number.
        weighted: Whether `loss_fn` returns `(loss, weight)`, where the weight is the number of valid tokens. A batch
            with none gives zeros.
        has_aux: Whether `loss_fn` also returns a pytree of means and sums, last.
        independent: Whether each microbatch is meant to stand alone, as for batch normalization. The results are then
            the means of the microbatches' own, in proportion to their weights, whatever the loss does.

    Returns:
        `(loss, gradients)`, or with `has_aux`, `((loss, aux), gradients)`.

    Raises:
        ValueError: The batch cannot be cut so, `loss_fn` returns something else, or microbatches would change its
            result, as when it mixes rows or repeats a draw.

    Example:
        ```python
        loss, gradient = ml.accumulate(lambda w, x: (w * x).mean(), jnp.ones(()), jnp.arange(8.0), microbatches=4)
        assert gradient == 3.5
        ```
    """
    microbatches = checked_count("microbatches", microbatches)
    loss = Loss(loss_fn, params, batch, weighted, has_aux)
    if (override := _override.get()) is not None:
        microbatches = _planned(override, loss, microbatches, independent)
    loss.check_divides(microbatches)
    proof = None if independent or microbatches == 1 else loss.prove(microbatches)
    is_record = [RECORDS in path.split("/") for path in loss.weight_paths]
    folds = proof is None or proof.draws_by_row
    stacks = [_cut(array, microbatches, folds) if microbatches > 1 else None for array in loss.arrays]
    run = loss.with_statistics(proof, microbatches) if proof and proof.has_statistics else loss

    def terms(pieces: list[Any]) -> tuple[list[Any], list[Any], Any]:
        """One microbatch's loss and aux, its gradients, and its weight."""
        arrays = [whole if piece is None else piece for whole, piece in zip(loss.arrays, pieces, strict=True)]

        def of_weights(weights: list[Any]) -> tuple[Any, list[Any]]:
            value, *others = run(weights, arrays)
            return value, others

        value, pull_back, others = jax.vjp(of_weights, loss.weights, has_aux=True)
        weight, *aux = others
        if proof:
            check_gradients(pull_back, value, loss.weight_paths)
        results, gradients = jax.tree.map(_wide, ([value, *aux], pull_back(jnp.ones_like(value))[0]))
        scale = jnp.asarray(weight, results[0].dtype)
        if weighted and independent and microbatches > 1 and jnp.result_type(weight) == jnp.int32:
            # Known to be at most 1, it may scale each device's part of a gradient, which is then summed only once.
            scale *= 2.0**-31

        def weigh(x: Any, is_record: bool = False) -> Any:
            # The mean of no tokens is NaN, which a weight of zero would not remove.
            return jnp.where(scale > 0, x if is_record else x * scale.astype(x.dtype), 0)

        if weighted and not proof:
            results, gradients = list(map(weigh, results)), list(map(weigh, gradients, is_record))
        return results, gradients, scale

    def add(sums: Any, more: Any) -> Any:
        def join(is_record: bool, *parts: Any) -> Any:
            return jax.tree.map(jnp.maximum if is_record else jnp.add, *parts)

        return jax.tree.map(join, (False, is_record, False), sums, more)

    if microbatches == 1:
        results, gradients, weight = terms(stacks)
    else:
        traced = jax.jit(lambda pieces: terms(pieces))
        shapes = traced.eval_shape([None if stack is None else stack[0] for stack in stacks])
        (results, gradients, weight), _ = lax.scan(
            lambda sums, pieces: (add(sums, traced(pieces)), None),
            jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes),
            stacks,
            length=microbatches,
        )
    total = jnp.asarray(microbatches, weight.dtype) if proof else jnp.where(weight > 0, weight, 1)
    are_means = proof.are_means if proof else [True] * len(results)

    def finish(summed: jax.Array, dtype: Any, is_mean: bool) -> jax.Array:
        result = summed / total.astype(summed.dtype) if is_mean else summed
        return (jnp.where(weight > 0, result, 0) if weighted and proof else result).astype(dtype)

    value, *aux = map(finish, results, [results[0].dtype, *loss.aux_dtypes], are_means)
    gradients = [
        finish(gradient, jnp.result_type(each), are_means[0] and not flag)
        for gradient, each, flag in zip(gradients, loss.weights, is_record, strict=True)
    ]
    return (value, loss.aux_structure.unflatten(aux)) if has_aux else value, loss.weight_structure.unflatten(gradients)


def _planned(override: Override, loss: Loss, own: int, independent: bool) -> int:
    """The plan's count, which may differ from the step's own only if the numbers stay."""
    override.asked.add(own)
    count = override.microbatches or own
    if count == own and not override.is_probe:
        return count
    obstacle = "independent=True makes each microbatch stand alone" if independent else None
    if not independent and loss.rows > 1:
        try:
            proof = loss.prove(own if loss.rows % own == 0 else 1)
            if override.is_probe:
                value, pull_back = jax.vjp(lambda weights: loss(weights, loss.arrays)[0], loss.weights)
                check_gradients(pull_back, value, loss.weight_paths)
            obstacle = "the noise from a key of the batch depends on the count" if proof.draws_by_row else None
        except (ValueError, TypeError) as error:
            if own > 1:
                raise
            obstacle = str(error).partition(". ")[0]
    obstacle = obstacle or ("the scales of products in 8 bits are a microbatch's own" if is_narrowing() else None)
    if obstacle and not override.is_probe:
        raise ValueError(
            f"The plan has {count} microbatches in place of the step's {own}, which would change its numbers "
            f"({obstacle}). Plan this step again, without microbatches=."
        )
    override.obstacle = override.obstacle or obstacle
    return count


def _wide(array: jax.Array) -> jax.Array:
    return array.astype(jnp.float32) if array.dtype.itemsize < 4 else array


def _cut(array: Any, count: int, folds: bool) -> jax.Array | None:
    if not array.shape:
        return jax.vmap(jax.random.fold_in, (None, 0))(array, jnp.arange(count)) if folds else None
    return jnp.swapaxes(jnp.reshape(array, (len(array) // count, count, *array.shape[1:])), 0, 1)
