"""What the trainer asks of a model: the log-probabilities of packed rows, and samples."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from meshloom._compiler.backends import backend_of
from meshloom._layout.mesh import Mesh
from meshloom._train.data.feeds import Reading
from meshloom._train.data.rows import Shape
from meshloom.models._family import NO_LIMIT, Family
from meshloom.models._generation import Sampling, without_cache
from meshloom.models._layers import Patterns
from meshloom.models._registry import family_of
from meshloom.models._tokens import Tokens


@dataclass(frozen=True)
class Network:
    """A model of a known family, or any other that has `logits(params, ids)`."""

    model: Any

    @property
    def family(self) -> Family | None:
        return family_of(self.model)

    @property
    def context(self) -> int:
        return getattr(self.model, "context", NO_LIMIT)

    @property
    def balance(self) -> float:
        return getattr(self.model, "balance", 0.0) if self.family else 0.0

    @property
    def has_dropout(self) -> bool:
        if self.family is None:
            return "key" in inspect.signature(self.model.logits).parameters
        return self.family.has_dropout(self.model)

    def reading(self, platform: str) -> Reading:
        # A balance loss counts every token of every text. A TPU's fused attention cannot follow a tree.
        family = self.family
        shares = family and family.shares_openings and not self.balance and backend_of(platform).nests_segments
        within = (getattr(self.model, "window", None) or 4 * NO_LIMIT) if shares else 0
        return Reading(
            self.context,
            packs=bool(family and family.packs(self.model)),
            shares_within=within,
            is_whole=bool(self.balance),
        )

    def layouts(self, mesh: Mesh) -> Patterns | None:
        if self.family is None or mesh.shape.get("stage", 1) == 1:
            return getattr(self.model, "layouts", None)
        return self.family.staged_layouts(self.model)

    def score(
        self, params: Any, rows: Mapping[str, jax.Array], shape: Shape, key: jax.Array | None, temperature: float
    ) -> tuple[jax.Array, jax.Array | None]:
        """The log-probability of each target. For a balance loss, also the routing, summed over the tokens."""
        ids, targets, places = rows["ids"], rows["targets"], None if shape.is_in_place else rows["places"]
        if self.family is None:
            noise = {"key": key} if key is not None and self.has_dropout else {}
            x = self.model.logits(params, ids.reshape(-1, shape.stride or 1), **noise).reshape(*ids.shape, -1)
            x = x if places is None else jnp.take_along_axis(x, places[..., None], 1, mode="clip")
            x = x if temperature == 1 else x / temperature
            is_target = lax.broadcasted_iota(jnp.int32, x.shape, 2) == targets[..., None]
            return jnp.where(is_target, jax.nn.log_softmax(x.astype(jnp.float32)), 0).sum(-1), None
        score = partial(self.family.score, self.model, params)
        if shape.stride and shape.stride < ids.shape[1]:
            # Each text is read as a row, with its targets in their own places.
            if places is not None:
                at = jnp.arange(len(ids))[:, None], places
                targets = jnp.full_like(ids, -1).at[at].max(targets)
            ids, own = (x.reshape(-1, shape.stride) for x in (ids, targets))
            found = score(Tokens.of(ids, None), key, None, own, temperature)[0].reshape(targets.shape)
            return found if places is None else jnp.where(rows["targets"] >= 0, found[at], 0), None
        tokens = Tokens.of(ids, None) if shape.stride else Tokens(*(rows.get(name) for name in Tokens._fields))  # type: ignore[arg-type]
        found, routing = score(tokens, key, places, targets, temperature)
        if routing is not None:
            routing = (jnp.where(rows["is_token"][..., None, None], routing, 0) if shape.whole else routing).sum((0, 1))
        return found, routing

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

        def logits_at(ids: jax.Array, places: jax.Array) -> jax.Array:
            return jnp.take_along_axis(self.model.logits(params, ids), places[..., None], 1)

        sampling = Sampling(tokens, samples, temperature, top_k, tuple(end_tokens))
        return without_cache(logits_at, self.context, sampling, ids, mask, key)
