"""Give each replica a block of cores. Results are coordinates, of shape `[replica, logical core, 4]`."""

import itertools
import math
from collections.abc import Iterable, Sequence

import numpy as np

from meshloom._topology.rings import Sites, shortest_ring

UNIT = (1, 1, 1, 1)
_MOST_TO_SWAP = 256


def block_origins(sites: Sites, shape: Sequence[int], stride: Sequence[int], wanted: int) -> np.ndarray:
    """The first corners of whole blocks that do not overlap. Strided blocks interleave."""
    lines = [
        (np.arange(size // (length * step))[:, None] * (length * step) + np.arange(min(step, size))).ravel()
        for size, length, step in zip(sites.shape, shape, stride, strict=True)
    ]
    origins = np.stack(np.meshgrid(*lines, indexing="ij"), axis=-1).reshape(-1, 4)
    if not len(origins) or len(sites.points) == sites.grid.size:
        return origins
    block = _block(shape, stride)
    origins = origins[(sites.find(origins[:, None] + block) >= 0).all(axis=1)]
    if len(origins) >= wanted:
        return origins
    # Round the holes, blocks may fit off the regular grid.
    free, packed = np.append(np.ones(len(sites.points), bool), False), []
    corners = np.argwhere(sites.grid >= 0)
    for origin in corners[(corners + block[-1] < sites.shape).all(axis=1)]:
        if free[sites.grid[tuple(origin)]] and free[rows := sites.find(origin + block)].all():
            free[rows] = False
            packed.append(origin)
    return np.array(packed) if len(packed) > len(origins) else origins


def place_blocks(
    sites: Sites, origins: np.ndarray, shape: Sequence[int], stride: Sequence[int], replicas: int
) -> np.ndarray:
    """Blocks at `replicas` of `origins`, with the replicas in a ring and the cores of each in a ring."""
    block = _block(shape, stride)
    cores = shortest_ring(sites, origins[0] + block, len(block)) - origins[0]
    return shortest_ring(sites, origins, replicas)[:, None] + cores


def place_stretches(sites: Sites, cores: int, replicas: int) -> np.ndarray:
    """Where no blocks fit: successive stretches of one ring through the devices, each closed on itself."""
    stretches = shortest_ring(sites, sites.points, cores * replicas).reshape(replicas, cores, 4)
    if cores <= 3:
        return _swapped(sites, stretches)
    closed = stretches.copy()
    rings: dict[bytes, np.ndarray] = {}  # Most stretches repeat the shape of an earlier one.
    for replica, stretch in enumerate(stretches):
        key = (stretch - stretch[0]).tobytes()
        if key not in rings:
            rings[key] = shortest_ring(sites, stretch, cores) - stretch[0]
        closed[replica] = stretch[0] + rings[key]
    return _shortest(sites, (_swapped(sites, closed), _swapped(sites, stretches)))


def place_cores(sites: Sites, cores: int, replicas: int) -> np.ndarray:
    """Replicas of `cores` cores each, in the most compact blocks of which there are enough."""
    sides = [[side for side in range(1, min(size, cores) + 1) if cores % side == 0] for size in sites.shape]
    shapes = [shape for shape in itertools.product(*sides) if math.prod(shape) == cores]
    options = []
    for shape in shapes:
        origins = block_origins(sites, shape, UNIT, replicas)
        if len(origins) >= replicas:
            hosts = np.sort(sites.hosts[sites.find(origins[:, None] + _block(shape, UNIT))], axis=1)
            crossings = np.sort(np.count_nonzero(np.diff(hosts, axis=1), axis=1))[:replicas].sum()
            options.append(((crossings, sum(shape[:3])), shape, origins))
    if not options:
        return place_stretches(sites, cores, replicas)
    best = min(option[0] for option in options)
    placed = (place_blocks(sites, at, shape, UNIT, replicas) for rank, shape, at in options if rank == best)
    return _shortest(sites, placed)


def row_major(assignment: np.ndarray) -> np.ndarray:
    """The same replicas, sorted by their first corner, with the cores of each sorted too."""
    cores = np.lexsort(np.moveaxis(assignment, -1, 0)[::-1])
    assignment = np.take_along_axis(assignment, cores[..., None], axis=1)
    return assignment[np.lexsort(assignment[:, 0].T[::-1])]


def hop_counts(sites: Sites, assignment: np.ndarray) -> dict[str, int]:
    between, within = sites.hops(assignment, axis=0), sites.hops(assignment, axis=1)
    return {
        "total": int(between.sum() + within.sum()),
        "between_replicas": int(between.sum()),
        "within_replicas": int(within.sum()),
        "longest": int(max(between.max(), within.max())),
    }


def _swapped(sites: Sites, assignment: np.ndarray) -> np.ndarray:
    """Exchange pairs of devices for as long as that saves hops. Stretches ignore the rings between replicas."""
    points = assignment.reshape(-1, 4).copy()
    if len(points) > _MOST_TO_SWAP:
        return assignment
    places = np.arange(len(points)).reshape(assignment.shape[:2])
    links = np.zeros((len(points),) * 2)
    for axis in (0, 1):
        links[places, np.roll(places, 1, axis)] += places.shape[axis] > 1
    links += links.T
    while True:
        gaps = sites.distance(points[:, None], points)
        # How many more hops the place of a row would have with the device of a column.
        extra = links @ gaps - (links * gaps).sum(axis=1, keepdims=True)
        change = extra + extra.T + 2 * links * gaps
        pair = list(np.unravel_index(change.argmin(), change.shape))
        if change.min() >= 0:
            return points.reshape(assignment.shape)
        points[pair] = points[pair[::-1]]


def _shortest(sites: Sites, assignments: Iterable[np.ndarray]) -> np.ndarray:
    return min(assignments, key=lambda assignment: hop_counts(sites, assignment)["total"])


def _block(shape: Sequence[int], stride: Sequence[int]) -> np.ndarray:
    return np.indices(shape).reshape(4, -1).T * stride
