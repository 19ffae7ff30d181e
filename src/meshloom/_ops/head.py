"""Losses and log-probabilities straight from the last layer's output, with a chunk of the logits alive at a time."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero

from meshloom._ops.low_precision import FULL

_MOST_CHUNKS = 16
_FEWEST_TOKENS = 8


@jax.named_scope(FULL)
def scores(x: jax.Array, head: jax.Array) -> jax.Array:
    """Float32 logits."""
    return jnp.einsum("...d,vd->...v", x, head.astype(x.dtype), preferred_element_type=jnp.float32)


def cross_entropy(x: jax.Array, head: jax.Array, targets: jax.Array) -> jax.Array:
    """The mean over `[rows, tokens]` of the targets that are not negative.

    It is a scalar, so each chunk's gradients are known up to a factor as soon as its logits are. Taking them then
    costs three products over the vocabulary, as holding all logits does, where recomputing would cost four.
    """
    return total_loss(x, head, targets) / jnp.maximum((targets >= 0).sum(), 1).astype(jnp.float32)


def balance_loss(shares: jax.Array, probabilities: jax.Array) -> jax.Array:
    """As in Switch Transformers, from each expert's means over the tokens: of being chosen, and of its probability."""
    return len(shares) * (shares * probabilities).sum()


def chunk_count(rows: int, tokens: int, width: int, vocabulary: int) -> int:
    """A power of two. Each chunk costs a pass over the head's gradient, so there are no more than pay.

    Logits are small enough at twice the size of `x`, which holds on any mesh, or at the size of the head.
    """
    wanted = min(2 * (vocabulary // (2 * width)), rows * tokens // width, tokens // _FEWEST_TOKENS, _MOST_CHUNKS)
    return 1 << (max(wanted, 1).bit_length() - 1)


@jax.custom_vjp
def log_probs(x: jax.Array, head: jax.Array, targets: jax.Array) -> jax.Array:
    """Of each target, `[rows, tokens]`, and 0 for one that is negative."""
    return -_sweep(x, head, targets)[0]


def _log_probs_and_slopes(*primals: CustomVJPPrimal) -> tuple[jax.Array, tuple[jax.Array | None, ...]]:
    """Under a frozen head a token's gradient is known at once, up to a factor. The head's own needs the factors."""
    x, head, targets = (primal.value for primal in primals)
    if primals[1].perturbed:
        return -_sweep(x, head, targets)[0], (None, x, head, targets)
    losses, slopes, _ = _sweep(x, head, targets, for_x=True)
    return -losses, (slopes, None, None, None)


def _pull_back(kept: tuple[Any, ...], cotangent: Any) -> tuple[jax.Array | None, ...]:
    slopes, x, head, targets = kept
    if isinstance(cotangent, SymbolicZero):
        return None, None, None
    of_head = None
    if slopes is None:
        _, slopes, of_head = _sweep(x, head, targets, -cotangent, for_x=True, for_head=True)
    of_x = (slopes.astype(jnp.float32) * -cotangent[..., None]).astype(slopes.dtype)
    return of_x, None if of_head is None else of_head.astype(head.dtype), None


log_probs.defvjp(_log_probs_and_slopes, _pull_back, symbolic_zeros=True)


@jax.custom_jvp
def total_loss(x: jax.Array, head: jax.Array, targets: jax.Array) -> jax.Array:
    return _sweep(x, head, targets, summed=True)[0]


@partial(total_loss.defjvp, symbolic_zeros=True)
def _total_and_tangent(primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
    for_x, for_head = (not isinstance(tangent, SymbolicZero) for tangent in tangents[:2])
    total, *gradients = _sweep(*primals, summed=True, for_x=for_x, for_head=for_head)
    terms = [
        (gradient.astype(jnp.float32) * tangent.astype(jnp.float32)).sum()
        for gradient, tangent in zip(gradients, tangents, strict=False)
        if gradient is not None
    ]
    return total, sum(terms, jnp.zeros_like(total))


@partial(jax.jit, static_argnames=("summed", "for_x", "for_head"))
@jax.named_scope(FULL)
def _sweep(
    x: jax.Array,
    head: jax.Array,
    targets: jax.Array,
    factors: jax.Array | None = None,
    *,
    summed: bool = False,
    for_x: bool = False,
    for_head: bool = False,
) -> tuple[jax.Array, Any, Any]:
    """Each token's loss, or their sum; and if asked for, each one's gradient, and the head's of all times `factors`."""
    rows, tokens, width = x.shape
    count = chunk_count(rows, tokens, width, len(head))
    head = head.astype(x.dtype)

    def chunk(x: jax.Array, targets: jax.Array, factors: jax.Array | None) -> tuple[Any, Any]:
        """What is added up over the chunks, and what is kept for each token."""
        logits, counted = scores(x, head), targets >= 0
        shifted = logits - lax.stop_gradient(logits.max(-1, keepdims=True))
        # A comparison, not a gather: it fuses into the sum, and splits with the vocabulary.
        is_target = lax.broadcasted_iota(jnp.int32, logits.shape, 2) == targets[..., None]
        powers = jnp.exp(shifted)
        sums = powers.sum(-1)
        losses = jnp.where(counted, jnp.log(sums) - jnp.where(is_target, shifted, 0).sum(-1), 0)
        errors = powers * (1 / sums)[..., None] - is_target.astype(jnp.float32)
        errors = jnp.where(counted[..., None], errors, 0).astype(x.dtype)
        x = x if factors is None else (x.astype(jnp.float32) * factors[..., None]).astype(x.dtype)
        of_head = jnp.einsum("btv,btd->vd", errors, x, preferred_element_type=jnp.float32) if for_head else None
        of_x = jnp.einsum("btv,vd->btd", errors, head) if for_x else None
        return (losses.sum() if summed else None, of_head), (None if summed else losses, of_x)

    def add_chunk(sums: Any, pieces: Any) -> tuple[Any, Any]:
        terms, each = chunk(*pieces)
        return jax.tree.map(jnp.add, sums, terms), each

    if count == 1:
        (total, of_head), (losses, of_x) = chunk(x, targets, factors)
    else:
        zeros = jnp.zeros((), jnp.float32) if summed else None, jnp.zeros(head.shape, jnp.float32) if for_head else None
        pieces = _cut(x, count, 0), _cut(targets, count, -1), None if factors is None else _cut(factors, count, 0)
        (total, of_head), each = lax.scan(add_chunk, zeros, pieces)
        losses, of_x = jax.tree.map(partial(_joined, tokens=tokens), each)
    return total if summed else losses, of_x, of_head


def adjusted_losses(
    x: jax.Array,
    head: jax.Array,
    bias: jax.Array | None,
    targets: jax.Array,
    squash: Callable[[jax.Array], jax.Array] | None,
) -> jax.Array:
    """Each token's, where the logits get a bias or go through a function. The backward pass makes each chunk again."""

    @partial(jax.checkpoint, prevent_cse=False)
    def chunk(pieces: tuple[jax.Array, jax.Array]) -> jax.Array:
        x, targets = pieces
        logits = scores(x, head) if bias is None else scores(x, head) + bias.astype(jnp.float32)
        logits = logits if squash is None else squash(logits)
        is_target = lax.broadcasted_iota(jnp.int32, logits.shape, 2) == targets[..., None]
        return jnp.where(targets >= 0, jax.nn.logsumexp(logits, -1) - jnp.where(is_target, logits, 0).sum(-1), 0)

    count = chunk_count(x.shape[0], x.shape[1], x.shape[2], len(head))
    if count == 1:
        return chunk((x, targets))
    return _joined(lax.map(chunk, (_cut(x, count, 0), _cut(targets, count, -1))), x.shape[1])


def _joined(chunks: jax.Array, tokens: int) -> jax.Array:
    return lax.collapse(jnp.moveaxis(chunks, 0, 2), 1, 3)[:, :tokens]


def _cut(array: jax.Array, count: int, fill: int) -> jax.Array:
    """Chunk `i` has the tokens `i, i + count, ...` of every row, so that none changes device on a mesh."""
    rows, tokens, *rest = array.shape
    if tokens % count:
        array = jnp.pad(array, [(0, 0), (0, -tokens % count)] + [(0, 0)] * len(rest), constant_values=fill)
    return jnp.moveaxis(array.reshape(rows, -1, count, *rest), 2, 0)
