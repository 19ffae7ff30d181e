"""Cut a product and the collective beside it into pieces, so that one piece travels while another is multiplied.

The nodes stay, and so do their costs. What changes is what they hand each other: a gather gives its pieces as they
arrive, and a product before a sum gives a function that computes some of its rows. Two processors send
nothing while they multiply, but they do the same with weights, which spares them joining and cutting those.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from meshloom._compiler.lower.collectives import Group
from meshloom._compiler.lower.operations import OnTiles
from meshloom._compiler.module import Module
from meshloom._compiler.place.reshard import Move
from meshloom._graph.graph import Node, Value, users_of

# A shorter message takes no longer for its bytes than for its start.
_LEAST_PIECE_BYTES = 2**20
_MOST_PIECES = 8

Rows = Callable[[Any, int], Any]
"""From a start and a length, to that part of an array along one dimension."""


class _Arrival(NamedTuple):
    start: Any
    piece: Any


def overlap_products(module: Module) -> None:
    """Have a large gather before a product, or sum after one, travel in pieces while others are multiplied."""
    least = module.backend.least_piece_flops
    # On an accelerator, weights and gradients wait for no product beside them, so the scheduler hides them as they are.
    roles = ("activation", "partial sum") if least else ("weight", "gradient")
    for graph in module.graph.graphs():
        users, makers = users_of(graph), {value: node for node in graph.nodes for value in node.outputs}
        taken: set[Node] = set()
        moves = [x for x in graph.nodes if len(x.moves) == 1 and x.moves[0].role in roles]
        for node in sorted(moves, key=lambda node: node.name != "move.all_gather"):
            (move,), group = node.moves, module.group(node.moves[0].axes)
            if not least and (not group.swaps or move.kind == "all_reduce" or move.wire != np.float32):
                continue
            if move.kind == "all_gather":
                plan = _gather_plan(node, users[node.outputs[0]], group, least)
            elif move.kind in ("reduce_scatter", "all_reduce") and move.combiner == "sum":
                plan = _sum_plan(node, makers, users, group, least)
            else:
                continue
            if taken.isdisjoint(plan):
                taken.update(plan)
                for each, run in plan.items():
                    each.run = run


def _pays(products: Sequence[Node], move: Move, pieces: int, least: float | None) -> bool:
    size = max(map(math.prod, (move.before, move.after)))
    if least is None:
        # The activations are cut and joined in its place, in the forward pass and in the backward.
        return all(2 * (sum(x.size for x in (*node.inputs, *node.outputs)) - size) <= size for node in products)
    flops = max((node.traits.flops(node) for node in products if node.traits.flops), default=0)
    return flops >= least * pieces and size * move.wire.itemsize >= _LEAST_PIECE_BYTES * pieces


def _is_plain_product(node: Node | None) -> bool:
    """With no padding to mask, so that it can run on any rows."""
    if node is None or node.name != "dot_general" or not isinstance(node.run, OnTiles):
        return False
    return not any(factor.size % count for factor, count in node.run.split.parts.items())


def _dims_of(product: Node, factors: Any) -> list[int | None]:
    """Where both operands and the result have this dimension."""
    rule = product.run.split.factors  # type: ignore[union-attr]
    return [next((i for i, dim in enumerate(dims) if dim == factors), None) for dims in (*rule.operands, *rule.results)]


def _gather_plan(gather: Node, users: Sequence[Node | None], group: Group, least: float | None) -> dict[Node, Any]:
    (move,), (whole,) = gather.moves, gather.outputs
    products = [user for user in users if user and _is_plain_product(user) and user.inputs.count(whole) == 1]
    is_even = move.before[move.dim] * move.parts == move.after[move.dim]
    if not is_even or not products or not _pays(products, move, move.parts, least):
        return {}
    plan: dict[Node, Any] = {gather: partial(_gather_in_turn, group, move)}
    for user in users:
        if user is None or user.run is None:
            return {}
        plan[user] = partial(_on_whole, user.run, move.dim)
        if user in products:
            side = user.inputs.index(whole)
            dims = _dims_of(user, user.run.split.factors.operands[side][move.dim])  # type: ignore[attr-defined]
            # In a narrow type, a sum of pieces would round otherwise than the one product does.
            if dims[2] is not None or (least is None and user.outputs[0].dtype == np.float32):
                plan[user] = partial(_on_arrivals, user.run, side, dims)
    in_pieces = [plan[user].func is _on_arrivals for user in users if user]
    return plan if (any if least else all)(in_pieces) else {}


def _gather_in_turn(group: Group, move: Move, tile: Any) -> list[list[_Arrival]]:
    pieces = [tile]
    for _ in range(move.parts - 1):
        pieces.append(group.pass_round(1, pieces[-1]))
    length = move.before[move.dim]
    return [[_Arrival((group.index() - turn) % move.parts * length, piece) for turn, piece in enumerate(pieces)]]


def _after(earlier: Any, value: Any) -> Any:
    """XLA joins products that share a factor, unless each waits for the last."""
    return lax.optimization_barrier((earlier, value))[1]


def _joined(arrivals: Sequence[_Arrival], dim: int) -> Any:
    shape = [size * (len(arrivals) if i == dim else 1) for i, size in enumerate(arrivals[0].piece.shape)]
    whole = lax.empty(tuple(shape), arrivals[0].piece.dtype)
    for start, piece in arrivals:
        whole = lax.dynamic_update_slice_in_dim(whole, piece, start, dim)
    return whole


def _on_whole(run: Callable[..., Any], dim: int, *operands: Any) -> Any:
    return run(*(_joined(x, dim) if isinstance(x, list) else x for x in operands))


def _on_arrivals(run: Callable[..., Any], side: int, dims: Sequence[Any], *operands: Any) -> list[Any]:
    made, other = list[_Arrival](), operands[1 - side]
    for start, piece in operands[side]:
        length = piece.shape[dims[side]]
        piece = _after(made[-1].piece, piece) if made else piece
        beside = other if dims[1 - side] is None else lax.dynamic_slice_in_dim(other, start, length, dims[1 - side])
        made.append(_Arrival(start, run(*((beside, piece) if side else (piece, beside)))[0]))
    return [reduce(jnp.add, (x.piece for x in made)) if dims[2] is None else _joined(made, dims[2])]


def _sum_plan(
    total: Node,
    makers: Mapping[Value, Node],
    users: Mapping[Value, Sequence[Node | None]],
    group: Group,
    least: float | None,
) -> dict[Node, Any]:
    """For a sum of products, each of which goes nowhere else."""
    (move,), nodes, pending = total.moves, list[Node](), list(total.inputs)
    while pending:
        node = makers.get(value := pending.pop())
        is_step = node is not None and (node.traits.adds or node.traits.identity or node.name == "convert_element_type")
        if (
            node is None
            or len(users[value]) > 1
            or value.shape != move.before
            or not (is_step or _is_plain_product(node))
        ):
            return {}
        nodes.append(node)
        pending += dict.fromkeys(node.inputs) if is_step else ()
    products = [node for node in nodes if node.traits.product]
    if move.kind == "reduce_scatter":
        dim, counts = move.dim, [move.parts] * (move.after[move.dim] * move.parts == move.before[move.dim])
    else:
        # The rows of the batch, as a rule. To cut the last dimension would cut the weight, and copy it.
        dim = max(range(len(move.before) - 1), key=move.before.__getitem__, default=0)
        counts = [count for count in (_MOST_PIECES, 4, 2) if move.before and move.before[dim] % count == 0]
    count = next((count for count in counts if _pays(products, move, count, least)), None)
    if count is None:
        return {}
    plan: dict[Node, Any] = {node: partial(_deferred, node.run, None) for node in nodes}
    for node in products:
        plan[node] = partial(_deferred, node.run, _dims_of(node, node.run.split.factors.results[0][dim]))  # type: ignore[union-attr]
    summing = _scatter_in_turn if move.kind == "reduce_scatter" else _sum_in_pieces
    return plan | {total: partial(summing, group, move, dim, count)}


def _deferred(run: Any, dims: Sequence[int | None] | None, *operands: Any) -> list[Rows]:
    """With no `dims`, the operands are deferred too."""

    def rows(start: Any, length: int) -> Any:
        if dims is None:
            return run(*(operand(start, length) for operand in operands))[0]
        cut = zip(operands, dims, strict=False)
        return run(*(x if dim is None else lax.dynamic_slice_in_dim(x, start, length, dim) for x, dim in cut))[0]

    return [rows]


def _scatter_in_turn(group: Group, move: Move, dim: int, count: int, rows: Rows) -> list[Any]:
    """Each device adds its term to a sum that goes round, and that ends where it belongs."""
    length, running = move.after[dim], None
    for turn in range(1, count + 1):
        start = (group.index() - turn) % count * length
        term = rows(start if running is None else _after(running, start), length)
        if running is None:
            running = term.astype(move.wire)
        else:
            # XLA would otherwise add inside the product's kernel, which would then wait for the message.
            term, running = lax.optimization_barrier((term, group.pass_round(1, running)))
            running += term.astype(move.wire)
    return [jnp.asarray(running, term.dtype)]


def _sum_in_pieces(group: Group, move: Move, dim: int, count: int, rows: Rows) -> list[Any]:
    length = move.before[dim] // count
    # No product is left to hide the last piece, so that one is cut in two.
    lengths = [length] * (count - 1) + [part for part in (length - length // 2, length // 2) if part]
    totals, term = [], rows(0, lengths[0])
    for start, following in zip(itertools.accumulate(lengths), [*lengths[1:], 0], strict=True):
        (total,) = group.send([replace(move, before=term.shape, after=term.shape)], term)
        if following:
            # The barrier keeps XLA from joining the sums again, and has this one end after the next product.
            total, term = lax.optimization_barrier((total, rows(_after(term, start), following)))
        totals.append(total)
    return [lax.concatenate(totals, dim)]
