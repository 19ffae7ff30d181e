"""Show that microbatches add up to the whole batch, from traces of the loss for two numbers of rows."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from meshloom._graph.graph import Node, Value, reached
from meshloom._graph.jaxprs import Reader
from meshloom._graph.kernels import varying_alike
from meshloom._graph.lines import source_line
from meshloom._graph.replay import replay_values
from meshloom._layout.formats import is_key
from meshloom._ops.microbatches.rows import Rows
from meshloom._ops.microbatches.statistics import Path, Site, paths_of, sites_of

_ALONE = "pass independent=True if each microbatch is meant to stand alone, as for batch normalization"
_TOLERANCE = 1e-5

FlatLoss = Callable[[list[Any], list[Any]], list[Any]]
"""From the leaves of the weights and the batch's arrays, to the loss and the leaves of aux."""


@dataclass(frozen=True)
class Proof:
    are_means: list[bool]
    """For each result: whether it is the mean of the microbatches' own, or else their sum."""
    draws_by_row: bool
    """Whether each microbatch needs its own fold of the batch's keys. Its noise then depends on their count."""
    _whole: "_Trace"

    @property
    def has_statistics(self) -> bool:
        return bool(self._whole.sites)

    def statistics(self, arrays: Sequence[Any], microbatches: int, closed: Any) -> dict[Path, dict[int, Any]]:
        """Those of the whole batch, by their places in `closed`, a trace of the loss for one microbatch."""
        whole, paths = self._whole, paths_of(closed)
        results = replay_values(whole.makers, list(whole.sites), dict(zip(whole.arrays, arrays, strict=True)))
        found: dict[Path, dict[int, Any]] = {}
        for (value, (name, i)), result in zip(whole.sites.items(), results, strict=True):
            if name not in paths:
                raise _mixes(whole.rows.statistics[value])
            found.setdefault(paths[name], {})[i] = result / microbatches if whole.rows.is_count(value) else result
        return found


def prove(loss: FlatLoss, weights: list[Any], arrays: list[Any], rows: int, fewer: int, names: Sequence[str]) -> Proof:
    """`fewer` are the rows of a microbatch, and `names` those of the results, which tracing the loss fills in."""
    # A dimension of one has no factor, so it shows nothing.
    other = _Trace(loss, weights, arrays, fewer if 1 < fewer < rows else 3 if rows == 2 else 2)
    whole = _Trace(loss, weights, arrays, rows)
    for value, name in zip(whole.graph.outputs, names, strict=True):
        use = whole.rows.use(value)
        if use.mixed_by:
            raise _mixes(whole.cause(use.mixed_by), name)
        if use.pieces:
            raise ValueError(f"accumulate adds up {name}, but it has an entry for each row. Return a mean or a sum.")
    for value, maker in whole.rows.statistics.items():
        if whole.sites.get(value) not in other.sites.values():
            raise _mixes(maker)
    if node := _odd_one(whole.draws(of_batch=False), other.draws(of_batch=False)):
        raise ValueError(
            f"Every microbatch would get the same noise from {source_line(node.source)}, whose key is not part of the "
            'batch. Put the key there, as in {"x": x, "key": key}, and each row gets its own. It must be one from '
            "jax.random.key. For a Flax NNX model, call nnx.reseed with it inside the loss."
        )
    if node := _odd_one(whole.numbers(), other.numbers()):
        raise _counts_rows(f"The loss, at {source_line(node.source)},")
    pairs = zip(whole.graph.outputs, other.graph.outputs, names, strict=True)
    are_means = [_is_mean(whole.scales(a), other.scales(b), rows / other.count, name) for a, b, name in pairs]
    return Proof(are_means, bool(_odd_one(whole.draws(of_batch=True), other.draws(of_batch=True))), whole)


def trace_for(loss: FlatLoss, weights: list[Any], arrays: list[Any], rows: int) -> Any:
    types = [jax.typeof(x).update(shape=(rows, *x.shape[1:])) if x.shape else x for x in arrays]
    # A new function each time, since JAX keeps the trace of one that it has seen.
    return jax.make_jaxpr(lambda *arguments: loss(*arguments))(weights, types)


class _Trace:
    def __init__(self, loss: FlatLoss, weights: list[Any], arrays: list[Any], count: int) -> None:
        self.count, reader = count, Reader()
        try:
            closed = trace_for(loss, weights, arrays, count)
        except Exception as error:
            error.add_note(
                f"accumulate traced the loss for {count} rows, to compare microbatches with the whole batch. If it "
                f"takes only a microbatch's rows, {_ALONE}."
            )
            raise
        self.graph = reader.read(closed)
        self.makers = {value: node for node in map(_retyped, self.graph.nodes) for value in node.outputs}
        of_weights, self.arrays = self.graph.inputs[: len(weights)], self.graph.inputs[len(weights) :]
        self._keys = [value for value in self.arrays if not value.shape and is_key(value.dtype)]
        self.rows = Rows(self.graph, count, [x for x in self.arrays if x.shape], [*of_weights, *self._keys])
        statistics = list(self.rows.statistics)
        self.sites: dict[Value, Site] = sites_of(closed, reader, statistics) if statistics else {}

    def cause(self, node: Node) -> Node:
        """A statistic that differs from row to row fails where it is used, but was mixed where it was made."""
        made = (self.rows.statistics[x] for x in node.inputs if x in self.rows.statistics and x.size >= self.count)
        return next(made, node)

    def scales(self, value: Value) -> np.ndarray:
        return np.array(list(self.rows.as_sum(self.rows.use(value))))

    def numbers(self) -> list[tuple[Hashable, Node]]:
        listed = ((x, node) for node, own in self.rows.numbers.items() for numbers in own.values() for x in numbers)
        return [(f"{number:.5g}", node) for number, node in listed if abs(number - 1) > _TOLERANCE]

    def draws(self, of_batch: bool) -> list[tuple[Hashable, Node]]:
        """The shapes of those from keys that all rows share."""
        own = reached(self.graph, self._keys)
        return [
            (node.outputs[0].shape, node)
            for node in self.graph.walk()
            if node.traits.draws and self.rows.use(node.outputs[0]).is_fixed
            if (node.outputs[0] in own) == of_batch
        ]


def _retyped(node: Node) -> Node:
    """The graph has lost the casts that a caller's `shard_map` needs between its operations."""
    run = node.run
    return replace(node, run=lambda *operands: run(*varying_alike(*operands))) if run else node


def _odd_one(ones: list[tuple[Hashable, Node]], others: list[tuple[Hashable, Node]]) -> Node | None:
    """A node with something that one trace has more often than the other."""
    counts = Counter(item for item, _ in ones)
    counts.subtract(item for item, _ in others)
    return next((node for item, node in [*ones, *others] if counts[item]), None)


def _is_mean(whole: np.ndarray, other: np.ndarray, ratio: float, name: str) -> bool:
    for factor in (ratio, 1):
        close = np.isclose(factor * whole[:, None], other, rtol=_TOLERANCE, atol=0)
        if close.any(0).all() and close.any(1).all():
            return factor == ratio
    raise _counts_rows(name[0].upper() + name[1:])


def _counts_rows(what: str) -> ValueError:
    return ValueError(
        f"{what} depends on the number of rows other than as a mean or a sum does, so microbatches would change it. "
        "Take the mean of every term that reads the batch, and compute anything else that counts its rows outside the "
        f"loss. Or use microbatches=1, or {_ALONE}."
    )


def _mixes(node: Node, name: str = "the loss") -> ValueError:
    return ValueError(
        f"Microbatches would change {name}: {node.name} at {source_line(node.source)} mixes the batch's rows, or tells "
        f"them by their place. Use microbatches=1, or {_ALONE}. What needs no gradient can be computed before "
        "accumulate, and passed in the batch."
    )
