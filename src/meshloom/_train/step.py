"""The training step, written for one device: the part that any user of the library would write."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from meshloom._ops.head import balance_loss
from meshloom._ops.low_precision import low_precision
from meshloom._ops.microbatches.accumulate import accumulate
from meshloom._train.data.rows import Arrays, Row, Shape, arrays_of
from meshloom._train.network import Network
from meshloom._train.objectives.interface import Objective, Scores
from meshloom.models import LoRA
from meshloom.models._family import UNTRAINED

State = dict[str, Any]
Metrics = dict[str, jax.Array]


@dataclass(frozen=True, eq=False)
class Step:
    """The model reads `rows` rows at a time. With `parts`, a step has up to so many times that, and skips the rest."""

    network: Network
    objective: Objective
    lora: LoRA | None
    optimizer: Callable[[Any], optax.GradientTransformation]
    """From the learning rate. That is an input, so that runs of any length share one compiled program."""
    shape: Shape
    rows: int
    has_parts: bool
    microbatches: int
    seed: int
    products: str | None = None
    """The type of the large ones, if it has 8 bits."""

    @property
    def trained(self) -> str:
        return "adapters" if self.lora else "params"

    def weights(self, state: State, key: jax.Array | None = None) -> Any:
        return self.lora.apply(state["params"], state["adapters"], key=key) if self.lora else state["params"]

    def batch(
        self, rows: Sequence[Row], *, step: int, rate: float, parts: int = 1, count: int | None = None
    ) -> dict[str, Any]:
        """`parts` is the least to leave room for. `count` is what the loss is divided by, if not all in `rows`."""
        used = -(-len(rows) // self.rows)
        parts = max(parts, 1 << max(used - 1, 0).bit_length())
        arrays = arrays_of(rows, self.shape, self.rows * parts)
        batch: dict[str, Any] = {"rate": np.float32(rate), "step": np.uint32(step)}
        batch["count"] = np.float32(max(count or self.count(arrays), 1))
        if self.network.balance:
            batch["tokens"] = np.float32(max(arrays["is_token"].sum() if self.shape.whole else arrays["ids"].size, 1))
        if self.has_parts:
            batch["parts"] = np.int32(used)
            arrays = {name: x.reshape(parts, self.rows, -1).swapaxes(0, 1) for name, x in arrays.items()}
        return batch | {"rows": arrays}

    def count(self, rows: Arrays) -> int:
        return int(self._counted(rows).sum())

    def __call__(self, state: State, batch: dict[str, Any]) -> tuple[State, Metrics]:
        name, shares = self.trained, None
        has_dropout = self.objective.uses_dropout and (
            self.network.has_dropout or bool(self.lora and self.lora.dropout)
        )

        def noise(part: Any) -> dict[str, jax.Array]:
            key = jax.random.fold_in(jax.random.fold_in(jax.random.key(self.seed), batch["step"]), part)
            return {"key": key} if has_dropout else {}

        def routing_of(rows: Any, part: Any) -> Any:
            return self.network.score(self.weights(state), rows, self.shape, None, 1)[1]

        if self.network.balance and (self.has_parts or self.microbatches > 1):
            # The balance loss needs the whole batch's choices of experts, which have no gradient.
            shares = self._over_parts(routing_of, batch)[0] / batch["tokens"]

        def loss_of(trained: Any, rows: Any) -> tuple[jax.Array, Metrics]:
            sums, routing = self._sums(state | {name: trained}, rows, rows.get("key"))
            loss = sums.pop("loss") / batch["count"]
            if routing is not None:
                own, probabilities = routing / batch["tokens"]
                loss += self.network.balance * balance_loss(own if shares is None else shares, probabilities)
            return loss, sums

        def gradients_of(rows: Arrays, part: Any) -> Any:
            return accumulate(loss_of, state[name], rows | noise(part), microbatches=self.microbatches, has_aux=True)

        narrowed = low_precision(gradients_of, self.products) if self.products else gradients_of
        (loss, sums), grads = self._over_parts(narrowed, batch)
        updates, slots = self.optimizer(batch["rate"]).update(grads, state["optimizer"], state[name])
        metrics = {"loss": loss, "gradient_norm": optax.tree.norm(grads)}
        metrics |= {key: total / batch["count"] for key, total in sums.items()}
        trained = optax.apply_updates(state[name], updates)
        if isinstance(trained, dict) and UNTRAINED in trained:  # They have no gradient, but would decay.
            trained[UNTRAINED] = state[name][UNTRAINED]
        return state | {name: trained, "optimizer": slots}, metrics

    def evaluate(self, state: State, rows: Arrays) -> Metrics:
        """The sums of the objective's terms, with no dropout."""
        return self._sums(state, rows, None)[0]

    def _over_parts(self, function: Callable[[Arrays, Any], Any], batch: dict[str, Any]) -> Any:
        """The sum of its results."""
        if not self.has_parts:
            return function(batch["rows"], 0)

        @jax.jit
        def of_part(part: jax.Array) -> Any:
            return function(
                jax.tree.map(partial(lax.dynamic_index_in_dim, index=part, axis=1, keepdims=False), batch["rows"]), part
            )

        zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), of_part.eval_shape(np.int32(0)))
        return lax.fori_loop(
            np.int32(0), batch["parts"], lambda part, sums: jax.tree.map(jnp.add, sums, of_part(part)), zeros
        )

    def _counted(self, rows: Any) -> Any:
        return rows["targets"] >= 0 if self.objective.mean_over == "tokens" else rows["is_example"]

    def _sums(self, state: State, rows: Any, key: jax.Array | None) -> tuple[Metrics, jax.Array | None]:
        objective, keys = self.objective, (None, None) if key is None else jax.random.split(key)
        score = partial(self.network.score, rows=rows, shape=self.shape, temperature=objective.temperature)
        log_probs, routing = score(self.weights(state, keys[0]), key=keys[1])
        # Under LoRA the reference is the model without its adapters.
        reference = (
            score(state["params" if self.lora else "reference"], key=None)[0] if objective.uses_reference else None
        )
        terms = objective.loss(
            Scores(log_probs, reference, rows["weights"], rows["owners"], (self.shape.examples, self.shape.texts))
        )
        counted = self._counted(rows)
        if (
            not isinstance(terms, dict)
            or "loss" not in terms
            or any(jnp.shape(x) != counted.shape for x in terms.values())
        ):
            raise ValueError(
                f'the objective\'s loss must return a dict with "loss", of arrays with a term for each of its '
                f"{objective.mean_over}: {counted.shape}, not {jax.tree.map(jnp.shape, terms)}"
            )
        return {name: jnp.where(counted, x, 0).sum(dtype=jnp.float32) for name, x in terms.items()}, routing
