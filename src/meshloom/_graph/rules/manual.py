"""The edges of a user's `shard_map`, and its collectives as the other mesh axes see them."""

from functools import partial

from meshloom._graph.factors import Dim, Factor, Factors, Kind
from meshloom._graph.graph import Node
from meshloom._graph.rules.along import except_on
from meshloom._graph.rules.pointwise import elementwise
from meshloom._graph.traits import ALL, declare


@declare("enter_manual leave_manual", edge=True)
def _edge(node: Node) -> Factors:
    """Outside, a dimension is the user's axes and then the tile that the body sees."""
    entering = node.name == "enter_manual"
    outside, inside = (*node.inputs, *node.outputs)[:: 1 if entering else -1]
    inner: list[Dim] = [(Factor(size),) for size in inside.shape]
    outer = [
        (Factor(size // max(tile[0].size, 1), fixed=axes), *tile) if axes else tile
        for size, tile, axes in zip(outside.shape, inner, node.params["spec"], strict=True)
    ]
    if entering:
        return Factors([outer], [inner])
    summed = node.params["summed"]
    return Factors([inner], [outer], others=(Factor(1, Kind.REDUCED, fixed=summed),) if summed else ())


def _exchange(keys: tuple[str, ...], node: Node) -> Factors:
    needed = [node.params[key] for key in keys]
    # Without `tiled`, the dimensions from there on change their places.
    return except_on(node, needed if node.params["tiled"] else range(min(needed), len(node.inputs[0].shape)))


declare("pmax pmin", collective="all_reduce")(elementwise)
declare("psum psum_invariant", collective="all_reduce", linear=ALL, stops_sums=True)(elementwise)
declare("ppermute", collective="exchange")(elementwise)
declare("all_gather all_gather_invariant", collective="all_gather")(partial(_exchange, ("all_gather_dimension",)))
declare("all_to_all", collective="all_to_all")(partial(_exchange, ("split_axis", "concat_axis")))
declare("reduce_scatter", collective="reduce_scatter")(partial(_exchange, ("scatter_dimension",)))
