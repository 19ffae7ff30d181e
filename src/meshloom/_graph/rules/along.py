"""Operations that need some dimensions whole, and treat the others as a batch: sorts, scans and linear algebra."""

from collections.abc import Callable, Container, Sequence
from functools import partial
from typing import Any

from meshloom._graph.factors import Factors, Tiles, parallel
from meshloom._graph.graph import Node
from meshloom._graph.rules.pointwise import aligned


def except_on(node: Node, needed: Container[int]) -> Factors:
    """Every dimension of the first operand is parallel, but those `needed` whole."""
    return aligned(
        node, [() if dim in needed else factors for dim, factors in enumerate(parallel(node.inputs[0].shape))]
    )


def _along(key: str, node: Node) -> Factors:
    rank = len(node.inputs[0].shape)
    return except_on(node, [node.params.get(key, -1) % rank])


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


_ON_MATRICES = """
    cholesky eig eigh geqp3 geqrf hessenberg householder_product lu ormqr qr schur svd
    symmetric_product triangular_solve tridiagonal
    """.split()  # noqa: SIM905

RULES: dict[str, Callable[[Node], Factors]] = {
    **dict.fromkeys(["cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum", "top_k"], partial(_along, "axis")),
    **dict.fromkeys(_ON_MATRICES, partial(_matrices, 2)),
    **dict.fromkeys(["lu_pivots_to_permutation", "tridiagonal_solve"], partial(_matrices, 1)),
    "approx_top_k": partial(_along, "reduction_dimension"),
    "fft": _fft,
    "sort": partial(_along, "dimension"),
}
