"""GPT-2, with the tensor names and shapes of its Hugging Face checkpoints."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from meshloom._base.paths import flatten_with_paths
from meshloom._checkpoint.importers.tensors import Tensor
from meshloom._layout.lazy import Lazy
from meshloom._ops import head as _head
from meshloom.models import _generation, _layers, _settings
from meshloom.models._family import Family, scoring, staged
from meshloom.models._files import checked_tensor, lazy_weight
from meshloom.models._layers import Params, Patterns, Rows
from meshloom.models._quantized import with_weight
from meshloom.models._tokens import Tokens, as_rows, shifted, starts_of

# Width, layers and heads.
_PUBLISHED = {
    "gpt2": (768, 12, 12),
    "gpt2-medium": (1024, 24, 16),
    "gpt2-large": (1280, 36, 20),
    "gpt2-xl": (1600, 48, 25),
}

_CONFIG_NAMES = {
    "vocabulary": "vocab_size",
    "context": "n_positions",
    "width": "n_embd",
    "layers": "n_layer",
    "heads": "n_head",
    "hidden": "n_inner",
    "epsilon": "layer_norm_epsilon",
    "dropout": "resid_pdrop",
    "attention_dropout": "attn_pdrop",
    "embedding_dropout": "embd_pdrop",
    "initializer_range": "initializer_range",
}

_FIXED_CONFIG: dict[str, tuple[Any, ...]] = {
    "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
    "add_cross_attention": (False,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "scale_attn_weights": (True,),
    "tie_word_embeddings": (True,),
}
_ABSENT_CONFIG: dict[str, tuple[Any, ...]] = {
    "is_causal": (True, None),
    "pruned_heads": ({}, None),
    "quantization_config": (None,),
}


@dataclass(frozen=True, kw_only=True)
class GPT2(_settings.Sizes):
    """A decoder whose output head is tied to its embedding. It holds sizes, not weights.

    Its attributes are the constructor's arguments: `vocabulary`, `context`, `width`, `layers` and `heads` in that
    order, and the others by keyword. Dropout applies only in calls that are given a `key`.

    Raises:
        ValueError: A size or a rate is out of range.

    Example:
        ```python
        import jax
        import meshloom as ml

        model = ml.models.GPT2(vocabulary=32, context=8, width=8, layers=1, heads=2, dropout=0.1)
        params = model.init(jax.random.key(0))
        loss = model.loss(params, [[1, 2, 3]], key=jax.random.key(1))
        ```
    """

    epsilon: float = 1e-5
    """What the layer norms add to the variance."""
    compute_dtype: DTypeLike = "float32"
    """What the float32 weights are cast to, once, before use."""
    stacked: bool = False
    """Hold all blocks in one set of arrays with a leading dimension of layers, and run them by `lax.scan`."""
    remat: bool = False
    """Recompute each block's activations in the backward pass."""
    dropout: float = 0.0
    """The rate of dropout on the outputs of attention and the feed-forward layers."""
    attention_dropout: float | None = None
    """The rate of dropout on attention's probabilities. None means `dropout`."""
    embedding_dropout: float | None = None
    """The rate of dropout on the embeddings. None means `dropout`."""
    initializer_range: float = 0.02
    """The standard deviation of what `init` draws. Positions get half of it, and projections less with depth."""

    def __post_init__(self) -> None:
        super().__post_init__()
        _settings.check_heads(self)
        _settings.fill_rates(self, "attention_dropout", "embedding_dropout")
        _settings.check_positive("initializer_range", self.initializer_range)

    @classmethod
    def named(cls, name: str, **options: Any) -> Self:
        """A published model's sizes, with no download.

        Args:
            name: "gpt2", "gpt2-medium", "gpt2-large" or "gpt2-xl".
            **options: Keyword-only fields, such as `compute_dtype`.

        Returns:
            The model, without weights.

        Raises:
            ValueError: No model has that name.

        Example:
            ```python
            import meshloom as ml

            assert ml.models.GPT2.named("gpt2-xl").layers == 48
            ```
        """
        if name not in _PUBLISHED:
            raise ValueError(f"no GPT-2 size is named {name!r}; choose from {', '.join(_PUBLISHED)}")
        return cls(50257, 1024, *_PUBLISHED[name], **dict[str, Any](dropout=0.1) | options)

    @classmethod
    def from_config(cls, config: Mapping[str, Any], **options: Any) -> Self:
        """The model that a Hugging Face `config.json` describes.

        Args:
            config: The contents of the file. A setting that it leaves out has the default of Transformers.
            **options: Fields that replace the config's, such as `compute_dtype`.

        Returns:
            The model, without weights.

        Raises:
            ValueError: The config has a setting that the model does not implement.

        Example:
            ```python
            import meshloom as ml

            model = ml.models.GPT2.from_config({"n_layer": 6, "attn_pdrop": 0.0})
            assert (model.layers, model.dropout, model.attention_dropout) == (6, 0.1, 0.0)
            ```
        """
        given = _settings.read_config(config, _CONFIG_NAMES, _FIXED_CONFIG)
        # Transformers reads the usual names too, and they win.
        given |= _settings.read_config(config, _settings.SIZE_NAMES, _ABSENT_CONFIG)
        return cls(**_settings.with_options(vars(cls.named("gpt2")) | given, options))

    def to_config(self) -> dict[str, Any]:
        """Describe the model to Transformers.

        Returns:
            The contents of a Hugging Face `config.json`.

        Example:
            ```python
            import meshloom as ml

            model = ml.models.GPT2(vocabulary=32, context=8, width=8, layers=1, heads=2)
            assert ml.models.GPT2.from_config(model.to_config()) == model
            ```
        """
        return {
            "model_type": "gpt2",
            "architectures": ["GPT2LMHeadModel"],
            **{name: getattr(self, field) for field, name in _CONFIG_NAMES.items()},
            **{name: values[0] for name, values in _FIXED_CONFIG.items()},
        }

    @property
    def dims(self) -> Patterns:
        """Names for the dimensions of the weights, for a `Loop`'s `dims=`.

        The names are `vocab`, `embed` (the width), `num_heads`, `intermediate` (the feed-forward width)
        and, in a stacked model, `layers`.

        Example:
            ```python
            import jax
            import meshloom as ml

            model = ml.models.GPT2(vocabulary=32, context=8, width=8, layers=1, heads=2)
            params = model.init(jax.random.key(0))
            mesh, step = ml.Mesh("all:2"), lambda params, ids: (params, model.loss(params, ids))
            loop = ml.Loop(step, params, mesh=mesh, layouts="num_heads:all", dims=model.dims)
            assert loop.explain().device_bytes < loop.explain().state_bytes
            ```
        """
        block: Patterns = {
            "attn/c_attn/weight": ("embed", "num_heads"),
            "attn/c_attn/bias": ("num_heads",),
            "attn/c_proj/weight": ("num_heads", "embed"),
            "mlp/c_fc/weight": ("embed", "intermediate"),
            "mlp/c_fc/bias": ("intermediate",),
            "mlp/c_proj/weight": ("intermediate", "embed"),
        }
        if self.stacked:
            vectors = ("c_proj/bias", "ln_1/weight", "ln_1/bias", "ln_2/weight", "ln_2/bias")
            block = _layers.stacked_dims(block, vectors)
        return {"wte/weight": ("vocab", "embed"), "wpe/weight": (None, "embed"), **block}

    @property
    def layouts(self) -> Patterns:
        """Rules for a `Loop`'s `layouts=` that split the model over the mesh axis `model`.

        They split the vocabulary, the heads and the feed-forward width.

        Example:
            ```python
            import meshloom as ml

            model = ml.models.GPT2(vocabulary=32, context=8, width=8, layers=1, heads=2)
            assert model.layouts["wte/weight"] == ("model", None)
            ```
        """
        return _layers.default_layouts(self.dims)

    def init(self, key: jax.Array) -> Params:
        """New float32 weights. A key gives the same values stacked or not.

        Args:
            key: A PRNG key.

        Returns:
            Nested dicts and lists of arrays, with the names and shapes that Transformers gives them.

        Example:
            ```python
            import jax
            import meshloom as ml

            model = ml.models.GPT2(vocabulary=32, context=8, width=8, layers=1, heads=2)
            params = model.init(jax.random.key(0))
            assert params["transformer"]["wte"]["weight"].shape == (32, 8)
            ```
        """
        keys = jax.random.split(key, self.layers + 2)
        if self.stacked:
            blocks: Any = jax.vmap(self._init_block)(keys[2:])
        else:
            blocks = [self._init_block(block_key) for block_key in keys[2:]]
        return {
            "transformer": {
                "wte": {"weight": _layers.normal(keys[0], (self.vocabulary, self.width), self.initializer_range)},
                "wpe": {"weight": _layers.normal(keys[1], (self.context, self.width), self.initializer_range / 2)},
                "h": blocks,
                "ln_f": _layers.new_norm(self.width),
            }
        }

    def logits(
        self, params: Params, input_ids: Rows, *, segments: Rows | None = None, key: jax.Array | None = None
    ) -> jax.Array:
        """Scores for the token that follows each of `input_ids`.

        Args:
            params: The weights, from `init` or `load`.
            input_ids: Tokens, `[..., tokens]`.
            segments: Shaped like `input_ids`. Each run of equal numbers is a text of its own, read as if alone.
            key: A PRNG key, which turns dropout on. Give another at each step.

        Returns:
            Float32, `[..., tokens, vocabulary]`.

        Example:
            ```python
            import jax
            import meshloom as ml

            model = ml.models.GPT2(vocabulary=32, context=8, width=8, layers=1, heads=2)
            params = model.init(jax.random.key(0))
            assert model.logits(params, [[1, 2, 3]]).shape == (1, 3, 32)
            ```
        """
        ids = _layers.check_ids(input_ids, vocabulary=self.vocabulary, shortest=1, longest=self.context)
        params = _layers.cast(params, self.compute_dtype)
        x, _ = _output(self, params, Tokens.of(as_rows(ids), starts_of(segments, ids)), key)
        logits = jnp.einsum("...d,vd->...v", x, _table(self, params).astype(x.dtype)).astype(jnp.float32)
        return logits.reshape(*ids.shape, self.vocabulary)

    def log_probs(
        self, params: Params, input_ids: Rows, *, segments: Rows | None = None, key: jax.Array | None = None
    ) -> jax.Array:
        """The log-probability of each token given those before it. It never holds all the logits.

        Args:
            params: The weights, from `init` or `load`.
            input_ids: Tokens, `[..., tokens]`. A row may hold `context + 1`.
            segments: As for `loss`. The first token of each text gets 0.
            key: A PRNG key, which turns dropout on.

        Returns:
            Float32, `[..., tokens - 1]`, for all but the first token of each row.

        Example:
            ```python
            import jax
            import meshloom as ml

            model = ml.models.GPT2(vocabulary=32, context=8, width=8, layers=1, heads=2)
            assert model.log_probs(model.init(jax.random.key(0)), [[1, 2, 3]]).shape == (1, 2)
            ```
        """
        ids = _layers.check_ids(input_ids, vocabulary=self.vocabulary, shortest=2, longest=self.context + 1)
        tokens, targets = shifted(ids, segments)
        x, _ = _output(self, params, tokens, key)
        return _head.log_probs(x, _table(self, params), targets).reshape(*ids.shape[:-1], -1)

    def loss(
        self,
        params: Params,
        input_ids: Rows,
        *,
        mask: Rows | None = None,
        segments: Rows | None = None,
        key: jax.Array | None = None,
    ) -> jax.Array:
        """The loss of predicting each token from those before it. The first token of a text is not scored.

        Args:
            params: The weights, from `init` or `load`.
            input_ids: Tokens, `[..., tokens]`. A row may hold `context + 1`.
            mask: Shaped like `input_ids`. A token where it is false is not scored, but later tokens see it. So pad
                on the right, or give the padding a segment.
            segments: Shaped like `input_ids`. Each run of equal numbers is a text of its own, read as if alone.
            key: A PRNG key, which turns dropout on. Give another at each step.

        Returns:
            The mean cross-entropy of the scored tokens, a float32 scalar.

        Example:
            ```python
            import jax
            import numpy as np
            import meshloom as ml

            model = ml.models.GPT2(vocabulary=32, context=8, width=8, layers=1, heads=2)
            params = model.init(jax.random.key(0))
            loss, gradients = jax.value_and_grad(model.loss)(params, np.array([[1, 2, 3]]))
            ```
        """
        ids = _layers.check_ids(input_ids, vocabulary=self.vocabulary, shortest=2, longest=self.context + 1)
        counted = None if mask is None else jnp.asarray(mask, bool)[..., 1:]
        if segments is not None:
            segments = _layers.check_segments(segments, ids)
            goes_on = segments[..., 1:] == segments[..., :-1]
            counted, segments = goes_on if counted is None else counted & goes_on, segments[..., :-1]
        logits = self.logits(params, ids[..., :-1], segments=segments, key=key)
        return _layers.cross_entropy(logits, ids[..., 1:], counted)

    def generate(
        self,
        params: Params,
        input_ids: Rows,
        tokens: int,
        *,
        key: jax.Array | None = None,
        temperature: float = 1.0,
        top_k: int | None = None,
        mask: Rows | None = None,
        end_tokens: int | Sequence[int] | None = None,
        samples: int | None = None,
    ) -> jax.Array:
        """Continue each prompt.

        Args:
            params: The weights, from `init` or `load`.
            input_ids: The prompts, a row each.
            tokens: How many tokens to add.
            key: A PRNG key, to sample with. Without one, each token is the likeliest.
            temperature: What the scores are divided by before sampling.
            top_k: Sample from only this many of the likeliest tokens.
            mask: Shaped like `input_ids`, and false on the prompts' padding, which may be on either side.
            end_tokens: A row that reaches one of these repeats it to the end.
            samples: How many times to continue each prompt. It is read once for all of them.

        Returns:
            The new tokens without the prompts, `[..., tokens]`, or with `samples`, `[..., samples, tokens]`.

        Raises:
            ValueError: The prompt and the new tokens do not fit the context, or an option of sampling has no `key`.

        Example:
            ```python
            import jax
            import meshloom as ml

            model = ml.models.GPT2(vocabulary=32, context=8, width=8, layers=1, heads=2)
            params = model.init(jax.random.key(0))
            assert model.generate(params, [[1, 2, 3]], 4).shape == (1, 4)
            ```
        """
        ids = _layers.check_ids(input_ids, vocabulary=self.vocabulary, shortest=1, longest=self.context)
        ends = () if end_tokens is None else end_tokens
        how = dict[str, Any](key=key, temperature=temperature, top_k=top_k, mask=mask, end_tokens=ends, samples=samples)
        return _generation.generate(_DECODER, self, params, ids, tokens, **how)

    def _init_block(self, key: jax.Array) -> Params:
        width, hidden = self.width, self.hidden or 4 * self.width
        keys = iter(jax.random.split(key, 4))
        # Projections onto the residual stream shrink with depth, so that its variance does not grow.
        residual = self.initializer_range * (2 * self.layers) ** -0.5

        def dense(inputs: int, outputs: int, scale: float = self.initializer_range) -> Params:
            weight = _layers.normal(next(keys), (inputs, outputs), scale)
            return {"weight": weight, "bias": jnp.zeros(outputs, jnp.float32)}

        return {
            "ln_1": _layers.new_norm(width),
            "attn": {"c_attn": dense(width, 3 * width), "c_proj": dense(width, width, residual)},
            "ln_2": _layers.new_norm(width),
            "mlp": {"c_fc": dense(width, hidden), "c_proj": dense(hidden, width, residual)},
        }


Mix = Callable[[Any, jax.Array, jax.Array, jax.Array, jax.Array | None], jax.Array]
"""Attention, from a layer's cache, its queries, keys and values by head, and a key for dropout."""


def _decode(
    model: GPT2, params: Params, tokens: Tokens, key: jax.Array | None, mix: Mix, cache: Any = None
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


def _block(model: GPT2, mix: Mix, x: jax.Array, inputs: tuple[Params, jax.Array | None, Any]) -> tuple[jax.Array, Any]:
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


def _prefill(model: GPT2, params: Params, tokens: Tokens, key: jax.Array | None = None) -> tuple[jax.Array, Any]:
    visible = tokens.visible()[:, None]

    def mix(cache: None, q: jax.Array, k: jax.Array, v: jax.Array, key: jax.Array | None) -> jax.Array:
        return _layers.attend(q, k, v, visible, partial(_layers.dropout, rate=model.attention_dropout, key=key))

    return _decode(model, params, tokens, key, mix)


def _output(model: GPT2, params: Params, tokens: Tokens, key: jax.Array | None) -> tuple[jax.Array, None]:
    return _prefill(model, params, tokens, key)[0], None


def _advance(
    model: GPT2, params: Params, tokens: Tokens, cache: Any, attend: _generation.Attend
) -> tuple[jax.Array, Any]:
    return _decode(model, params, tokens, None, lambda cache, q, k, v, _: attend(cache, q, k, v), cache)


def _table(model: GPT2, params: Params) -> jax.Array:
    return jnp.asarray(params["transformer"]["wte"]["weight"])


def _tensor_names(model: GPT2, path: str) -> dict[str, tuple[int, ...]]:
    name = path.replace("/", ".")
    start, blocks, rest = f".{name}".partition(".h.")
    if not (model.stacked and blocks):
        return {name: ()}
    return {f"{start}.h.{layer}.{rest}"[1:]: (layer,) for layer in range(model.layers)}


def _from_tensors(model: GPT2, tensors: Mapping[str, Tensor], source: object) -> Params:
    stored = {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()}
    if any(name.startswith(f"h.{model.layers}.") for name in stored):
        raise ValueError(f"{source} holds more than the {model.layers} layers that config.json gives")

    def leaf(path: str, shape: tuple[int, ...]) -> Lazy:
        names = _tensor_names(model, path.removeprefix("transformer/")).items()
        return lazy_weight({i: checked_tensor(stored.get(n), n, shape[len(i) :], source) for n, i in names}, shape)

    paths, leaves, structure = flatten_with_paths(jax.eval_shape(lambda: model.init(jax.random.key(0))))
    return structure.unflatten([leaf(path, x.shape) for path, x in zip(paths, leaves, strict=True)])


_DECODER = _generation.Decoder(_prefill, _advance, _table)

FAMILY = Family(
    model=GPT2,
    model_types=("gpt2",),
    from_tensors=_from_tensors,
    tensor_names=_tensor_names,
    score=scoring(_output, _table),
    kept_values=lambda model, tokens: 22 * model.width + 2 * model.heads * tokens,
    projections=("c_attn", "c_proj", "c_fc"),
    tables=lambda model: ("wte",),
    staged_layouts=lambda model: staged("h", model),
    is_transposed=True,
)
