"""The rule and the traits of each primitive. They are facts, which tests check alone; guesses are the compiler's."""

import jax

from meshloom._graph.factors import Factors, Kind, whole
from meshloom._graph.graph import Graph, Node
from meshloom._graph.rules import along, indexing, manual, pointwise, products, random, shapes, windows  # noqa: F401
from meshloom._graph.traits import declare
from meshloom._layout.formats import is_key

# These have no dimension worth splitting, or hold their values where a tile cannot be taken.
declare("""
    addupdate after_all axis_index cholesky_update create_token custom_lin dce_sink empty2 empty_ref free_ref
    freeze get new_ref platform_index ragged_all_to_all rng_bit_generator select_and_scatter swap
""")(None)
declare("rng_uniform", once=True)(None)
declare("debug_callback debug_print io_callback pure_callback", once=True, calls_host=True, exact=True)(None)


def factors_of(node: Node) -> Factors:
    """With no rule, every dimension is whole."""
    values, rule = [*node.inputs, *node.outputs], node.traits.rule
    extended = [v.dtype for v in values if v.dtype is None or jax.dtypes.issubdtype(v.dtype, jax.dtypes.extended)]
    unusual = any(dtype is None or not is_key(dtype) for dtype in extended) or not all(value.size for value in values)
    if rule is None or (unusual and not node.traits.barrier and not node.traits.edge):
        return Factors([whole(value.shape) for value in node.inputs], [whole(value.shape) for value in node.outputs])
    factors = rule(node)
    # Keys cannot be summed or masked, and an order of additions that the user has fixed is kept.
    only_parallel = bool(extended) or node.params.get("reduction_order") is not None
    for factor in factors.all():
        if factor.fixed is None and (factor.size <= 1 or (only_parallel and factor.kind is not Kind.PARALLEL)):
            factor.kind = Kind.WHOLE
    return factors


def all_factors(graph: Graph) -> dict[Node, Factors]:
    """Like nodes share theirs, and with them all that is worked out from those."""
    found: dict[Node, Factors] = {}
    known: dict[object, Factors] = {}
    for node in (node for node in graph.walk() if not node.bodies):
        key: object = node
        if node.traits.is_view or node.traits.reduces or node.traits.product:
            key = node.name, *node.params.items(), *[(x.shape, x.dtype) for x in (*node.inputs, *node.outputs)]
        found[node] = known.get(key) or known.setdefault(key, factors_of(node))
    return found
