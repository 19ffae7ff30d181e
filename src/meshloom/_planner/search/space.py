"""The strategies that a step could run with, and which are near each other."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import jax

from meshloom._compiler.backends import backend_of
from meshloom._compiler.strategy import FROZEN, RECOMPUTE, UPDATES, Options, Strategy
from meshloom._layout.mesh import Mesh
from meshloom._layout.patterns import OPTIONAL_AXES, batch_axes_of
from meshloom._planner.cost.estimate import Cost
from meshloom._planner.search.layouts import axes_of, plain_or_none, with_leaves_on_host
from meshloom._planner.search.problem import Problem
from meshloom._planner.search.proposal import Proposal
from meshloom._planner.search.workload import Workload
from meshloom._topology.arrange import DEPTHS

Shape = Mapping[str, int]

_MICROBATCHES_A_STAGE = 4


class Space:
    """Its strategies have no layouts until they are `completed`. `fixed` has the fields that the user has chosen."""

    def __init__(
        self, problem: Problem, given: Options, fixed: Mapping[str, Any], devices: Sequence[jax.Device]
    ) -> None:
        self._problem, self._given, self._fixed, self.backend = problem, given, fixed, backend_of(devices[0])
        self._named = axes_of(given.layouts, plain_or_none(given.batch_layouts))
        self._batch_axis, self._required = self._named[0], [x for x in self._named if x not in OPTIONAL_AXES]
        self.work = work = Workload(problem.graph, problem.inputs, self._batch_axis)
        self.proposal = Proposal(work, problem.leaves, problem.batch_leaves)
        self._rows = work.examples
        self._owns_batch = given.batch_layouts is None and not given.dims and not batch_axes_of(given.layouts)
        """Whether the search may split the batch over more axes."""
        self._devices, self._islands = len(devices), len(set(map(self.backend.island_of, devices)))
        self._meshes = cache(lambda sizes: Mesh(dict(sizes), devices=devices))
        self._slots = set() if self.backend.is_host else self.proposal.slots
        # With no kernel, "most" would be the same as "all".
        levels = [x for x in RECOMPUTE if x != "most" or any(node.traits.kernel for node in work.runs)]
        self._levels: list[str | None] = (
            [fixed["recompute"]] if "recompute" in fixed else levels if work.stacks else [None]
        )
        self._shapes = self._allowed_shapes()

    def completed(self, bare: Strategy) -> Strategy:
        given, shape = self._given, bare.mesh.shape
        replicas = shape.get(self._batch_axis, 1)
        storing = (self._batch_axis, replicas) if replicas > 1 and self._fixed.get("update") != "replicated" else None
        layouts = given.layouts if given.layouts is not None else self.proposal.layouts(shape, storing) or None
        strategy = replace(bare, layouts=layouts, dims=given.dims, batch_layouts=given.batch_layouts)
        if self._owns_batch:
            axes, tokens = self._batch_axes(shape), "seq" in shape and "seq" not in self._named and self.proposal.tokens
            is_hybrid = "replica" in axes and bare.update != "replicated"
            strategy = replace(
                strategy,
                batch_axis=axes if set(axes) - {"data"} else None,
                batch_layouts={path or "*": (axes or None, "seq") for path in tokens} if tokens else None,
                state_axis=((*axes[1:], *["seq"] * bool(tokens)) or None) if is_hybrid else None,
            )
        if not bare.slots_on_host:
            return strategy
        leaves = self._problem.leaves_under(replace(strategy, update="replicated", state_axis=None))
        specs = {leaf.path: leaf.layout for leaf in leaves if leaf.path in self._slots}
        return replace(strategy, layouts=with_leaves_on_host(layouts, specs))

    def first(self) -> Strategy:
        """As near to sharded data parallelism as the rows allow."""
        return self._nearest(Strategy(self._mesh(self._shapes[0])))

    def data_parallel(self) -> Strategy | None:
        """The plain strategy, if the user's choices allow it."""
        fixed, problem = self._fixed, self._problem
        shape = fixed.get("mesh") or dict.fromkeys(self._required, 1) | {self._batch_axis: self._devices}
        replicas, update = shape.get(self._batch_axis, 1), fixed.get("update", "replicated")
        if replicas < math.prod(shape.values()) or problem.replicas not in (None, replicas) or update != "replicated":
            return None
        count = self._counts(shape)[0] if problem.obstacle else fixed.get("microbatches", problem.microbatches)
        return Strategy(self._mesh(shape), update=update, microbatches=count, recompute=self._levels[0])

    def neighbours(self, old: Strategy) -> Iterator[Strategy]:
        """The strategies that differ in one choice, and in those that it forces."""
        counts, stages = self._counts(old.mesh.shape), _stages(old)
        at = counts.index(old.microbatches) if old.microbatches in counts else 0
        near = [replace(old, slots_on_host=False), replace(old, microbatches=counts[max(0, at - 1)])]
        near += [replace(old, mesh=self._mesh(x)) for x in self._shapes if self._is_near(old.mesh.shape, x)]
        near += [replace(old, update=x) for x in reversed(UPDATES)] + [replace(old, frozen=x) for x in FROZEN]
        near += [replace(old, microbatches=counts[min(at + 1, len(counts) - 1)])] * (stages > 1)
        rounds = self._rounds(stages, old.microbatches)
        place = rounds.index(old.interleave) if old.interleave in rounds else 0
        near += [replace(old, interleave=x) for x in rounds[max(0, place - 1) : place + 2]]
        # Recomputing and microbatches both save activations, so more of one may do with fewer of the other.
        fewest = old.microbatches if stages > 1 else counts[0]
        for new in near + [replace(old, recompute=level, microbatches=fewest) for level in self._levels]:
            if _stages(new) > stages:
                new = replace(new, microbatches=max(new.microbatches or 1, _MICROBATCHES_A_STAGE * _stages(new)))
            yield self._nearest(replace(new, microbatches=1) if _stages(new) == 1 < stages else new)

    def leaner(self, old: Strategy, price: Cost, room: float) -> Strategy | None:
        """The next thing to try for a strategy that has only `room` for what it holds beside the state."""
        spare = room - price.gathered_bytes
        times = price.activation_bytes / spare if spare > 0 else math.inf
        more = [count for count in self._counts(old.mesh.shape) if count and count > (old.microbatches or 1)]
        enough = [count for count in more if count >= times * (old.microbatches or 1)]
        levels = self._levels[self._levels.index(old.recompute) + 1 :]
        weights = [replace(old, frozen="sharded")]
        weights += [replace(old, update=update) for update in UPDATES[UPDATES.index(old.update) + 1 :]]
        activations = [replace(old, microbatches=count) for count in enough[:1]]
        activations += [replace(old, recompute=level) for level in (levels[::-1] if 3 < times < math.inf else levels)]
        activations += [replace(old, microbatches=count) for count in more[-1:]]
        tries = weights if room <= 0 else weights + activations if spare < room / 2 else activations + weights
        on_host = [replace(old, slots_on_host=True)] * bool(self._slots)
        return next((new for new in map(self._nearest, tries + on_host) if new != old), None)

    def _nearest(self, old: Strategy) -> Strategy:
        """With each choice that the user or the mesh does not allow replaced."""
        fixed, work, shape = self._fixed, self.work, old.mesh.shape
        spread = {*self._batch_axes(shape), "seq"} if self._owns_batch else shape.keys() - OPTIONAL_AXES
        is_spread = any(shape.get(axis, 1) > 1 for axis in spread)
        update = old.update if is_spread else "replicated"
        is_hybrid = "replica" in self._batch_axes(shape) and "mesh" not in fixed
        if (update == "layerwise" and not work.has_layers) or (update == "replicated" and is_hybrid):
            update = "sharded"
        update = fixed.get("update", update)
        frozen = fixed.get("frozen", old.frozen if work.frozen and is_spread and update != "replicated" else "sharded")
        count = min(self._counts(shape), key=lambda count: abs(math.log((count or 1) / (old.microbatches or 1))))
        level = old.recompute if old.recompute in self._levels else self._levels[0]
        interleave = old.interleave if old.interleave in self._rounds(_stages(old), count) else None
        return replace(old, update=update, frozen=frozen, microbatches=count, recompute=level, interleave=interleave)

    def _rounds(self, stages: int, microbatches: int | None) -> Sequence[int | None]:
        """The values of `interleave` that differ, from the fewest rounds up. Its default gives two."""
        layers = math.gcd(*(stack.shape[0] for stack in self.work.stacks))
        if stages == 1 or not layers or layers % (2 * stages) or (microbatches or 1) % stages:
            return [None]
        return [1, None, *(count for count in _divisors(layers // stages) if count > 2)]

    def _mesh(self, shape: Shape) -> Mesh:
        return self._meshes(tuple(shape.items()))

    def _counts(self, shape: Shape) -> Sequence[int | None]:
        """Of microbatches: each that leaves the replicas equal shares."""
        if self._problem.obstacle:
            return [None if self._problem.counts[1:] else self._problem.counts[0]]
        if "microbatches" in self._fixed or not self._problem.microbatches:
            return [self._fixed.get("microbatches")]
        return [1, *(n for n in _divisors(self._rows)[1:] if self._rows // n % self._replicas(shape) == 0)]

    def _batch_axes(self, shape: Shape) -> tuple[str, ...]:
        own = [axis for axis in ("replica", "data", "expert") if axis != "replica" or axis not in self._named]
        return tuple(axis for axis in (own if self._owns_batch else [self._batch_axis]) if axis in shape)

    def _replicas(self, shape: Shape) -> int:
        return math.prod(shape[axis] for axis in self._batch_axes(shape))

    def _allowed_shapes(self) -> list[Shape]:
        """Those with most replicas first."""
        replicas, meshes = self._problem.replicas, [self._fixed["mesh"]] if "mesh" in self._fixed else self._splits()
        meshes = [shape for shape in meshes if replicas in (None, self._replicas(shape))]
        if not meshes:
            raise ValueError(
                f"An on_read variable in the state has {replicas} replicas, and no mesh that was tried has "
                "that many. Create it for another mesh, or give mesh=."
            )
        busy = [shape for shape in meshes if self._replicas(shape) <= (self._rows or math.inf)]

        def order(shape: Shape) -> tuple[int, ...]:
            return tuple(-shape.get(axis, 1) for axis in (self._batch_axis, "model", "seq"))

        return sorted(busy or meshes, key=order)

    def _splits(self) -> Iterator[Shape]:
        """Every split of all the devices between the axes that have a use."""
        proposed, everything, required = self.proposal.limits, self._devices, self._required
        limits = dict.fromkeys(self._named, everything)
        if self._given.layouts is None:
            limits = {axis: proposed[axis] for axis in ("stage", "expert", "model") if axis in proposed} | limits
            if not self._problem.microbatches:
                limits.pop("stage", None)
        if self._owns_batch:
            is_hybrid = 1 < self._islands < everything and self._fixed.get("update") != "replicated"
            limits = {"replica": self._islands if is_hybrid else 1, "seq": proposed.get("seq", 1)} | limits
        depths = DEPTHS | {self._batch_axis: DEPTHS["data"]}
        for shape in splits(everything, sorted(limits, key=lambda axis: depths.get(axis, 0))):
            has_replicas = shape.get("replica", 1) > 1 and "replica" not in required
            if has_replicas and (self._islands % shape["replica"] or shape[self._batch_axis] == 1):
                continue
            if all(size <= limits[axis] for axis, size in shape.items()):
                yield {axis: size for axis, size in shape.items() if size > 1 or axis in required}

    def _is_near(self, one: Shape, other: Shape) -> bool:
        """One axis gives another a prime factor, or enough for it to count the hosts."""
        ratios = {axis: other.get(axis, 1) / one.get(axis, 1) for axis in (*one, *other)}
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


def _stages(strategy: Strategy) -> int:
    return strategy.mesh.shape.get("stage", 1)


@cache
def _divisors(number: int) -> list[int]:
    small = [size for size in range(1, math.isqrt(number) + 1) if number % size == 0]
    return sorted({*small, *(number // size for size in small)})
