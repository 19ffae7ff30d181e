"""Operations that need some dimensions whole, and treat the others as a batch: sorts, scans and linear algebra."""

import math
from collections.abc import Container, Sequence
from functools import partial
from typing import Any

from meshloom._graph.factors import Factors, Tiles, parallel
from meshloom._graph.graph import Node
from meshloom._graph.rules.pointwise import aligned
from meshloom._graph.traits import ALL, declare


def except_on(node: Node, needed: Container[int]) -> Factors:
    """Every dimension of the first operand is parallel, but those `needed` whole."""
    return aligned(
        node, [() if dim in needed else factors for dim, factors in enumerate(parallel(node.inputs[0].shape))]
    )


def _along(key: str, node: Node) -> Factors:
    rank = len(node.inputs[0].shape)
    return except_on(node, [node.params.get(key, -1) % rank])


@declare("fft")
def _fft(node: Node) -> Factors:
    rank = len(node.inputs[0].shape)
    return except_on(node, range(rank - len(node.params["fft_lengths"]), rank))


def _matrices(rank: int, node: Node) -> Factors:
    """The first operand ends in `rank` dimensions of its own, and all begin with those of the batch."""
    factors = aligned(node, parallel(node.inputs[0].shape[:-rank]))

    def on_tiles(tiles: Tiles, *operands: Any) -> Sequence[Any]:
        # An iteration may not end on garbage, and LAPACK trusts the pivots that it is given.
        return tiles.run(*(tiles.masked(i, x, 0, parallel_too=True) for i, x in enumerate(operands)))

    factors.on_tiles = on_tiles
    return factors


def _comparisons(node: Node) -> tuple[float, float]:
    """Each reads two elements, which are in the cache."""
    return 2 * node.inputs[0].size * math.log2(max(1, node.inputs[0].shape[node.params["dimension"]])), 0


declare(
    """
    cholesky eig eigh geqp3 geqrf hessenberg householder_product lu ormqr qr schur svd symmetric_product
    triangular_solve tridiagonal
    """,
    factorizes=True,
)(partial(_matrices, 2))
declare("lu_pivots_to_permutation tridiagonal_solve")(partial(_matrices, 1))
declare("cumsum", linear=ALL, stops_sums=True)(partial(_along, "axis"))
declare("cumlogsumexp cumprod")(partial(_along, "axis"))
declare("cummax cummin top_k", orders=True, exact=True)(partial(_along, "axis"))
declare("approx_top_k")(partial(_along, "reduction_dimension"))
declare("sort", orders=True, exact=True, jumps=_comparisons)(partial(_along, "dimension"))
