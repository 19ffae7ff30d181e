"""The public class: it checks what it is given, and makes weights and their layouts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from meshloom._base.paths import flatten_with_paths
from meshloom._layout.lazy import Lazy
from meshloom._ops import head as _head
from meshloom.models import _generation, _layers
from meshloom.models._family import Family, scoring, staged
from meshloom.models._layers import Params, Patterns, Rows
from meshloom.models._llama import config as configs
from meshloom.models._llama import decoder, tensors, weights
from meshloom.models._llama.settings import MODEL_TYPES, Settings
from meshloom.models._quantized import is_quantized
from meshloom.models._tokens import Tokens, as_rows, shifted, starts_of

_LLAMA_2 = {"vocabulary": 32000, "width": 4096, "layers": 32, "heads": 32, "start_token": 1, "end_tokens": (2,)}
_LLAMA_3 = {"vocabulary": 128256, "context": 8192, "kv_heads": 8, "rope_theta": 5e5}
_LLAMA_3_TOKENS = {"start_token": 128000, "end_tokens": (128001,)}
_PUBLISHED: dict[str, dict[str, Any]] = {
    "llama-2-7b": {**_LLAMA_2, "context": 4096, "hidden": 11008},
    "llama-3-8b": {**_LLAMA_3, **_LLAMA_3_TOKENS, "width": 4096, "layers": 32, "heads": 32, "hidden": 14336},
    "llama-3-70b": {**_LLAMA_3, **_LLAMA_3_TOKENS, "width": 8192, "layers": 80, "heads": 64, "hidden": 28672},
    "mixtral-8x7b": {**_LLAMA_2, "context": 32768, "hidden": 14336, "kv_heads": 8, "experts": 8, "rope_theta": 1e6},
}


@dataclass(frozen=True)
class Llama(Settings):
    """A decoder of the Llama, Mistral, Mixtral, Qwen 2 or Qwen 3 type. It holds sizes, not weights.

    Its attributes are the constructor's arguments: `vocabulary`, `context`, `width`, `layers` and `heads` in that
    order, and the others by keyword. It has no dropout.

    Raises:
        ValueError: A size is out of range, or the options do not fit together.

    Example:
        ```python
        import jax
        import meshloom as ml

        model = ml.models.Llama(vocabulary=32, context=8, width=8, layers=1, heads=2, kv_heads=1)
        params = model.init(jax.random.key(0))
        loss = model.loss(params, [[1, 2, 3]])
        ```
    """

    @classmethod
    def named(cls, name: str, **options: Any) -> Self:
        """A published model's sizes, with no download.

        Args:
            name: "llama-2-7b", "llama-3-8b", "llama-3-70b" or "mixtral-8x7b".
            **options: Fields that replace the published ones, such as `compute_dtype`.

        Returns:
            The model, without weights.

        Raises:
            ValueError: No model has that name.

        Example:
            ```python
            import meshloom as ml

            assert ml.models.Llama.named("llama-3-8b").kv_heads == 8
            ```
        """
        if name not in _PUBLISHED:
            raise ValueError(f"no Llama size is named {name!r}; choose from {', '.join(_PUBLISHED)}")
        return cls(**_PUBLISHED[name] | options)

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

            model = ml.models.Llama.from_config({"model_type": "mistral", "num_hidden_layers": 2})
            assert (model.layers, model.window) == (2, 4096)
            ```
        """
        return cls(**configs.read(config) | options)

    def to_config(self) -> dict[str, Any]:
        """Describe the model to Transformers.

        Returns:
            The contents of a Hugging Face `config.json`.

        Example:
            ```python
            import meshloom as ml

            model = ml.models.Llama(vocabulary=32, context=8, width=8, layers=1, heads=2)
            assert ml.models.Llama.from_config(model.to_config()) == model
            ```
        """
        return configs.write(self)

    @property
    def dims(self) -> Patterns:
        """Names for the dimensions of the weights, for a `Loop`'s `dims=`.

        The names are `vocab`, `embed` (the width), `num_heads`, `intermediate` (the feed-forward width),
        `experts` and, in a stacked model, `layers`. The heads of keys and values go by `num_heads` too.

        Example:
            ```python
            import jax
            import meshloom as ml

            model = ml.models.Llama(vocabulary=32, context=8, width=8, layers=1, heads=2)
            params = model.init(jax.random.key(0))
            mesh, step = ml.Mesh("all:2"), lambda params, ids: (params, model.loss(params, ids))
            loop = ml.Loop(step, params, mesh=mesh, layouts="num_heads:all", dims=model.dims)
            assert loop.explain().device_bytes < loop.explain().state_bytes
            ```
        """
        return weights.dims(self)

    @property
    def layouts(self) -> Patterns:
        """Rules for a `Loop`'s `layouts=` that split the model over the mesh axis `model`.

        They split the vocabulary, the heads and the feed-forward width, and a Mixtral's experts over `expert`.

        Example:
            ```python
            import meshloom as ml

            model = ml.models.Llama(vocabulary=32, context=8, width=8, layers=1, heads=2)
            assert model.layouts["embed_tokens/weight"] == ("model", None)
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

            model = ml.models.Llama(vocabulary=32, context=8, width=8, layers=1, heads=2)
            params = model.init(jax.random.key(0))
            assert params["lm_head"]["weight"].shape == (32, 8)
            ```
        """
        return weights.init(self, key)

    def logits(self, params: Params, input_ids: Rows, *, segments: Rows | None = None) -> jax.Array:
        """Scores for the token that follows each of `input_ids`.

        Args:
            params: The weights, from `init` or `load`.
            input_ids: Tokens, `[..., tokens]`.
            segments: Shaped like `input_ids`. Each run of equal numbers is a text of its own, read as if alone.

        Returns:
            Float32, `[..., tokens, vocabulary]`.

        Example:
            ```python
            import jax
            import meshloom as ml

            model = ml.models.Llama(vocabulary=32, context=8, width=8, layers=1, heads=2)
            params = model.init(jax.random.key(0))
            assert model.logits(params, [[1, 2, 3]]).shape == (1, 3, 32)
            ```
        """
        ids = _layers.check_ids(input_ids, vocabulary=self.vocabulary, shortest=1, longest=self.context)
        _check_params(self, params)
        x, _ = decoder.output(self, params, Tokens.of(as_rows(ids), starts_of(segments, ids)))
        return _head.scores(x, decoder.head(self, params)).reshape(*ids.shape, self.vocabulary)

    def log_probs(self, params: Params, input_ids: Rows, *, segments: Rows | None = None) -> jax.Array:
        """The log-probability of each token given those before it. It never holds all the logits.

        Args:
            params: The weights, from `init` or `load`.
            input_ids: Tokens, `[..., tokens]`. A row may hold `context + 1`.
            segments: As for `loss`. The first token of each text gets 0.

        Returns:
            Float32, `[..., tokens - 1]`, for all but the first token of each row.

        Example:
            ```python
            import jax
            import meshloom as ml

            model = ml.models.Llama(vocabulary=32, context=8, width=8, layers=1, heads=2)
            assert model.log_probs(model.init(jax.random.key(0)), [[1, 2, 3]]).shape == (1, 2)
            ```
        """
        ids = _layers.check_ids(input_ids, vocabulary=self.vocabulary, shortest=2, longest=self.context + 1)
        _check_params(self, params)
        tokens, targets = shifted(ids, segments)
        x, _ = decoder.output(self, params, tokens)
        return _head.log_probs(x, decoder.head(self, params), targets).reshape(*ids.shape[:-1], -1)

    def loss(
        self, params: Params, input_ids: Rows, *, mask: Rows | None = None, segments: Rows | None = None
    ) -> jax.Array:
        """The loss of predicting each token from those before it. The first token of a text is not scored.

        Args:
            params: The weights, from `init` or `load`.
            input_ids: Tokens, `[..., tokens]`. A row may hold `context + 1`.
            mask: Shaped like `input_ids`. A token where it is false is not scored, but later tokens see it. So pad
                on the right, or give the padding a segment.
            segments: Shaped like `input_ids`. Each run of equal numbers is a text of its own, read as if alone.

        Returns:
            The mean cross-entropy of the scored tokens, a float32 scalar. With `balance`, that term is added.

        Example:
            ```python
            import jax
            import numpy as np
            import meshloom as ml

            model = ml.models.Llama(vocabulary=32, context=8, width=8, layers=1, heads=2)
            params = model.init(jax.random.key(0))
            loss, gradients = jax.value_and_grad(model.loss)(params, np.array([[1, 2, 3]]))
            ```
        """
        ids = _layers.check_ids(input_ids, vocabulary=self.vocabulary, shortest=2, longest=self.context + 1)
        _check_params(self, params)
        starts, targets = starts_of(segments, ids), as_rows(ids)
        if mask is not None:
            targets = jnp.where(as_rows(_layers.like_ids(ids, "mask", mask)).astype(bool), targets, -1)
        if starts is not None:
            targets = jnp.where(starts == jnp.arange(ids.shape[-1])[None], -1, targets)
        # The last token predicts nothing, but an even row keeps it: kernels and meshes prefer 4,096 tokens to 4,095.
        length = min(ids.shape[-1] if self.balance else ids.shape[-1] // 2 * 2, self.context)
        targets = jnp.pad(targets[:, 1:], [(0, 0), (0, length + 1 - ids.shape[-1])], constant_values=-1)
        tokens = Tokens.of(as_rows(ids)[:, :length], None if starts is None else starts[:, :length])
        x, routing = decoder.output(self, params, tokens)
        loss = _head.cross_entropy(x, decoder.head(self, params), targets)
        return loss if routing is None else loss + self.balance * _head.balance_loss(*routing.mean((0, 1)))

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
            end_tokens: A row that reaches one of these repeats it to the end. The default is the model's, and `()`
                never stops early.
            samples: How many times to continue each prompt. It is read once for all of them.

        Returns:
            The new tokens without the prompts, `[..., tokens]`, or with `samples`, `[..., samples, tokens]`.

        Raises:
            ValueError: The prompt and the new tokens do not fit the context, or an option of sampling has no `key`.

        Example:
            ```python
            import jax
            import meshloom as ml

            model = ml.models.Llama(vocabulary=32, context=8, width=8, layers=1, heads=2)
            params = model.init(jax.random.key(0))
            assert model.generate(params, [[1, 2, 3]], 4).shape == (1, 4)
            ```
        """
        ids = _layers.check_ids(input_ids, vocabulary=self.vocabulary, shortest=1, longest=self.context)
        _check_params(self, params)
        ends = self.end_tokens if end_tokens is None else end_tokens
        how = dict[str, Any](key=key, temperature=temperature, top_k=top_k, mask=mask, end_tokens=ends, samples=samples)
        return _generation.generate(decoder.DECODER, self, params, ids, tokens, **how)


def _check_params(model: Settings, params: Params) -> None:
    """The code follows the tree, so weights of another model would often run, and give something else."""
    paths, leaves, _ = flatten_with_paths(params, is_quantized)
    if any(isinstance(leaf, Lazy) for leaf in jax.tree.leaves(leaves)):
        raise ValueError("weights loaded with lazy=True are only for a Loop's state; to use them here, load without it")
    given = {path: np.shape(leaf) for path, leaf in zip(paths, leaves, strict=True) if "/lora_" not in path}
    wanted = _shapes(model)
    if given != wanted:
        path = next(path for path in (*wanted, *given) if given.get(path) != wanted.get(path))
        raise ValueError(
            f"params has {given.get(path, 'nothing')} at {path}, where the model has {wanted.get(path, 'nothing')}; "
            "use weights from its own init or load, with the same stacked="
        )


@lru_cache(maxsize=16)
def _shapes(model: Settings) -> dict[str, tuple[int, ...]]:
    paths, leaves, _ = flatten_with_paths(weights.outline(model))
    return {path: leaf.shape for path, leaf in zip(paths, leaves, strict=True)}


def _kept_values(model: Settings, tokens: int) -> int:
    return 7 * model.width + 3 * (model.hidden or 0) * (model.experts_per_token if model.experts else 1)


FAMILY = Family(
    model=Llama,
    model_types=MODEL_TYPES,
    from_tensors=tensors.from_tensors,
    tensor_names=tensors.tensor_names,
    score=scoring(decoder.output, decoder.head),
    kept_values=_kept_values,
    projections=("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"),
    tables=lambda model: ("embed_tokens", "lm_head"),
    staged_layouts=lambda model: staged("layers", model),
    prefers_stacked=lambda model: True,  # A deep model then compiles as quickly as one layer.
)
