"""The notes that `explain()` shows."""

from collections import Counter, defaultdict

from meshloom._base.text import size_text
from meshloom._compiler.embeddings.compact import LABEL
from meshloom._compiler.module import Module
from meshloom._compiler.place.partition import Partition
from meshloom._graph.graph import Node, Value
from meshloom._graph.lines import source_line
from meshloom._graph.placement import named

_LARGE_BYTES = 2**20


def note_constants(module: Module) -> None:
    """Begin with the step, its calls inlined and its dead code dropped, and note any large constant."""
    constants = {id(v.constant): v for node in module.graph.nodes for v in node.reads() if v.constant is not None}
    module.notes += [
        f"The step closes over an array of shape {value.shape}, which every device holds whole. "
        "Put it in the state to have it sharded."
        for value in constants.values()
        if value.shape and value.nbytes >= _LARGE_BYTES
    ]


def note_placements(module: Module) -> None:
    """Say which large values every device holds or computes whole, and why."""
    found, unknown = module.found, set[str]()
    for node in (node for node in found.splits if node.traits.rule is None and not node.traits.calls_host):
        if node.name == "pallas_call" and any(map(found.work_axes, node.inputs)):
            raise ValueError(
                f"The Pallas kernel at {source_line(node.source)} takes arrays that are split over the mesh, and "
                "nothing says along which dimensions it can run on tiles. Say so with meshloom.local, as in "
                'ml.local(kernel, "b t d -> b t d", split="b t")(x).'
            )
        if any(found.placement(value).axes for value in node.inputs):
            unknown.add(node.name)
    if unknown:
        remedy = "To run a kernel on each device's tile, wrap it in meshloom.local."
        module.notes.append(f"Run on whole arrays, having no rule: {', '.join(sorted(unknown))}. {remedy}")
    module.notes += [*_indexed_layers(module), *_whole_values(module)]
    # Environments in the state, say, split the products though they are no part of the batch.
    products = (split.results[0].axes for node, split in found.splits.items() if node.traits.multiplies)
    if (batch := found.axes.batch) and not found.batches and not any(set(batch) & set(axes) for axes in products):
        module.notes.append(f"Nothing in the step has a batch dimension on {', '.join(map(repr, batch))}.")


def _whole_values(module: Module) -> list[str]:
    notes = []
    largest: dict[tuple[str, str], Value] = {}
    counts: Counter[tuple[str, str]] = Counter()
    for node in module.graph.walk():
        for tile in (x for x in node.outputs if x in module.origins and not any(x.placement.dims) and x.shape):
            value, user = module.origins[tile]
            is_whole = value.nbytes >= _LARGE_BYTES and not tile.placement.partial
            if reason := is_whole and _reason(node, value, user, module.found):
                key = reason, source_line(user.source) if user else "the end of the step"
                largest[key] = max(largest.get(key, value), value, key=lambda each: each.nbytes)
                counts[key] += 1
    for (reason, line), value in sorted(largest.items(), key=lambda item: -item[1].nbytes):
        others = f", with {counts[reason, line] - 1} more" * (counts[reason, line] > 1)
        notes.append(f"{value.dtype}{list(value.shape)} ({size_text(value.nbytes)}{others}) at {line} is {reason}.")
    return notes


def _indexed_layers(module: Module) -> list[str]:
    """Stacks of weights that a model axis splits as for a pipeline, and that no scan runs along."""
    found, staged = module.found, {axis for node in module.graph.walk() for axis in node.stages}
    takers: dict[Value, list[Node]] = defaultdict(list)
    for node in (node for node in found.splits if node.traits.takes):
        stack = node.inputs[0]
        if len(stack.shape) > 2 and not found.is_active(stack) and not found.is_free(stack):
            takers[stack] += [node for x in node.outputs if x.shape in (stack.shape[1:], (1, *stack.shape[1:]))]
    firsts: dict[str, Node] = {}
    for stack, nodes in takers.items():
        axes = [axis for axis in named(found.placement(stack).dims[0]) if axis not in found.axes.spread | staged]
        in_turn = len(nodes) >= stack.shape[0] or any(x.constant is None for node in nodes for x in node.inputs[1:2])
        if axes and in_turn:
            firsts.setdefault("+".join(axes), nodes[0])
    return [
        f"The step has no pipeline along {axes}, since {source_line(node.source)} indexes the stack that it splits: "
        "each layer's weights leave their device. For a pipeline, run the layers by jax.lax.scan(layer, x, stack), "
        "and compute the gradients with meshloom.accumulate."
        for axes, node in firsts.items()
    ]


def _reason(node: Node, value: Value, user: Node | None, found: Partition) -> str | None:
    """None for what is as the strategy means it to be: a gathered weight, a view of one, or the rows of a table."""
    if user is not None and user.label == LABEL:
        return None
    if not node.moves:
        if node.bodies or not found.sizes or (user and (user.manual or user.traits.barrier)):
            return None
        is_repeat = user in found.views and not (found.of(value).is_free and node.traits.draws)
        return None if is_repeat else "computed on every device, since nothing splits it"
    if user is None:
        return "gathered whole on every device, as a result"
    if value in user.outputs:
        return "summed whole onto every device"
    takes_weights = user.bodies or user in found.views or (user.traits.rule and _meets_batch(user, found))
    if takes_weights and not found.is_active(value):
        return None
    return f"gathered whole on every device, since {user.name} needs it so"


def _meets_batch(node: Node, found: Partition) -> bool:
    return any(map(found.is_active, (*node.inputs, *node.outputs))) or bool(node.manual)
