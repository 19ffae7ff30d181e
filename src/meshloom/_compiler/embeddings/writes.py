"""The part of an update that reads the table and its slots, as one operation on the rows that a device owns."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from meshloom._compiler.embeddings.flow import reshapes
from meshloom._compiler.embeddings.ids import coordinates, take_rows
from meshloom._graph.factors import Dim, Factor, Factors, Tiles, parallel, whole
from meshloom._graph.graph import Graph, Node, Shape, Value
from meshloom._graph.traits import declare

WRITE_ROWS = "write_rows"
Arrays = Sequence[jax.Array]


@dataclass(frozen=True, eq=False)
class RowWrite:
    """Its operands are the held arrays, the different ids, the other inputs of `body`, and some tests.

    Those inputs have a row for each id, or just one. While the tests hold, the rows with no id stay as they are.
    """

    lead: Shape
    body: Graph
    """As it was traced, for whole tables. Its operations are on each element, or repeat a row's one number."""
    held: Sequence[Value]
    written: Sequence[Value]
    """The held arrays that the results replace."""

    @property
    def columns(self) -> Shape:
        """The shape of a row. Every value has either that, or one number for a row."""
        values = [*self.body.inputs, *(node.outputs[0] for node in self.body.nodes)]
        return max((value.shape[len(self.lead) :] for value in values), key=math.prod)

    def factors(self, node: Node) -> Factors:
        rows, columns = [Factor(size, positional=True) for size in self.lead], parallel(self.columns)

        def dims(value: Value, head: list[Dim]) -> list[Dim]:
            rest = value.shape[len(head) :]
            return head + (columns if rest == self.columns else whole(rest))

        def on_tiles(tiles: Tiles, *operands: jax.Array) -> Arrays:
            starts = [tiles.start(factor) for factor in rows]
            return self._on_tile(starts, [tiles.start(factor) for (factor,) in columns], operands)

        lead: list[Dim] = [(factor,) for factor in rows]
        others = [dims(value, [()]) if value.shape else [] for value in node.inputs[len(self.held) :]]
        return Factors([*(dims(v, lead) for v in self.held), *others], [dims(v, lead) for v in node.outputs], on_tiles)

    def __call__(self, *operands: jax.Array) -> Arrays:
        return self._on_tile([0] * len(self.lead), [0] * len(self.columns), operands)

    def _on_tile(self, starts: Sequence[int], first_columns: Sequence[int], operands: Arrays) -> Arrays:
        count = len(self.held)
        tables, ids = dict(zip(self.held, operands, strict=False)), operands[count]
        given, tests = operands[count + 1 : len(self.body.inputs) + 1], operands[len(self.body.inputs) + 1 :]
        tile = operands[0].shape[: len(self.lead)]
        size, counting = math.prod(tile), lax.iota(np.int32, len(ids))

        def numbered(at: Arrays) -> jax.Array:
            """From places in the whole table to rows of the tile. The others get different numbers past its end."""
            own, local = jnp.ones(ids.shape, bool), jnp.zeros_like(ids)
            for index, start, length, limit in zip(at, starts, tile, self.lead, strict=True):
                own = own & (index >= start) & (index < start + length) & (index < limit)
                local = local * length + (index - start)
            return jnp.where(own, local, size + counting)

        def update(changing: Arrays, rows: jax.Array, given: Arrays) -> Arrays:
            current = tables | dict(zip(self.written, changing, strict=True))
            old = {value: take_rows(tile, table, rows) for value, table in current.items()}
            results = self._compute([*old.values(), *given])
            return [
                _put_rows(tile, current[value], rows, self._unpadded(new, old[value], value, first_columns))
                for value, new in zip(self.written, results, strict=True)
            ]

        def update_untouched(part: jax.Array, changing: Arrays) -> Arrays:
            first = part * len(ids)
            rows = numbered([x + start for x, start in zip(coordinates(first + counting, tile), starts, strict=True)])
            rows = rows.at[touched - first].set(size + touched - first, mode="drop", wrap_negative_indices=False)
            return update(changing, rows, [jnp.broadcast_to(x[-1:], x.shape) if jnp.ndim(x) else x for x in given])

        touched, changing = numbered(coordinates(ids, self.lead)), [tables[value] for value in self.written]
        if tests:
            # A loop that usually makes no trips. Unlike a branch, it needs no second copy of the tables.
            trips = jnp.where(jnp.stack(tests).all(), 0, -(-size // len(ids))).astype(np.int32)
            changing = lax.fori_loop(np.int32(0), trips, update_untouched, changing)
        return update(changing, touched, given)

    def _compute(self, operands: Arrays) -> Arrays:
        known = dict(zip(self.body.inputs, operands, strict=True))
        local = {value.shape[len(self.lead) :]: jnp.shape(array)[1:] for value, array in known.items()}
        for node in self.body.nodes:
            arrays, (result,) = [known[value] for value in node.inputs], node.outputs
            if reshapes(node):
                rest = result.shape[len(self.lead) :]
                column = arrays[0].reshape(-1, *[1] * len(rest))
                known[result] = jnp.broadcast_to(column, (len(column), *local.get(rest, rest)))
            else:
                assert node.run is not None
                (known[result],) = node.run(*arrays)
        return [known[value] for value in self.body.outputs]

    def _unpadded(self, new: jax.Array, old: jax.Array, value: Value, first_columns: Sequence[int]) -> jax.Array:
        """The padding of a tile has to stay zero."""
        for dim, size in enumerate(value.shape[len(self.lead) :], 1):
            if new.shape[dim] != size:
                at = lax.broadcasted_iota(np.int32, new.shape, dim) + first_columns[dim - 1]
                new = lax.select(at < size, new, old)
        return new


def _rows_visited(node: Node) -> tuple[float, float]:
    """A device goes through a row of its tile for every id of the batch, though it keeps only those that it owns."""
    write = node.params["write"]
    tables = [*node.inputs[: len(write.held)], *node.outputs]
    row_bytes = sum(table.nbytes for table in tables) / math.prod(tables[0].shape[: len(write.lead)])
    # The look-up has brought one table's rows into the cache.
    return node.inputs[len(write.held)].size * (len(tables) - 1), row_bytes / len(tables)


declare(WRITE_ROWS, jumps=_rows_visited)(lambda node: node.params["write"].factors(node))


def _put_rows(lead: Shape, table: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
    return table.at[coordinates(ids, lead)].set(rows, mode="drop", unique_indices=True, wrap_negative_indices=False)
