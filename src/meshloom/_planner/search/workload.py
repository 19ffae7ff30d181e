"""What a traced step computes with, before any mesh is chosen."""

from collections.abc import Mapping

from jax.sharding import AbstractMesh

from meshloom._compiler.axes import MeshAxes
from meshloom._compiler.embeddings.in_place import replaced_tables
from meshloom._compiler.embeddings.lookups import look_up_first
from meshloom._compiler.embeddings.updates import update_rows
from meshloom._compiler.embeddings.writes import WRITE_ROWS
from meshloom._compiler.module import Module, Port
from meshloom._compiler.place.partials import has_layers
from meshloom._compiler.place.partition import Constraint, Facts
from meshloom._compiler.place.propagation import propagate
from meshloom._graph.graph import Graph, Node, Value
from meshloom._graph.placement import Placement
from meshloom._layout.formats import Format, split_dim
from meshloom._layout.mesh import Mesh


class Workload:
    def __init__(self, graph: Graph, inputs: Mapping[Value, Format], axis: str) -> None:
        """`inputs` are the leaves of the batch, which the compiler follows as if `axis` had two devices."""
        state = graph.inputs[: len(graph.inputs) - len(inputs)]
        starts = {value: Facts(Placement.whole(value.shape)) for value in state}
        starts |= {value: Facts(_followed(format, axis), of_batch=True) for value, format in inputs.items()}
        ends = {
            new: Constraint(starts[old].placement.dims, ("",)) for old, new in zip(state, graph.outputs, strict=False)
        }
        found = propagate(graph, MeshAxes.of(AbstractMesh((2,), (axis,)), [axis]), list(starts.values()), ends)
        self.graph, self.strands = graph, found.strands
        placed = {value: facts.placement for value, facts in (found.facts | starts).items()}
        split = ((format.shape, split_dim(format.spec, [axis])) for format in inputs.values())
        self.examples = max((shape[dim] for shape, dim in split if dim is not None), default=0)
        self.rows = {v: dim for v, where in placed.items() if (dim := split_dim(where.dims, [axis])) is not None}
        """The dimension that counts examples, in each value that has one."""
        self._sums = {node for node, each in found.splits.items() if each.reduced}
        self.runs = dict(graph.runs())
        self.weights, self.stacks = self._find_weights()
        """The state that meets the batch, and the part of it that a scan takes a layer at a time."""
        changed = {old for old, new in zip(graph.inputs, graph.outputs, strict=False) if old is not new}
        self.frozen = [value for value in self.weights if value not in changed]
        self.tables = _updated_by_rows(graph)
        """The tables, and their slots, of which the step writes only the rows that it looks up."""
        self.has_layers = bool(self.stacks) or has_layers([v.nbytes for v in self.weights if v not in self.stacks])

    def meets_batch(self, node: Node) -> bool:
        return node in self._sums or any(value in self.rows for value in node.outputs)

    def _find_weights(self) -> tuple[list[Value], set[Value]]:
        used: set[Value] = set()
        stacks: set[Value] = set()
        for node in reversed(self.runs):
            if node.bodies:
                stacks.update(stack for stack, piece in node.sliced() if piece in used)
                used.update(first for first, top, _, _ in node.carried() if top in used)
            elif self.meets_batch(node) or not used.isdisjoint(node.outputs):
                used.update(node.inputs)
            elif not stacks.isdisjoint(node.outputs):
                stacks.update(node.inputs)
        state = [value for value in self.graph.inputs if value not in self.rows and value.shape]
        return [v for v in state if v in used or v in stacks], {v for v in state if v in stacks} - used


def _updated_by_rows(graph: Graph) -> set[Value]:
    mesh = Mesh("data:1").jax_mesh
    trial = Module(
        graph.copy(), MeshAxes.of(mesh), [Port(Format.whole(x.shape, x.dtype, mesh)) for x in graph.inputs], []
    )
    look_up_first(trial)
    update_rows(trial)
    return {table for node in trial.graph.nodes if node.name == WRITE_ROWS for table in replaced_tables(node)}


def _followed(format: Format, axis: str) -> Placement:
    """A single example cannot be split, so its next dimension stands in for it."""
    dim = split_dim(format.spec, [axis])
    if dim is not None:
        dim = next((later for later in range(dim, len(format.shape)) if format.shape[later] > 1), dim)
    return Placement(tuple((axis,) * (at == dim) for at in range(len(format.shape))))
