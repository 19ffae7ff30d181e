"""The ways to run a step: which there are, which are near each other, and the `Strategy` of each."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import jax

from meshloom._base.axes import axes_text
from meshloom._compiler.prepare.recompute import LEVELS
from meshloom._compiler.strategy import Strategy
from meshloom._graph.kernels import KERNEL
from meshloom._layout.mesh import Mesh
from meshloom._layout.patterns import OPTIONAL_AXES, batch_axes_of
from meshloom._planner.cost.estimate import Price
from meshloom._planner.cost.network import island_of
from meshloom._planner.search.layouts import with_leaves_on_host
from meshloom._planner.search.problem import Problem
from meshloom._planner.search.proposal import Proposal
from meshloom._planner.search.workload import Workload
from meshloom._topology.arrange import DEPTHS

Sizes = tuple[tuple[str, int], ...]

# From the quickest, as a rule, to the smallest.
_UPDATES = ("replicated", "sharded", "layerwise")
_MICROBATCHES_A_STAGE = 4


@dataclass(frozen=True)
class Request:
    """What the user has fixed. None leaves a choice to the search."""

    layouts: Any
    dims: Any
    batch_layouts: Any
    axes: Sequence[str]
    """The batch's axis, and the others that those name."""
    mesh: Mapping[str, int] | None
    update: str | None
    frozen: str | None
    microbatches: int | None
    recompute: str | None
    """Or "none"."""


class Way(NamedTuple):
    sizes: Sizes
    update: str
    frozen: str
    microbatches: int | None
    recompute: str | None
    on_host: bool = False
    """Whether the optimizer's slots are kept in the host's memory."""

    @property
    def family(self) -> tuple[Sizes, str, str]:
        return self.sizes, self.update, self.frozen

    @property
    def kind(self) -> frozenset[str]:
        """The axes that split the model."""
        return frozenset(axis for axis, size in self.sizes if size > 1) - {"replica", "data", "seq"}

    def __str__(self) -> str:
        parts = [axes_text(dict(self.sizes)), self.update]
        parts += ["frozen leaves gathered"] * (self.frozen == "gathered")
        parts += [f"{self.microbatches} microbatches"] * ((self.microbatches or 1) > 1)
        parts += [f"recompute {self.recompute}"] * bool(self.recompute)
        return ", ".join(parts + ["optimizer on the host"] * self.on_host)


class Space:
    def __init__(self, problem: Problem, request: Request, devices: Sequence[jax.Device]) -> None:
        self._problem, self._request, self._batch_axis = problem, request, request.axes[0]
        self._work = work = Workload(problem.graph, problem.inputs, self._batch_axis)
        self.proposal = Proposal(work, problem.leaves, problem.batch_leaves)
        self._rows = work.examples
        self._owns_batch = request.batch_layouts is None and not request.dims and not batch_axes_of(request.layouts)
        """Whether the search may split the batch over more axes."""
        self.platform = devices[0].platform
        self._devices, self._islands = len(devices), len(set(map(island_of, devices)))
        self._mesh = cache(lambda sizes: Mesh(dict(sizes), devices=devices))
        self._slots = self.proposal.slots if self.platform != "cpu" else set()
        self._levels: Sequence[str | None] = LEVELS if work.stacks else [None]
        if not any(node.name == KERNEL for node in work.runs):
            self._levels = [level for level in self._levels if level != "most"]  # It would be the same as "all".
        if request.recompute:
            self._levels = [None if request.recompute == "none" else request.recompute]
        self._meshes = self._allowed_meshes()

    def strategy(self, way: Way) -> Strategy:
        request, shape = self._request, dict(way.sizes)
        replicas = shape.get(self._batch_axis, 1)
        storing = (self._batch_axis, replicas) if replicas > 1 and request.update != "replicated" else None
        layouts = request.layouts if request.layouts is not None else self.proposal.layouts(shape, storing) or None
        batch_axis, batch_layouts, state_axis = None, request.batch_layouts, None
        if self._owns_batch:
            axes = self._batch_axes(way.sizes)
            batch_axis = axes if set(axes) - {"data"} else None
            if is_by_token := "seq" in shape and "seq" not in request.axes and bool(self.proposal.tokens):
                batch_layouts = {path or "*": (axes or None, "seq") for path in self.proposal.tokens}
            if "replica" in axes and way.update != "replicated":
                state_axis = (*axes[1:], *["seq"] * is_by_token) or None
        choices = way.update, way.microbatches, layouts, request.dims, batch_axis, batch_layouts, state_axis
        strategy = Strategy(self._mesh(way.sizes), *choices, way.frozen, way.recompute)
        if not way.on_host:
            return strategy
        leaves = self._problem.leaves_under(replace(strategy, update="replicated", state_axis=None))
        specs = {leaf.path: leaf.layout for leaf in leaves if leaf.path in self._slots}
        return replace(strategy, layouts=with_leaves_on_host(layouts, specs))

    def first(self) -> Way:
        """As near to sharded data parallelism as the rows allow."""
        return self._nearest(Way(self._meshes[0], "sharded", "sharded", 1, None))

    def data_parallel(self) -> Way | None:
        """The plain way, if the request allows it."""
        request, problem = self._request, self._problem
        shape = request.mesh or dict.fromkeys(_required(request), 1) | {self._batch_axis: self._devices}
        replicas = shape.get(self._batch_axis, 1)
        if replicas < math.prod(shape.values()) or problem.replicas not in (None, replicas):
            return None
        sizes = tuple(shape.items())
        count = self._counts(sizes)[0] if problem.obstacle else request.microbatches or problem.microbatches
        way = Way(sizes, "replicated", "sharded", count, None)
        return way._replace(recompute=self._levels[0]) if request.update in (None, "replicated") else None

    def neighbours(self, way: Way) -> Iterator[Way]:
        """The ways that differ in one choice, and in those that it forces."""
        counts = self._counts(way.sizes)
        at = counts.index(way.microbatches) if way.microbatches in counts else 0
        ways = [way._replace(on_host=False), way._replace(microbatches=counts[max(0, at - 1)])]
        ways += [way._replace(sizes=sizes) for sizes in self._meshes if self._is_near(way.sizes, sizes)]
        ways += [way._replace(update=update) for update in reversed(_UPDATES)]
        ways += [way._replace(frozen=frozen) for frozen in ("gathered", "sharded")]
        if _stages(way.sizes) > 1:
            ways.append(way._replace(microbatches=counts[min(at + 1, len(counts) - 1)]))
        # Recomputing and microbatches both save activations, so more of one may do with fewer of the other.
        fewest = way.microbatches if _stages(way.sizes) > 1 else counts[0]
        ways += [way._replace(recompute=level, microbatches=fewest) for level in self._levels]
        for other in ways:
            if _stages(other.sizes) > _stages(way.sizes):
                wanted = max(other.microbatches or 1, _MICROBATCHES_A_STAGE * _stages(other.sizes))
                other = other._replace(microbatches=wanted)
            elif _stages(other.sizes) == 1 < _stages(way.sizes):
                other = other._replace(microbatches=1)
            yield self._nearest(other)

    def leaner(self, way: Way, price: Price, room: float) -> Way | None:
        """The next thing to try for a way that has only `room` for what it holds beside the state."""
        spare = room - price.gathered_bytes
        times = price.activation_bytes / spare if spare > 0 else math.inf
        more = [count for count in self._counts(way.sizes) if count and count > (way.microbatches or 1)]
        enough = [count for count in more if count >= times * (way.microbatches or 1)]
        levels = self._levels[self._levels.index(way.recompute) + 1 :]
        weights = [way._replace(frozen="sharded")]
        weights += [way._replace(update=update) for update in _UPDATES[_UPDATES.index(way.update) + 1 :]]
        activations = [way._replace(microbatches=count) for count in enough[:1]]
        activations += [way._replace(recompute=level) for level in (levels[::-1] if 3 < times < math.inf else levels)]
        activations += [way._replace(microbatches=count) for count in more[-1:]]
        on_host = [way._replace(on_host=True)] * bool(self._slots)
        if room <= 0:
            ways = weights + on_host
        else:
            ways = (weights + activations if spare < room / 2 else activations + weights) + on_host
        return next((other for other in map(self._nearest, ways) if other != way), None)

    def _nearest(self, way: Way) -> Way:
        """With each choice that the request or the mesh does not allow replaced."""
        request, work, shape = self._request, self._work, dict(way.sizes)
        spread = {*self._batch_axes(way.sizes), "seq"} if self._owns_batch else shape.keys() - OPTIONAL_AXES
        is_spread = any(shape.get(axis, 1) > 1 for axis in spread)
        update = way.update if is_spread else "replicated"
        is_hybrid = "replica" in self._batch_axes(way.sizes) and request.mesh is None
        if (update == "layerwise" and not work.has_layers) or (update == "replicated" and is_hybrid):
            update = "sharded"
        update = request.update or update
        frozen = request.frozen or (way.frozen if work.frozen and is_spread and update != "replicated" else "sharded")
        count = min(self._counts(way.sizes), key=lambda count: abs(math.log((count or 1) / (way.microbatches or 1))))
        level = way.recompute if way.recompute in self._levels else self._levels[0]
        return Way(way.sizes, update, frozen, count, level, way.on_host)

    def _counts(self, sizes: Sizes) -> Sequence[int | None]:
        """Of microbatches: each that leaves the replicas equal shares."""
        if self._problem.obstacle:
            return [None if self._problem.counts[1:] else self._problem.counts[0]]
        if self._request.microbatches or not self._problem.microbatches:
            return [self._request.microbatches]
        return [1, *(n for n in _divisors(self._rows)[1:] if self._rows // n % self._replicas(sizes) == 0)]

    def _batch_axes(self, sizes: Sizes) -> tuple[str, ...]:
        own = [axis for axis in ("replica", "data", "expert") if axis != "replica" or axis not in self._request.axes]
        return tuple(axis for axis in (own if self._owns_batch else [self._batch_axis]) if axis in dict(sizes))

    def _replicas(self, sizes: Sizes) -> int:
        return math.prod(dict(sizes)[axis] for axis in self._batch_axes(sizes))

    def _allowed_meshes(self) -> list[Sizes]:
        """Those with most replicas first."""
        request, replicas = self._request, self._problem.replicas
        meshes = [tuple(request.mesh.items())] if request.mesh else list(self._splits())
        meshes = [sizes for sizes in meshes if replicas in (None, self._replicas(sizes))]
        if not meshes:
            raise ValueError(
                f"An on_read variable in the state has {replicas} replicas, and no mesh that was tried has "
                "that many. Create it for another mesh, or give mesh=."
            )
        busy = [sizes for sizes in meshes if self._replicas(sizes) <= (self._rows or math.inf)]

        def order(sizes: Sizes) -> tuple[int, ...]:
            return tuple(-dict(sizes).get(axis, 1) for axis in (self._batch_axis, "model", "seq"))

        return sorted(busy or meshes, key=order)

    def _splits(self) -> Iterator[Sizes]:
        """Every split of all the devices between the axes that have a use."""
        request, proposed, everything = self._request, self.proposal.limits, self._devices
        limits = dict.fromkeys(request.axes, everything)
        if request.layouts is None:
            limits = {axis: proposed[axis] for axis in ("stage", "expert", "model") if axis in proposed} | limits
            if not self._problem.microbatches:
                limits.pop("stage", None)
        if self._owns_batch:
            is_hybrid = 1 < self._islands < everything and request.update != "replicated"
            limits = {"replica": self._islands if is_hybrid else 1, "seq": proposed.get("seq", 1)} | limits
        depths = DEPTHS | {self._batch_axis: DEPTHS["data"]}
        axes, required = sorted(limits, key=lambda axis: depths.get(axis, 0)), _required(request)
        for shape in splits(everything, axes):
            has_replicas = shape.get("replica", 1) > 1 and "replica" not in required
            if has_replicas and (self._islands % shape["replica"] or shape[self._batch_axis] == 1):
                continue
            if all(size <= limits[axis] for axis, size in shape.items()):
                yield tuple((axis, size) for axis, size in shape.items() if size > 1 or axis in required)

    def _is_near(self, old: Sizes, new: Sizes) -> bool:
        """One axis gives another a prime factor, or enough for it to count the hosts."""
        one, other = dict(old), dict(new)
        ratios = {axis: other.get(axis, 1) / one.get(axis, 1) for axis in one | other}
        changed = sorted((axis for axis in ratios if ratios[axis] != 1), key=ratios.__getitem__)
        if len(changed) != 2 or not ratios[changed[1]].is_integer():
            return False
        counts_hosts = changed[1] in ("replica", "stage") and other[changed[1]] == self._islands
        return counts_hosts or len(_divisors(int(ratios[changed[1]]))) == 2


def splits(total: int, axes: Sequence[str]) -> Iterator[dict[str, int]]:
    if len(axes) == 1:
        yield {axes[0]: total}
        return
    for size in reversed(_divisors(total)):
        yield from ({axes[0]: size, **rest} for rest in splits(total // size, axes[1:]))


def _required(request: Request) -> list[str]:
    return [axis for axis in request.axes if axis not in OPTIONAL_AXES]


def _stages(sizes: Sizes) -> int:
    return dict(sizes).get("stage", 1)


@cache
def _divisors(number: int) -> list[int]:
    small = [size for size in range(1, math.isqrt(number) + 1) if number % size == 0]
    return sorted({*small, *(number // size for size in small)})
