"""What a variable means inside `replicate`, where one trace under `vmap` stands for every replica."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap

from meshloom._state.cell import Cell
from meshloom._state.scope import Scope

AXIS = "data"

NOT_THREADED = (
    "A variable cannot be used under a plain jax.jit, scan or other transformation that does not know about "
    "it: its value would be frozen into the program, and writes would be lost. Pass it as an argument to "
    "read it, or compile the function with meshloom.replicate or meshloom.Loop."
)


class ReplicaScope(Scope):
    """The scope of one call of `replicate`. Its writes reach `parent` when the call ends.

    Here the value of an on-read cell is the replica's own row.
    """

    def __init__(self, parent: Scope | None, count: int) -> None:
        super().__init__()
        self.parent = parent
        self.count = count

    def initial(self, cell: Cell) -> jax.Array:
        if self.parent is None:
            raise ValueError(NOT_THREADED)
        value = self.parent.peek(cell)
        return self.own_row(value) if cell.per_replica else value

    def announce(self, cell: Cell) -> None:
        if self.parent is not None:
            self.parent.announce(cell)

    def own_row(self, rows: jax.Array) -> jax.Array:
        if len(rows) != self.count:
            raise ValueError(
                f"An on_read variable made for {len(rows)} replicas is used by {self.count}. "
                "Give the variable and replicate() meshes with the same size of 'data'."
            )
        return _own_row(rows, lax.axis_index(AXIS))


@custom_vmap
def _own_row(rows: jax.Array, replica: jax.Array) -> jax.Array:
    return lax.dynamic_index_in_dim(rows, replica, keepdims=False)


@_own_row.def_vmap
def _all_own_rows(size: int, batched: list[bool], rows: jax.Array, replica: jax.Array) -> tuple[Any, bool]:
    # Indexing would compile to a gather, which communicates.
    if not batched[0]:
        return rows, True
    return (jax.vmap(lambda row, index: row[index])(rows, replica) if batched[1] else rows[:, replica]), True


def varies(value: Any) -> bool:
    """Whether `value` was computed from anything that differs between replicas."""
    found = []

    @custom_vmap
    def probe(value: Any, replica: jax.Array) -> jax.Array:
        return replica

    # The replica's index is always batched, so the rule always runs and leaves nothing in the trace.
    @probe.def_vmap
    def rule(size: int, batched: list[Any], value: Any, replica: jax.Array) -> tuple[jax.Array, bool]:
        found.append(any(jax.tree.leaves(batched[0])))
        return replica, True

    probe(value, lax.axis_index(AXIS))
    return found[0]


def agree(value: Any, aggregation: str, what: str) -> Any:
    """The one value that every replica writes to a mirrored variable, given the value of each."""
    if aggregation == "sum":
        return lax.psum(value, AXIS)
    if not varies(value):
        return value
    if aggregation == "mean":
        return lax.pmean(value, AXIS)
    if aggregation == "only_first_replica":
        return jax.tree.map(lambda leaf: lax.all_gather(leaf, AXIS)[0], value)
    raise ValueError(
        f"{what} has a different value on each replica, and the variable is mirrored with aggregation "
        "'none'. Create it with aggregation='sum', 'mean' or 'only_first_replica', or reduce the value "
        "first with jax.lax.pmean(value, 'data')."
    )


def agree_on_scatter(name: str, indices: Any, values: Any, aggregation: str) -> tuple[Any, Any]:
    """The one scatter that every replica applies to a mirrored variable, given the scatter of each."""
    if aggregation not in ("sum", "mean"):
        return agree((indices, values), aggregation, f"The argument of {name}")
    if name not in ("scatter_add", "scatter_sub"):
        raise ValueError(
            f"{name} inside replicate has no meaning with aggregation {aggregation!r}: only scatter_add and "
            "scatter_sub can be summed. Use aggregation='only_first_replica', or call it outside replicate."
        )
    if aggregation == "mean":
        values = values / lax.axis_size(AXIS)
    return lax.all_gather((jnp.asarray(indices), jnp.asarray(values)), AXIS, tiled=True)
