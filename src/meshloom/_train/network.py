"""What the trainer asks of a model: the log-probabilities of packed rows, and samples."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from meshloom._compiler.backends import backend_of
from meshloom._layout.mesh import Mesh
from meshloom._train.data.feeds import Reading
from meshloom._train.data.rows import Shape
from meshloom.models import _head
from meshloom.models._family import Family
from meshloom.models._generation import has_ended, pick
from meshloom.models._layers import Patterns
from meshloom.models._registry import family_of
from meshloom.models._tokens import Tokens

_NO_LIMIT = 2**20


@dataclass(frozen=True)
class Network:
    """A model of a known family, or any other that has `logits(params, ids)`."""

    model: Any

    @property
    def family(self) -> Family | None:
        return family_of(self.model)

    @property
    def context(self) -> int:
        return getattr(self.model, "context", _NO_LIMIT)

    @property
    def balance(self) -> float:
        return getattr(self.model, "balance", 0.0) if self.family else 0.0

    @property
    def has_dropout(self) -> bool:
        if self.family is None:
            return "key" in inspect.signature(self.model.logits).parameters
        return any(rate for name, rate in vars(self.model).items() if name.endswith("dropout"))

    def reading(self, platform: str) -> Reading:
        # A balance loss counts every token of every text. A TPU's fused attention cannot follow a tree.
        shares = self.family is not None and not self.balance and backend_of(platform).nests_segments
        within = (getattr(self.model, "window", None) or 4 * _NO_LIMIT) if shares else 0
        return Reading(self.context, packs=self.family is not None, shares_within=within, is_whole=bool(self.balance))

    def layouts(self, mesh: Mesh) -> Patterns | None:
        """The model's own, with the layers of every stack over the stages, an adapter's too."""
        model = self.model
        if self.family is None or mesh.shape.get("stage", 1) == 1:
            return getattr(model, "layouts", None)
        in_layers = (pattern for pattern in model.layouts if model.dims[pattern][0] == "layers")
        staged: Patterns = {pattern: ("stage", *model.layouts[pattern][1:]) for pattern in in_layers}
        return model.layouts | staged | {self.family.stack: ("stage",)}

    def score(
        self, params: Any, rows: Mapping[str, jax.Array], shape: Shape, key: jax.Array | None, temperature: float
    ) -> tuple[jax.Array, jax.Array | None]:
        """The log-probability of each target. For a balance loss, also the routing, summed over the tokens."""
        ids, targets, family = rows["ids"], rows["targets"], self.family
        if family is None:
            noise = {"key": key} if key is not None and self.has_dropout else {}
            x, routing = (
                self.model.logits(params, ids.reshape(-1, shape.stride or 1), **noise).reshape(*ids.shape, -1),
                None,
            )
        else:
            tokens = Tokens.of(ids, None) if shape.stride else Tokens(*(rows.get(name) for name in Tokens._fields))  # type: ignore[arg-type]
            x, routing = family.output(self.model, params, tokens, key)
        if routing is not None:
            routing = (jnp.where(rows["is_token"][..., None, None], routing, 0) if shape.whole else routing).sum((0, 1))
        if not shape.is_in_place:
            x = jnp.take_along_axis(x, rows["places"][..., None], 1, mode="clip")
        x = x if temperature == 1 else x / temperature
        if family is not None:
            return _head.log_probs(x, family.head(self.model, params), targets), routing
        is_target = lax.broadcasted_iota(jnp.int32, x.shape, 2) == targets[..., None]
        return jnp.where(is_target, jax.nn.log_softmax(x.astype(jnp.float32)), 0).sum(-1), None

    def generate(
        self,
        params: Any,
        ids: jax.Array,
        mask: jax.Array,
        key: jax.Array | None,
        *,
        tokens: int,
        samples: int,
        temperature: float,
        top_k: int | None,
        end_tokens: Sequence[int],
    ) -> jax.Array:
        """`[prompts, samples, tokens]`, for prompts that are padded on the right."""
        if self.family is not None and ids.shape[1] + tokens <= self.context + 1:
            how = {} if key is None else {"key": key, "temperature": temperature, "top_k": top_k, "samples": samples}
            made = self.model.generate(params, ids, tokens, mask=mask, end_tokens=end_tokens, **how)
            return made.reshape(len(ids), samples, tokens)
        # With no cache, or past the model's context, it reads the latest tokens again for each new one.
        ids, lengths = (
            jnp.repeat(jnp.pad(ids, [(0, 0), (0, tokens)]), samples, 0),
            jnp.repeat(mask.sum(1), samples)[:, None],
        )
        window = min(self.context, ids.shape[1] - 1)
        column = lax.broadcasted_iota(jnp.int32, ids.shape, 1)

        def add(ids: jax.Array, number: jax.Array) -> tuple[jax.Array, jax.Array]:
            end = lengths + number
            start = jnp.maximum(end - window, 0)
            logits = self.model.logits(params, jnp.take_along_axis(ids, start + column[:, :window], 1))
            last = jnp.take_along_axis(logits, (end - start - 1)[..., None], 1).astype(jnp.float32)
            token = pick(last, None if key is None else jax.random.fold_in(key, number), temperature, top_k)
            before = jnp.take_along_axis(ids, end - 1, 1)
            token = jnp.where((number > 0) & has_ended(before, end_tokens), before, token)
            return jnp.where(column == end, token, ids), token[:, 0]

        return lax.scan(add, ids, jnp.arange(tokens))[1].T.reshape(-1, samples, tokens)
