"""From tokens to the last layer's output."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from meshloom.models import _generation, _layers
from meshloom.models._layers import Params
from meshloom.models._quantized import with_weight
from meshloom.models._tokens import Tokens

if TYPE_CHECKING:
    from meshloom.models._gpt2.model import GPT2

Mix = Callable[[Any, jax.Array, jax.Array, jax.Array, jax.Array | None], jax.Array]
"""Attention, from a layer's cache, its queries, keys and values by head, and a key for dropout."""


def _decode(
    model: "GPT2", params: Params, tokens: Tokens, key: jax.Array | None, mix: Mix, cache: Any = None
) -> tuple[jax.Array, Any]:
    """The normed output, and each layer's keys and values."""
    weights = _layers.cast(params["transformer"], model.compute_dtype)
    # The residual stream stays in float32: in published weights a few of its features are very large.
    places = weights["wpe"]["weight"]
    # A slice's gradient is split as the table is, where a look-up's would be summed whole.
    is_plain = cache is None and tokens.segments is None and tokens.reach is None
    places = places[: tokens.ids.shape[1]] if is_plain else places[tokens.positions]
    x = _layers.add_bias(weights["wte"]["weight"][tokens.ids], places).astype(jnp.float32)
    count = model.layers if model.stacked else len(weights["h"])
    keys = _layers.split_key(key, count + 1)
    x = _layers.dropout(x, model.embedding_dropout, keys[0])
    block: Callable[..., Any] = partial(_block, model, mix)
    block = jax.checkpoint(block, prevent_cse=not model.stacked) if model.remat else block
    layers: Any = weights["h"], None if key is None else keys[1:], cache
    if not model.stacked:
        layers = zip(weights["h"], keys[1:], cache or [None] * count, strict=True)
    x, kept = _layers.through_layers(model.stacked, block, x, layers)
    return _layers.layer_norm(weights["ln_f"], x, model.epsilon), kept


def _block(
    model: "GPT2", mix: Mix, x: jax.Array, inputs: tuple[Params, jax.Array | None, Any]
) -> tuple[jax.Array, Any]:
    layer, block_key, cache = inputs
    keys = iter(_layers.split_key(block_key, 3))

    def add(x: jax.Array, projection: Params, inner: jax.Array) -> jax.Array:
        return x + _layers.dropout(_dense(projection, inner).astype(x.dtype), model.dropout, next(keys))

    attention, mlp = layer["attn"], layer["mlp"]
    # The softmax cancels the keys' bias. Left in, its gradient is rounding noise, which Adam magnifies.
    bias = jnp.where(jnp.arange(3 * model.width) // model.width == 1, 0, attention["c_attn"]["bias"])
    joined = _dense(attention["c_attn"] | {"bias": bias}, _layers.layer_norm(layer["ln_1"], x, model.epsilon))
    q, k, v = (part.reshape(*x.shape[:-1], model.heads, -1) for part in jnp.split(joined, 3, axis=-1))
    x = add(x, attention["c_proj"], mix(cache, q, k, v, next(keys)).reshape(x.shape))
    hidden = jax.nn.gelu(_dense(mlp["c_fc"], _layers.layer_norm(layer["ln_2"], x, model.epsilon)))
    return add(x, mlp["c_proj"], hidden), (k, v)


def _dense(params: Params, x: jax.Array) -> jax.Array:
    y = with_weight(jnp.matmul, x, params["weight"])
    return _layers.add_bias(y + _layers.low_rank(params, x) if _layers.has_adapter(params) else y, params["bias"])


def _prefill(model: "GPT2", params: Params, tokens: Tokens, key: jax.Array | None = None) -> tuple[jax.Array, Any]:
    visible = tokens.visible()[:, None]

    def mix(cache: None, q: jax.Array, k: jax.Array, v: jax.Array, key: jax.Array | None) -> jax.Array:
        return _layers.attend(q, k, v, visible, partial(_layers.dropout, rate=model.attention_dropout, key=key))

    return _decode(model, params, tokens, key, mix)


def output(model: "GPT2", params: Params, tokens: Tokens, key: jax.Array | None) -> tuple[jax.Array, None]:
    return _prefill(model, params, tokens, key)[0], None


def _advance(
    model: "GPT2", params: Params, tokens: Tokens, cache: Any, attend: _generation.Attend
) -> tuple[jax.Array, Any]:
    return _decode(model, params, tokens, None, lambda cache, q, k, v, _: attend(cache, q, k, v), cache)


def table(model: "GPT2", params: Params) -> jax.Array:
    return jnp.asarray(params["transformer"]["wte"]["weight"])


DECODER = _generation.Decoder(_prefill, _advance, table)
