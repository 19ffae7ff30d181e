"""Continuing prompts a token at a time, with a cache of keys and values, in one program."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from meshloom._base.counts import checked_count
from meshloom._ops.head import scores
from meshloom.models._layers import Params, Rows, cast, like_ids
from meshloom.models._settings import checked_tokens, is_positive
from meshloom.models._tokens import Tokens, as_rows

KeysAndValues = tuple[jax.Array, jax.Array]
"""Each `[rows, tokens, kv heads, head size]`."""
Attend = Callable[[Any, jax.Array, jax.Array, jax.Array], jax.Array]
"""From a layer's cache, and the queries, keys and values of the new tokens, to attention's result."""
LogitsAt = Callable[[Any, Params, jax.Array, jax.Array], jax.Array]
"""For a model with no cache: from it, its weights, ids and a place in each row, to the logits there."""

_BLOCK = 256


class Decoder(NamedTuple):
    """A family's part of generation. Each function takes the model and its weights first."""

    prefill: Callable[[Any, Params, Tokens], tuple[jax.Array, Any]]
    """The normed output for the prompts, and each layer's keys and values."""
    advance: Callable[[Any, Params, Tokens, Any, Attend], tuple[jax.Array, Any]]
    """The same for a new token of each sample, `[rows, samples]`, given each layer's cache."""
    head: Callable[[Any, Params], jax.Array]


class Sampling(NamedTuple):
    tokens: int
    samples: int
    temperature: float
    top_k: int | None
    end_tokens: tuple[int, ...]


class _Cache(NamedTuple):
    """Of keys or of values. The samples of a row share its prompt's."""

    prompt: jax.Array
    """`[rows, kv heads, tokens, head size]`."""
    made: jax.Array
    """`[rows, kv heads, samples, tokens, head size]`."""


class _Progress(NamedTuple):
    length: jax.Array
    """How many tokens each sample has."""
    latest: jax.Array
    output: jax.Array
    made: Any


def generate(
    decoder: Decoder | LogitsAt,
    model: Any,
    params: Params,
    ids: jax.Array,
    tokens: int,
    *,
    key: jax.Array | None,
    temperature: float,
    top_k: int | None,
    mask: Rows | None,
    end_tokens: int | Sequence[int],
    samples: int | None,
) -> jax.Array:
    """What a model's `generate` does, once it has checked its weights and `ids`."""
    tokens = checked_count("tokens", tokens)
    if ids.shape[-1] + tokens > model.context + 1:
        raise ValueError(
            f"a prompt of {ids.shape[-1]} tokens and {tokens} more do not fit a context of {model.context}; "
            f"ask for at most {model.context + 1 - ids.shape[-1]}, or shorten the prompt"
        )
    if not is_positive(temperature):
        raise ValueError(f"temperature must be a positive number, not {temperature!r}; to be greedy, give no key")
    if key is None and (temperature != 1 or top_k is not None or samples is not None):
        raise ValueError("temperature, top_k and samples are for sampling, which needs key=jax.random.key(seed)")
    if isinstance(mask, np.ndarray | list) and not np.any(mask, axis=-1).all():
        raise ValueError("mask leaves a prompt with no token; begin each with one, such as the start token")
    each = () if samples is None else (checked_count("samples", samples),)
    top_k = None if top_k is None else checked_count("top_k", top_k)
    ends = checked_tokens("end_tokens", end_tokens, model.vocabulary)
    how = Sampling(tokens, max(each, default=1), float(temperature), top_k, ends)
    real = None if mask is None else as_rows(like_ids(ids, "mask", mask)).astype(bool)
    if isinstance(decoder, Decoder):
        made = _generate(decoder, model, how, params, as_rows(ids), real, key)
    else:
        made = without_cache(partial(decoder, model, params), model.context, how, as_rows(ids), real, key)
    return made.reshape(*ids.shape[:-1], *each, tokens)


def without_cache(
    logits_at: Callable[[jax.Array, jax.Array], jax.Array],
    context: int,
    how: Sampling,
    ids: jax.Array,
    mask: jax.Array | None,
    key: jax.Array | None,
) -> jax.Array:
    """`[prompts, samples, tokens]`. The latest `context` tokens are read again for each new one."""
    is_padding, ids = lax.sort((jnp.zeros(ids.shape, bool) if mask is None else ~mask, ids), dimension=1, num_keys=1)
    ids = jnp.repeat(jnp.pad(ids, [(0, 0), (0, how.tokens)]), how.samples, 0)
    lengths = jnp.repeat((~is_padding).sum(1), how.samples)[:, None]
    window, column = min(context, ids.shape[1] - 1), lax.broadcasted_iota(jnp.int32, ids.shape, 1)

    def add(ids: jax.Array, number: jax.Array) -> tuple[jax.Array, jax.Array]:
        end = lengths + number
        start = jnp.maximum(end - window, 0)
        last = logits_at(jnp.take_along_axis(ids, start + column[:, :window], 1), end - start - 1).astype(jnp.float32)
        token = pick(last, None if key is None else jax.random.fold_in(key, number), how.temperature, how.top_k)
        before = jnp.take_along_axis(ids, end - 1, 1)
        token = jnp.where((number > 0) & has_ended(before, how.end_tokens), before, token)
        return jnp.where(column == end, token, ids), token[:, 0]

    return lax.scan(add, ids, jnp.arange(how.tokens))[1].T.reshape(-1, how.samples, how.tokens)


@partial(jax.jit, static_argnums=(0, 1, 2))
def _generate(
    decoder: Decoder,
    model: Any,
    how: Sampling,
    params: Params,
    ids: jax.Array,
    mask: jax.Array | None,
    key: jax.Array | None,
) -> jax.Array:
    rows, length = ids.shape
    # Once, or each token would cast every weight again.
    params = cast(params, model.compute_dtype)
    head = decoder.head(model, params).astype(model.compute_dtype)
    starts, first = None, jnp.zeros((1, 1), jnp.int32)
    if mask is not None:
        # With all padding on the left, every row's next token goes in one column.
        mask, ids = lax.sort((mask, ids), dimension=1, num_keys=1)
        first = (~mask).sum(1, jnp.int32, keepdims=True)
        starts = jnp.where(mask, first, 0)
    room = max(how.tokens - 1, 1)
    window = getattr(model, "window", None) or length + room

    def choose(logits: jax.Array, number: jax.Array | int) -> jax.Array:
        return pick(logits, None if key is None else jax.random.fold_in(key, number), how.temperature, how.top_k)

    def goes_on(now: _Progress) -> jax.Array:
        more = now.length < how.tokens
        return more & ~has_ended(now.latest, how.end_tokens).all() if how.end_tokens else more

    def advance(now: _Progress) -> _Progress:
        at, index = length + now.length - 1, lax.broadcasted_iota(jnp.int32, (1, length + room), 1)
        attend = partial(_attend, (first <= index) & (index < at) & (index > at - window))
        cache = jax.tree.map(_Cache, prompts, now.made)
        x, new = decoder.advance(model, params, Tokens(now.latest, at - first), cache, attend)
        made = jax.tree.map(partial(_with_token, now.length - 1), now.made, new)
        latest = jnp.where(has_ended(now.latest, how.end_tokens), now.latest, choose(scores(x, head), now.length))
        return _Progress(now.length + 1, latest, jnp.where(column >= now.length, latest[..., None], now.output), made)

    x, kept = decoder.prefill(model, params, Tokens.of(ids, starts))
    prompts = jax.tree.map(lambda x: x.swapaxes(-3, -2), kept)
    empty = jax.tree.map(lambda x: jnp.zeros((*x.shape[:-2], how.samples, room, x.shape[-1]), x.dtype), prompts)
    latest = choose(jnp.broadcast_to(scores(x[:, -1:], head), (rows, how.samples, len(head))), 0)
    column = lax.broadcasted_iota(jnp.int32, (rows, how.samples, how.tokens), 2)
    # The latest token fills the rest of its row, so rows that end early need nothing more.
    output = jnp.broadcast_to(latest[..., None], column.shape)
    return lax.while_loop(goes_on, advance, _Progress(jnp.int32(1), latest, output, empty)).output


def has_ended(tokens: jax.Array, end_tokens: Sequence[int]) -> jax.Array:
    ends = jnp.array(end_tokens, jnp.int32)
    return (tokens[..., None] == jnp.broadcast_to(ends, (*tokens.shape, len(ends)))).any(-1)


def _with_token(at: jax.Array, made: jax.Array, new: jax.Array) -> jax.Array:
    return lax.dynamic_update_slice_in_dim(made, new.swapaxes(-3, -2)[..., None, :], at, made.ndim - 2)


def _attend(visible: jax.Array, cache: tuple[_Cache, _Cache], q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    """The token's own key stays apart from the cache, which a scan over layers would otherwise have to copy."""
    (keys, values), (rows, samples, groups, size) = cache, k.shape
    product = partial(jnp.einsum, preferred_element_type=jnp.float32)
    queries = q.reshape(rows, samples, groups, -1, size).swapaxes(1, 2)
    k, v = (x.swapaxes(1, 2)[:, :, :, None].astype(jnp.float32) for x in (k, v))
    earlier = product("bgshd,bgtd->bgsht", queries, keys.prompt), product("bgshd,bgstd->bgsht", queries, keys.made)
    of_earlier = jnp.where(visible[:, None, None, None], jnp.concatenate(earlier, -1), -jnp.inf)
    of_own = (queries.astype(jnp.float32) * k).sum(-1, keepdims=True)
    weights = jax.nn.softmax(jnp.concatenate([of_own, of_earlier], -1) * size**-0.5)
    own, of_prompt, of_made = jnp.split(weights, [1, 1 + keys.prompt.shape[2]], -1)
    mixed = own * v + product("bgsht,bgtd->bgshd", of_prompt.astype(q.dtype), values.prompt)
    mixed += product("bgsht,bgstd->bgshd", of_made.astype(q.dtype), values.made)
    return mixed.swapaxes(1, 2).reshape(q.shape).astype(q.dtype)


def pick(logits: jax.Array, key: jax.Array | None, temperature: float, top_k: int | None) -> jax.Array:
    """A token for each row of scores: the likeliest, or with a key a sample."""
    if key is None:
        return logits.argmax(-1).astype(jnp.int32)
    *rows, count = logits.shape
    if top_k is not None and top_k < count:
        logits = jnp.where(logits >= lax.top_k(logits, top_k)[0][..., -1:], logits, -jnp.inf)
    logits /= temperature
    if count <= 4 * _BLOCK:
        return jax.random.categorical(key, logits).astype(jnp.int32)
    # A block and then a token in it. The odds are the same, and it draws far fewer random numbers.
    gaps = [(0, 0)] * len(rows) + [(0, -count % _BLOCK)]
    blocks, keys = jnp.pad(logits, gaps, constant_values=-jnp.inf).reshape(*rows, -1, _BLOCK), jax.random.split(key)
    block = jax.random.categorical(keys[0], jax.nn.logsumexp(blocks, -1))
    inside = jnp.take_along_axis(blocks, block[..., None, None], -2, mode="clip")[..., 0, :]
    return (block * _BLOCK + jax.random.categorical(keys[1], inside)).astype(jnp.int32)
