"""The arithmetic, the checks of inputs and the layouts that the models have in common."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from meshloom.models._quantized import Quantized

Params = dict[str, Any]
"""A model's weights: nested dicts and lists of arrays."""
Rows = ArrayLike | Sequence[int] | Sequence[Sequence[int]]
"""An array, or lists, with an entry for each token."""
Patterns = dict[str, tuple[str | None, ...]]
"""For each pattern of paths, a name or a mesh axis for each dimension."""

_AXES = {"vocab": "model", "num_heads": "model", "intermediate": "model", "experts": "expert"}


def stacked_dims(block: Patterns, vectors: Sequence[str]) -> Patterns:
    """With a first dimension of layers. The block's other weights, its `vectors`, have only that one named."""
    every: Patterns = {**block, **dict.fromkeys(vectors, (None,))}
    return {pattern: ("layers", *names) for pattern, names in every.items()}


def default_layouts(dims: Patterns) -> Patterns:
    """The layouts of the weights that the axes `model` and `expert` split."""
    layouts = {pattern: tuple(_AXES.get(name or "") for name in names) for pattern, names in dims.items()}
    return {pattern: axes for pattern, axes in layouts.items() if any(axes)}


def check_ids(input_ids: Rows, *, vocabulary: int, shortest: int, longest: int) -> jax.Array:
    """`input_ids` as an array. Ids are checked where they are known, as JAX clamps a bad index silently."""
    ids = input_ids if isinstance(input_ids, jax.Array) else np.asarray(input_ids)
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise ValueError(f"input_ids must be integers, not {ids.dtype}")
    if ids.ndim == 0 or not shortest <= ids.shape[-1] <= longest:
        raise ValueError(f"input_ids has shape {ids.shape}; a row must hold {shortest} to {longest} tokens")
    if isinstance(ids, np.ndarray) and ids.size and not 0 <= int(ids.min()) <= int(ids.max()) < vocabulary:
        raise ValueError(f"input_ids runs from {ids.min()} to {ids.max()}, outside 0 to {vocabulary - 1}")
    return jnp.asarray(ids, jnp.int32)


def like_ids(ids: jax.Array, name: str, given: Rows) -> jax.Array:
    if (array := jnp.asarray(given)).shape != ids.shape:
        raise ValueError(f"{name} has shape {array.shape}, but must have that of input_ids, {ids.shape}")
    return array


def check_segments(segments: Rows, ids: jax.Array) -> jax.Array:
    if jnp.issubdtype((array := like_ids(ids, "segments", segments)).dtype, jnp.inexact):
        raise ValueError(f"segments must be integers, not {array.dtype}")
    return array


def segment_starts(segments: jax.Array) -> jax.Array:
    """For each token, where its segment begins. A segment is a run of equal numbers, so a number may come again."""
    last = segments.ndim - 1
    index = jax.lax.broadcasted_iota(jnp.int32, segments.shape, last)
    return jax.lax.cummax(jnp.where(segments != jnp.roll(segments, 1, axis=last), index, 0), axis=last)


def through_layers(
    stacked: bool, block: Callable[[jax.Array, Any], tuple[jax.Array, Any]], x: jax.Array, layers: Any
) -> tuple[jax.Array, Any]:
    """`lax.scan`, or the same over a list."""
    if stacked:
        return jax.lax.scan(block, x, layers)
    results = []
    for layer in layers:
        x, result = block(x, layer)
        results.append(result)
    return x, results


def cast(params: Params, dtype: DTypeLike) -> Params:
    def stays(node: object) -> bool:
        return isinstance(node, Dropout | Quantized)

    return jax.tree.map(lambda x: x if stays(x) else jnp.asarray(x, dtype), params, is_leaf=stays)


def normal(key: jax.Array, shape: tuple[int, ...], scale: float) -> jax.Array:
    return scale * jax.random.normal(key, shape, jnp.float32)


def new_norm(width: int) -> Params:
    return {"weight": jnp.ones(width, jnp.float32), "bias": jnp.zeros(width, jnp.float32)}


def add_bias(x: jax.Array, bias: jax.Array) -> jax.Array:
    return x + jnp.broadcast_to(bias, x.shape)


def layer_norm(params: Params, x: jax.Array, epsilon: float) -> jax.Array:
    """Statistics are taken in float32, and the result has the dtype of the weights."""
    x = x.astype(jnp.float32)
    centred = x - x.mean(-1, keepdims=True)
    unit = centred * jax.lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + epsilon)
    scale = jnp.broadcast_to(params["weight"], x.shape)
    return add_bias(unit.astype(scale.dtype) * scale, params["bias"])


def split_key(key: jax.Array | None, count: int) -> jax.Array | list[None]:
    """A key for each use of dropout, or None for each if there is to be none."""
    if key is None:
        return [None] * count
    if not isinstance(key, jax.Array | np.ndarray):
        raise TypeError(f"key= turns dropout on, and takes a PRNG key such as jax.random.key(0), not {key!r}")
    return jax.random.split(key, count)


def dropout(x: jax.Array, rate: float | None, key: jax.Array | None) -> jax.Array:
    if key is None or not rate:
        return x
    return jnp.where(jax.random.bernoulli(key, np.float32(1 - rate), x.shape), x / (1 - rate), 0)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Dropout:
    """Of an adapter's input. It lies among the weights, so that each layer of a stack gets its own key."""

    key: jax.Array
    rate: float = field(metadata={"static": True})


def has_adapter(params: Params) -> bool:
    extra = params.keys() - {"weight", "bias", "lora_dropout"}
    if extra and extra != {"lora_A", "lora_B"}:
        raise ValueError(f"a projection holds {sorted(params)}; an adapter is both lora_A and lora_B, and no more")
    return bool(extra)


def product(x: jax.Array, weight: jax.Array) -> jax.Array:
    """`x @ weight.T`."""
    return jax.lax.dot_general(x, weight, (((x.ndim - 1,), (1,)), ((), ())))


def low_rank(params: Params, x: jax.Array, times: Callable[[jax.Array, jax.Array], jax.Array] = product) -> jax.Array:
    """What the adapter of a projection adds to its result."""
    if noise := params.get("lora_dropout"):
        x = dropout(x, noise.rate, noise.key)
    down, up = (jnp.asarray(params[name]["weight"], x.dtype) for name in ("lora_A", "lora_B"))
    return times(times(x, down), up)


def attend(
    q: jax.Array, k: jax.Array, v: jax.Array, visible: ArrayLike, drop: Callable[[jax.Array], jax.Array]
) -> jax.Array:
    """Attention over `[..., tokens, heads, size]`. `visible` broadcasts to `[..., heads, queries, keys]`."""
    scores = jnp.einsum("...qhd,...khd->...hqk", q, k).astype(jnp.float32) * q.shape[-1] ** -0.5
    scores = jnp.where(jnp.broadcast_to(visible, scores.shape), scores, jnp.finfo(jnp.float32).min)
    weights = drop(jax.nn.softmax(scores)).astype(v.dtype)
    return jnp.einsum("...hqk,...khd->...qhd", weights, v)


def cross_entropy(logits: jax.Array, targets: jax.Array, counted: jax.Array | None) -> jax.Array:
    """The mean over the positions that are `counted`, or over all."""
    shifted = logits - jax.lax.stop_gradient(logits.max(-1, keepdims=True))
    # A comparison, not a gather: it fuses into the sum, and splits with the vocabulary.
    is_target = jax.lax.broadcasted_iota(jnp.int32, logits.shape, logits.ndim - 1) == targets[..., None]
    losses = jnp.log(jnp.exp(shifted).sum(-1)) - jnp.where(is_target, shifted, 0).sum(-1)
    if counted is None:
        return losses.mean()
    counted = jnp.broadcast_to(counted, losses.shape)
    return jnp.where(counted, losses, 0).sum() / jnp.maximum(counted.sum(), 1).astype(jnp.float32)
