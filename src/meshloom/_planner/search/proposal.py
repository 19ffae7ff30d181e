"""Propose layouts. For a model axis, split the strands that cover most weights for the least communication."""

from collections import defaultdict
from collections.abc import Collection, Mapping

from meshloom._graph.dimensions import Strand
from meshloom._graph.graph import Node, Value
from meshloom._layout.patterns import matches
from meshloom._layout.slots import find_weights
from meshloom._planner.search.workload import Workload

Rule = tuple[str | tuple[str, ...] | None, ...]

# Shorter dimensions, such as a few classes or colour channels, are not worth a collective.
_SHORTEST = 16


class Proposal:
    """What the axes "model", "expert", "stage" and "seq" could split, for a step that came with no layouts."""

    def __init__(self, work: Workload, leaves: Mapping[str, Value], batch: Mapping[str, Value]) -> None:
        self._work, self._leaves, paths = work, leaves, list(leaves)
        self.slots = {paths[slot] for slot in find_weights(paths, [value.shape for value in leaves.values()])}
        """The paths of the optimizer's slots."""
        heads, weights = _heads(work), set(work.weights)
        chosen = _choose(work, heads)
        self._dims: dict[str, dict[Value, int]] = {"stage": dict.fromkeys(work.stacks, 0)}
        self._dims |= {"expert": _experts(work, heads), "model": {}}
        for value in leaves.values():
            if dims := [dim for dim, strand in enumerate(work.strands.all_of(value)) if strand in chosen]:
                self._dims["model"][value] = dims[0]
        lengths = {axis: [v.shape[dim] for v, dim in x.items() if v in weights] for axis, x in self._dims.items()}
        # A few heads leave some devices idle in attention, but do not keep the wider matrices from them.
        lengths["model"] = [max(length, _SHORTEST) for length in lengths["model"]]
        self.tokens = _tokens(work, batch)
        """The paths of the batch's leaves whose second dimension counts tokens."""
        lengths["seq"] = [batch[path].shape[1] for path in self.tokens]
        self.limits = {axis: min(sizes) for axis, sizes in lengths.items() if sizes}
        """For each axis that has something to split, the most devices that it has work for."""

    def layouts(self, axes: Collection[str], storing: tuple[str, int] | None = None) -> dict[str, Rule]:
        """Rules for those axes, with patterns as short as they can be. `storing` is an axis for tables, and its size.

        It takes their columns if it can: a device then sends and writes a part of each row, and not all of it.
        """

        def rule(value: Value) -> Rule:
            own = [(axis, dims[value]) for axis, dims in self._dims.items() if axis in axes and value in dims]
            if storing and value in self._work.tables:
                axis, size = storing
                own.append(
                    (axis, value.shape.index(max(value.shape)) if value.shape[-1] % size else len(value.shape) - 1)
                )
            entries = [tuple(axis for axis, at in own if at == dim) for dim in range(len(value.shape) * bool(own))]
            return tuple(names if len(names) > 1 else names[0] if names else None for names in entries)

        return _patterns(
            {path: rule(value) for path, value in self._leaves.items()}, self._leaves, self.slots, self._work
        )


def _patterns(
    specs: Mapping[str, Rule], leaves: Mapping[str, Value], slots: set[str], work: Workload
) -> dict[str, Rule]:
    weights = set(work.weights)
    rules: dict[str, Rule] = {}
    for path, spec in specs.items():
        if not spec or leaves[path] not in weights or any(matches(pattern, path) for pattern in rules):
            continue
        keys = path.split("/")
        for length in range(min(2, len(keys)), len(keys) + 1):
            pattern = "/".join(keys[-length:]) or "*"
            # A pattern reads better from a name on than from a number.
            is_named = length == len(keys) or not keys[-length].isdigit()
            if is_named and all(
                specs[other] == spec for other in leaves if other not in slots and matches(pattern, other)
            ):
                rules[pattern] = spec
                break
    return rules


def _choose(work: Workload, heads: set[Strand]) -> set[Strand]:
    """A column split followed by a row split is one strand with one sum; a vocabulary is another."""
    strands = work.strands
    matrices: dict[Strand, set[Value]] = defaultdict(set)
    for weight in work.weights:
        for strand, size in zip(strands.all_of(weight), weight.shape, strict=True):
            if (size >= _SHORTEST or strand in heads) and len(weight.shape) - (weight in work.stacks) > 1:
                matrices[strand].add(weight)

    # The batch's own dimensions arrive unsplit, and no array can be split twice on one axis.
    barred = {strand for v in work.graph.inputs if v in work.rows for strand in strands.all_of(v)}
    for value in [*work.weights, *work.rows]:
        own = strands.all_of(value)
        barred.update(strand for strand in own if own.count(strand) > 1)

    # Unless a product makes a strand or a lookup reads it, splitting it spares no work.
    worked = set()
    for node in work.runs:
        if node.traits.product and work.meets_batch(node):
            worked.update(strands.all_of(node.outputs[0]))
        elif node.traits.kernel and work.meets_batch(node):
            worked.update(strand for strand in _strands_of_weights(work, node) if node in strands.sums[strand])
        elif node.name == "gather" and work.meets_batch(node):
            worked.update(strand for strand in strands.all_of(node.inputs[0]) if node in strands.sums[strand])

    def worth(strand: Strand) -> float:
        sums = [node for node in strands.sums[strand] if work.meets_batch(node)]
        sent = sum(node.outputs[0].nbytes * work.runs[node] for node in sums)
        return sum(weight.nbytes for weight in matrices[strand]) / max(1, sent)

    chosen: set[Strand] = set()
    taken: set[Value] = set()
    # Heads come first, since attention needs the whole of each, which no sum shows.
    useful = (strand for strand in matrices if strand in worked and strand not in barred)
    for strand in sorted(useful, key=lambda strand: (strand in heads, worth(strand)), reverse=True):
        if taken.isdisjoint(matrices[strand]):
            chosen.add(strand)
            taken |= matrices[strand]
    return chosen


def _strands_of_weights(work: Workload, node: Node) -> list[Strand]:
    return [strand for value in node.inputs if value not in work.rows for strand in work.strands.all_of(value)]


def _heads(work: Workload) -> set[Strand]:
    """What two activations and their product all have. Flax's weights give the heads a dimension of their own.

    The product must be an activation too: the gradient of a stack of experts has their dimension in the same way.
    """
    heads: set[Strand] = set()
    for node in (node for node in work.runs if node.traits.kernel or (node.traits.product and node.traits.bilinear)):
        three = [*node.inputs[:2], *node.outputs[:1]]
        if sum(value in work.rows for value in three) == 3:
            heads |= set.intersection(*(set(work.strands.all_of(value)) for value in three))
    return heads


def _experts(work: Workload, heads: set[Strand]) -> dict[Value, int]:
    """The weights that are a few matrices side by side, and the dimension that counts those."""
    products = (node for node in work.runs if node.traits.multiplies and node.name != "conv_general_dilated")
    multiplied = {strand for node in products for strand in _strands_of_weights(work, node)} - heads
    firsts = {weight: int(weight in work.stacks) for weight in work.weights}
    return {
        weight: dim
        for weight, dim in firsts.items()
        if len(weight.shape) == dim + 3
        and 1 < weight.shape[dim] <= min(weight.shape[dim:])
        and work.strands.all_of(weight)[dim] in multiplied
    }


def _tokens(work: Workload, batch: Mapping[str, Value]) -> list[str]:
    """Tokens, like rows, go through a product with a weight untouched."""
    passing = set()
    for node in work.runs:
        if node.name == "dot_general" and sum(value in work.rows for value in node.inputs) == 1:
            passing |= set(work.strands.all_of(node.outputs[0])).difference(_strands_of_weights(work, node))
    tables = {path: value for path, value in batch.items() if len(value.shape) > 1 and value in work.rows}
    lengths = {value.shape[1] for value in tables.values() if work.strands.all_of(value)[1] in passing}
    return [path for path, value in tables.items() if value.shape[1] in lengths]
