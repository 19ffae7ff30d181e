"""GPT-2, with the tensor names and shapes of its Hugging Face checkpoints."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from meshloom._ops import head as _head
from meshloom.models import _generation, _layers, _settings
from meshloom.models._family import Family, scoring, staged
from meshloom.models._gpt2 import decoder, tensors
from meshloom.models._layers import Params, Patterns, Rows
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
        x, _ = decoder.output(self, params, Tokens.of(as_rows(ids), starts_of(segments, ids)), key)
        logits = jnp.einsum("...d,vd->...v", x, decoder.table(self, params).astype(x.dtype)).astype(jnp.float32)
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
        x, _ = decoder.output(self, params, tokens, key)
        return _head.log_probs(x, decoder.table(self, params), targets).reshape(*ids.shape[:-1], -1)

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
        return _generation.generate(decoder.DECODER, self, params, ids, tokens, **how)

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


FAMILY = Family(
    model=GPT2,
    model_types=("gpt2",),
    from_tensors=tensors.from_tensors,
    tensor_names=tensors.tensor_names,
    score=scoring(decoder.output, decoder.table),
    kept_values=lambda model, tokens: 22 * model.width + 2 * model.heads * tokens,
    projections=("c_attn", "c_proj", "c_fc"),
    tables=lambda model: ("wte",),
    staged_layouts=lambda model: staged("h", model),
    is_transposed=True,
)
