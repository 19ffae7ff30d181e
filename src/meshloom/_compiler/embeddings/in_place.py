"""Keep a device's program from copying a table, or passing over it, for the sake of a few rows."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from meshloom._compiler.embeddings.writes import WRITE_ROWS
from meshloom._compiler.module import Module
from meshloom._compiler.schedule.ordering import in_order
from meshloom._graph.graph import Graph, Node, Value, dependents
from meshloom._graph.ranges import is_real, is_whole
from meshloom._graph.traits import declare

declare("after_reads", takes=True)(None)


def write_after_reads(module: Module) -> None:
    """Make the write to a table depend on every read of it, or XLA would copy the table."""
    program = module.graph
    writes = [node for node in program.nodes if node.name == WRITE_ROWS]
    if not writes:
        return
    if any(x.dtype == jnp.bfloat16 for node in writes for x in node.outputs):
        module.notes += filter(None, [module.backend.caveats.get("bfloat16 rows")])
    later = dependents(program, [value for node in writes for value in node.outputs])
    sources = {table: write for write in writes for table in replaced_tables(write)}
    results: dict[Node, list[Value]] = {write: [] for write in writes}
    for node in (node for node in program.nodes if later.isdisjoint(node.outputs)):
        for table in (value for value in dict.fromkeys(node.reads()) if value in sources):
            # XLA fuses what is as large as the table into the next operation, which is then the one that reads.
            if not node.bodies and node.outputs and node.outputs[0].size == table.size:
                sources[node.outputs[0]] = sources[table]
            else:
                numbers = [x for x in node.outputs if x.size and (is_real(x.dtype) or is_whole(x.dtype))]
                results[sources[table]] += numbers[:1]
    for write in writes:
        position = len(write.params["write"].held)
        ids = write.inputs[position]
        program.nodes.append(Node("after_reads", [ids, *results[write]], [ids.like()], _after))
        write.inputs = [*write.inputs[:position], *program.nodes[-1].outputs, *write.inputs[position + 1 :]]
    program.nodes = in_order(program.nodes)


def written_in_place(program: Graph) -> list[bool]:
    """For each result, whether it is an argument with some rows changed, and so has zeros for padding already."""
    writes = (node for node in program.nodes if node.name == WRITE_ROWS)
    olds = {new: old for node in writes for new, old in zip(node.outputs, replaced_tables(node), strict=True)}
    return [value in olds and olds[value] in program.inputs for value in program.outputs]


def replaced_tables(write: Node) -> Iterator[Value]:
    held = write.params["write"].held
    return (write.inputs[held.index(value)] for value in write.params["write"].written)


def _after(ids: jax.Array, *arrays: jax.Array) -> list[jax.Array]:
    # XLA:CPU drops a barrier too early, but does not see that no 32 bits have more than 32 ones.
    for array in arrays:
        ids = jnp.where(lax.population_count(array.ravel()[0].astype(np.float32).view(np.int32)) > 32, 0, ids)
    return [ids]
