"""Where the batch's rows lie in an array, and where an operation takes them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from meshloom._graph.factors import Dim, Factor, Factors, Kind
from meshloom._graph.graph import Graph, Node, Value
from meshloom._graph.replay import replay_values
from meshloom._graph.rules import factors_of
from meshloom._layout.mesh import on_no_mesh


class Piece(NamedTuple):
    """A reshape can cut a row's number into digits. This one is `row // unit % size`, and `index // stride % size`."""

    along: int | Factor | Node
    """A dimension of an array, a factor of an operation, or the trips of a scan."""
    stride: int
    size: int
    unit: int


Pieces = frozenset[Piece]


def in_factors(pieces: Pieces, dims: Sequence[Dim]) -> Pieces | None:
    """None if the operation needs a dimension whole that has rows."""
    found = [piece for piece in pieces if not isinstance(piece.along, int)]
    for piece in pieces.difference(found):
        assert isinstance(piece.along, int)
        inner, covered, end = 1, 1, piece.stride * piece.size
        for factor in reversed(dims[piece.along]):
            low, high = max(inner, piece.stride), min(inner * factor.size, end)
            if low < high:
                if low % inner or low % piece.stride or high % low or inner * factor.size % high or end % high:
                    return None
                found.append(Piece(factor, low // inner, high // low, piece.unit * low // piece.stride))
                covered *= high // low
            inner *= factor.size
        if covered != piece.size:
            return None
    return frozenset(found)


def in_dims(pieces: Pieces, dims: Sequence[Dim]) -> Pieces:
    """Those that an operand or a result has."""
    found = [piece for piece in pieces if isinstance(piece.along, Node)]
    for dim, factors in enumerate(dims):
        inner = 1
        for factor in reversed(factors):
            found += [x._replace(along=dim, stride=x.stride * inner) for x in pieces if x.along is factor]
            inner *= factor.size
    joined: list[Piece] = []
    for piece in sorted(found, key=lambda piece: piece.unit):
        last = joined[-1] if joined else None
        if last and piece == (last.along, last.stride * last.size, piece.size, last.unit * last.size):
            joined[-1] = last._replace(size=last.size * piece.size)
        else:
            joined.append(piece)
    return frozenset(joined)


def keeps_apart(piece: Piece) -> bool:
    factor = piece.along
    return not isinstance(factor, Factor) or (factor.kind is Kind.PARALLEL and not factor.positional)


def is_summed(piece: Piece) -> bool:
    factor = piece.along
    if not isinstance(factor, Factor) or factor.picks or factor.positional:
        return False
    return factor.kind is Kind.REDUCED and factor.combiner == "sum"


def moved(pieces: Pieces, scan: Node, by: int) -> Pieces:
    """From a scan's stack to its slice, with -1, or back."""

    def along(piece: Piece) -> int | Factor | Node:
        if isinstance(piece.along, int):
            return scan if piece.along + by < 0 else piece.along + by
        return 0 if piece.along is scan else piece.along

    return frozenset(piece._replace(along=along(piece)) for piece in pieces)


class Rules:
    """The factor rules, with two more facts that matter for rows and not for devices."""

    def __init__(self, graph: Graph) -> None:
        nodes = list(graph.walk())
        self.makers = {value: node for node in nodes for value in node.outputs}
        used = [*graph.outputs, *(value for node in graph.nodes for value in node.reads())]
        self.constants = {value for value in used if _is_number(value.constant)}
        """What is known without running the step."""
        for node in nodes:
            is_plain = node.traits.rule and not node.traits.collective and not node.name.startswith("random")
            if is_plain and not node.has_effects and self.constants.issuperset(node.inputs):
                self.constants.update(node.outputs)
        self.own_rows: set[Value] = set()
        """Indices by which each row picks itself, as in `logits[arange(rows), labels]`."""
        self.factors = {node: self._factors(node) for node in nodes if not node.bodies}

    def evaluate(self, constant: Value) -> np.ndarray:
        with jax.ensure_compile_time_eval(), on_no_mesh():
            return np.asarray(replay_values(self.makers, [constant], {})[0])

    def _factors(self, node: Node) -> Factors:
        factors = factors_of(node)
        dims = [list(map(list, side)) for side in (factors.operands, factors.results)]
        factors.operands, factors.results = dims
        shapes = [value.shape for value in (*node.inputs, *node.outputs)]
        # Blocks that are joined or taken whole keep each element's place in its block.
        cuts: dict[int, Sequence[int]] = {}
        if node.name == "concatenate":
            cuts = {node.params["dimension"]: ()}
        elif node.name == "slice" and not any(stride > 1 for stride in node.params["strides"] or ()):
            starts = enumerate(node.params["start_indices"])
            cuts = {dim: [start] for dim, start in starts if shapes[0][dim] != shapes[1][dim]}
        for dim, offsets in cuts.items():
            block = Factor(math.gcd(*offsets, *(shape[dim] for shape in shapes)) or 1)
            for each, shape in zip([*dims[0], *dims[1]], shapes, strict=True):
                each[dim] = (Factor(shape[dim] // block.size, Kind.WHOLE), block)
        if node.name == "gather" or node.traits.scatters:
            self._pair_own_rows(node, *dims)
        return factors

    def _pair_own_rows(self, node: Node, operands: list[list[Dim]], results: list[list[Dim]]) -> None:
        table, indices = node.inputs[:2]
        joining, numbers = self.makers.get(indices), node.params["dimension_numbers"]
        if node.name == "gather":
            indexed, dropped, windows = numbers.start_index_map, numbers.collapsed_slice_dims, numbers.offset_dims
        else:
            indexed, dropped = numbers.scatter_dims_to_operand_dims, numbers.inserted_window_dims
            windows = numbers.update_window_dims
        if not joining or joining.name != "concatenate" or len(joining.inputs) != len(indexed):
            return
        items = results[0] if node.name == "gather" else operands[2]
        item_dims = [dim for dim in range(len(items)) if dim not in windows]
        for column, dim in zip(joining.inputs, indexed, strict=True):
            if column not in self.constants or dim not in dropped:
                continue
            found = self.evaluate(column)[..., 0]
            for at, size in enumerate(found.shape):
                if 1 < size == table.shape[dim] and (np.moveaxis(found, at, -1) == np.arange(size)).all():
                    operands[0][dim] = operands[1][at] = items[item_dims[at]] = (Factor(table.shape[dim]),)
                    results[0] = results[0] if node.name == "gather" else operands[0]
                    self.own_rows.add(column)


def _is_number(constant: object) -> bool:
    return isinstance(constant, np.ndarray | np.generic | int | float | complex) or (
        hasattr(constant, "__array__") and not isinstance(constant, jax.Array)
    )
