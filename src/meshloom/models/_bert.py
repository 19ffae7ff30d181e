"""BERT, with the tensor names and shapes of its Hugging Face checkpoints."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from meshloom.models import _layers
from meshloom.models._layers import Params

_CONFIG_NAMES = {
    "vocabulary": "vocab_size",
    "context": "max_position_embeddings",
    "width": "hidden_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "hidden": "intermediate_size",
    "segments": "type_vocab_size",
    "epsilon": "layer_norm_eps",
}

_FIXED_CONFIG: dict[str, tuple[Any, ...]] = {
    "add_cross_attention": (False,),
    "hidden_act": ("gelu",),
    "is_decoder": (False,),
    "position_embedding_type": ("absolute", None),
    "tie_word_embeddings": (True,),
}


@dataclass(frozen=True, kw_only=True)
class BERT(_layers.Sizes):
    """An encoder with a pooler and a masked-language head. It holds sizes, not weights. No dropout."""

    segments: int = 2
    epsilon: float = 1e-12
    compute_dtype: Any = "float32"
    """What the float32 weights are cast to, once, before use."""
    remat: bool = False
    """Recompute each block's activations in the backward pass."""
    pooler: bool = True
    language_head: bool = True

    @classmethod
    def from_config(cls, config: Mapping[str, Any], **options: Any) -> "BERT":
        """The model that a Hugging Face `config.json` describes."""
        given = _layers.read_config(config, _CONFIG_NAMES, _FIXED_CONFIG)
        return cls(**vars(cls(30522, 512, 768, 12, 12)) | given | options)

    @property
    def layouts(self) -> dict[str, tuple[str | None, ...]]:
        """Rules for `Loop` that split the vocabulary, the heads and the feed-forward width over `model`."""
        return {
            "word_embeddings/weight": ("model", None),
            "attention/self/*/weight": ("model", None),
            "attention/self/*/bias": ("model",),
            "intermediate/dense/weight": ("model", None),
            "intermediate/dense/bias": ("model",),
            "output/dense/weight": (None, "model"),
            **({"cls/predictions/bias": ("model",)} if self.language_head else {}),
        }

    def init(self, key: jax.Array) -> Params:
        """New float32 weights."""
        width, hidden = self.width, self.hidden or 4 * self.width
        keys = iter(jax.random.split(key, 6 * self.layers + 5))

        def table(rows: int, columns: int = width) -> Params:
            return {"weight": _layers.normal(next(keys), (rows, columns))}

        def dense(inputs: int = width, outputs: int = width) -> Params:
            return table(outputs, inputs) | {"bias": jnp.zeros(outputs, jnp.float32)}

        def normed_dense(inputs: int = width) -> Params:
            return {"dense": dense(inputs), "LayerNorm": _layers.new_norm(width)}

        def block() -> Params:
            projections = {name: dense() for name in ("query", "key", "value")}
            return {
                "attention": {"self": projections, "output": normed_dense()},
                "intermediate": {"dense": dense(width, hidden)},
                "output": normed_dense(hidden),
            }

        embeddings = {
            "word_embeddings": table(self.vocabulary),
            "position_embeddings": table(self.context),
            "token_type_embeddings": table(self.segments),
            "LayerNorm": _layers.new_norm(width),
        }
        blocks = [block() for _ in range(self.layers)]
        params: Params = {"bert": {"embeddings": embeddings, "encoder": {"layer": blocks}}}
        if self.pooler:
            params["bert"]["pooler"] = {"dense": dense()}
        if self.language_head:
            bias = jnp.zeros(self.vocabulary, jnp.float32)
            params["cls"] = {"predictions": {"transform": normed_dense(), "bias": bias}}
        return params

    def encode(self, params: Params, input_ids: Any, *, mask: Any = None, segments: Any = None) -> jax.Array:
        """The last layer's float32 output, `[..., tokens, width]`.

        `mask` is false on padding, and `segments` gives each token's sentence, 0 by default.
        """
        weights = _layers.cast(params, self.compute_dtype)
        return self._encode(weights["bert"], input_ids, mask, segments).astype(jnp.float32)

    def pooled(self, params: Params, input_ids: Any, *, mask: Any = None, segments: Any = None) -> jax.Array:
        """The pooler's float32 summary of each row, `[..., width]`."""
        if not self.pooler:
            raise ValueError("this BERT has no pooler weights; use encode() and pool its output yourself")
        weights = _layers.cast(params, self.compute_dtype)["bert"]
        first = self._encode(weights, input_ids, mask, segments)[..., 0, :]
        return jnp.tanh(_dense(weights["pooler"]["dense"], first).astype(jnp.float32))

    def logits(self, params: Params, input_ids: Any, *, mask: Any = None, segments: Any = None) -> jax.Array:
        """Float32 scores `[..., tokens, vocabulary]` for the token at each position."""
        if not self.language_head:
            raise ValueError("this BERT has no masked-language head; build a loss on pooled() or encode()")
        weights = _layers.cast(params, self.compute_dtype)
        head = weights["cls"]["predictions"]
        x = _dense(head["transform"]["dense"], self._encode(weights["bert"], input_ids, mask, segments))
        x = _layers.layer_norm(head["transform"]["LayerNorm"], _gelu(x), self.epsilon)
        tied = weights["bert"]["embeddings"]["word_embeddings"] | {"bias": head["bias"]}
        return _dense(tied, x).astype(jnp.float32)

    def loss(
        self, params: Params, input_ids: Any, *, labels: Any = None, mask: Any = None, segments: Any = None
    ) -> jax.Array:
        """Mean cross-entropy against `labels`, by default `input_ids`. Negative labels are not scored."""
        logits = self.logits(params, input_ids, mask=mask, segments=segments)
        targets = jnp.asarray(input_ids if labels is None else labels, jnp.int32)
        counted = targets >= 0 if mask is None else (targets >= 0) & jnp.asarray(mask, bool)
        return _layers.cross_entropy(logits, targets, counted)

    def _encode(self, weights: Params, input_ids: Any, mask: Any, segments: Any) -> jax.Array:
        ids = _layers.check_ids(input_ids, vocabulary=self.vocabulary, shortest=1, longest=self.context)
        tables = weights["embeddings"]
        x = tables["word_embeddings"]["weight"][ids]
        x = _layers.add_bias(x, tables["position_embeddings"]["weight"][: ids.shape[-1]])
        sentence = 0 if segments is None else jnp.asarray(segments)
        x = _layers.add_bias(x, tables["token_type_embeddings"]["weight"][sentence])
        x = _layers.layer_norm(tables["LayerNorm"], x, self.epsilon)
        visible = True if mask is None else jnp.asarray(mask, bool)[..., None, None, :]
        block = jax.checkpoint(self._block) if self.remat else self._block
        for layer in weights["encoder"]["layer"]:
            x = block(layer, x, visible)
        return x

    def _block(self, layer: Params, x: jax.Array, visible: Any) -> jax.Array:
        def add_and_norm(output: Params, inner: jax.Array, residual: jax.Array) -> jax.Array:
            total = residual + _dense(output["dense"], inner)
            return _layers.layer_norm(output["LayerNorm"], total, self.epsilon)

        projections = layer["attention"]["self"]
        query, value = _dense(projections["query"], x), _dense(projections["value"], x)
        # The softmax cancels the keys' bias. Left in, its gradient is rounding noise, which Adam magnifies.
        key = _project(projections["key"]["weight"], x)
        mixed = _layers.attend(query, key, value, self.heads, visible)
        x = add_and_norm(layer["attention"]["output"], mixed, x)
        return add_and_norm(layer["output"], _gelu(_dense(layer["intermediate"]["dense"], x)), x)


def _project(weight: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.einsum("...i,oi->...o", x, weight)


def _dense(params: Params, x: jax.Array) -> jax.Array:
    return _layers.add_bias(_project(params["weight"], x), params["bias"])


def _gelu(x: jax.Array) -> jax.Array:
    return jax.nn.gelu(x, approximate=False)
