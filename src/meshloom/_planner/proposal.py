"""Propose model-parallel layouts: split the strands that cover most weights for the least communication."""

from collections import defaultdict
from collections.abc import Mapping

from meshloom._graph.graph import Value
from meshloom._graph.rules.products import PRODUCTS
from meshloom._layout.patterns import matches
from meshloom._layout.slots import find_weights
from meshloom._planner.dimensions import Strand
from meshloom._planner.workload import Workload

Rule = tuple[str | None, ...]

# Shorter dimensions, such as a few classes or colour channels, are not worth a collective.
_SHORTEST = 16


def propose_layouts(work: Workload, leaves: Mapping[str, Value]) -> dict[str, Rule]:
    """Rules for the axis "model", with patterns as short as they can be."""
    chosen = _choose(work)
    specs = {}
    for path, value in leaves.items():
        split = next((dim for dim, strand in enumerate(work.strands.all_of(value)) if strand in chosen), None)
        dims = range(0 if split is None else len(value.shape))
        specs[path] = tuple("model" if dim == split else None for dim in dims)

    paths = list(leaves)
    slots = {paths[slot] for slot in find_weights(paths, [value.shape for value in leaves.values()])}
    weights = set(work.weights)
    rules: dict[str, Rule] = {}
    for path, spec in specs.items():
        if not spec or leaves[path] not in weights or any(matches(pattern, path) for pattern in rules):
            continue
        keys = path.split("/")
        for length in range(min(2, len(keys)), len(keys) + 1):
            pattern = "/".join(keys[-length:])
            if all(specs[other] == spec for other in paths if other not in slots and matches(pattern, other)):
                rules[pattern] = spec
                break
    return rules


def _choose(work: Workload) -> set[Strand]:
    """A column split followed by a row split is one strand with one sum; a vocabulary is another."""
    strands = work.strands
    matrices: dict[Strand, set[Value]] = defaultdict(set)
    for weight in work.weights:
        for strand, size in zip(strands.all_of(weight), weight.shape, strict=True):
            if size >= _SHORTEST and len(weight.shape) - (weight in work.stacks) > 1:
                matrices[strand].add(weight)

    # The batch's own dimensions arrive unsplit, and no array can be split twice on one axis.
    barred = {strand for v in work.graph.inputs if v in work.rows for strand in strands.all_of(v)}
    for value in [*work.weights, *work.rows]:
        own = strands.all_of(value)
        barred.update(strand for strand in own if own.count(strand) > 1)

    # Unless a product makes a strand or a lookup reads it, splitting it spares no work.
    worked = set()
    for node in work.runs:
        if node.name in PRODUCTS and work.meets_batch(node):
            worked.update(strands.all_of(node.outputs[0]))
        elif node.name == "gather" and work.meets_batch(node):
            worked.update(strand for strand in strands.all_of(node.inputs[0]) if node in strands.sums[strand])

    def worth(strand: Strand) -> float:
        sums = [node for node in strands.sums[strand] if work.meets_batch(node)]
        sent = sum(node.outputs[0].nbytes * work.runs[node] for node in sums)
        return sum(weight.nbytes for weight in matrices[strand]) / max(1, sent)

    chosen: set[Strand] = set()
    taken: set[Value] = set()
    for strand in sorted((s for s in matrices if s in worked and s not in barred), key=worth, reverse=True):
        if taken.isdisjoint(matrices[strand]):
            chosen.add(strand)
            taken |= matrices[strand]
    return chosen
