"""Say which large values every device holds or computes whole, and why."""

from collections import Counter, defaultdict

from meshloom._base.text import size_text
from meshloom._compiler.embeddings.compact import LABEL
from meshloom._compiler.lower.collectives import Transfer
from meshloom._compiler.lower.lowering import Lowered
from meshloom._compiler.place.partition import Findings
from meshloom._graph.graph import Graph, Node, Value
from meshloom._graph.jaxprs import CALLBACKS, CPU_KEEPS_BARRIERS, CPU_SCATTERS_BFLOAT16
from meshloom._graph.lines import source_line
from meshloom._graph.placement import named
from meshloom._graph.rules import RULES
from meshloom._graph.rules.indexing import WRITE_ROWS

_LARGE_BYTES = 2**20
_TAKING = ("dynamic_slice", "gather", "slice", "split", "unstack")


def constant_notes(graph: Graph) -> list[str]:
    constants = {id(v.constant): v for node in graph.nodes for v in node.reads() if v.constant is not None}
    return [
        f"The step closes over an array of shape {value.shape}, which every device holds whole. "
        "Put it in the state to have it sharded."
        for value in constants.values()
        if value.nbytes >= _LARGE_BYTES
    ]


def strategy_notes(lowered: Lowered, found: Findings, gathers_twice: bool, platform: str) -> list[str]:
    """Where the step gives the strategy nothing to work on."""
    roles, notes = found.roles, []
    if roles.batch and not any(map(found.is_active, found.placements)):
        notes.append(f"Nothing in the step has a batch dimension on {', '.join(map(repr, roles.batch))}.")
    in_loops = (inner for node in lowered.graph.nodes for body in node.bodies for inner in body.walk())
    by_layer = gathers_twice or any(node.name == "all_gather" for node in in_loops)
    if roles.layerwise and roles.spread and not by_layer:
        notes.append("'layerwise' gathers each weight only once, since none waits long for its next use.")
    if gathers_twice and platform == "cpu" and not CPU_KEEPS_BARRIERS:
        notes.append(
            "XLA:CPU in JAX 0.10 undoes 'layerwise' for layers that are written out: it drops the order of the "
            "gathers, and so holds all the weights. Use JAX 0.12 or later, or stack the layers for a scan."
        )
    written = (value for node in lowered.graph.nodes if node.name == WRITE_ROWS for value in node.outputs)
    if platform == "cpu" and not CPU_SCATTERS_BFLOAT16 and any(str(value.dtype) == "bfloat16" for value in written):
        notes.append(
            "XLA:CPU in JAX 0.10 widens a whole bfloat16 table to write a few rows. Use JAX 0.12 or later, or keep "
            "the table in float32 and cast it in the step."
        )
    return notes


def refuse_bare_kernels(found: Findings) -> None:
    for node in found.choices:
        if node.name == "pallas_call" and any(map(found.firm_axes, node.inputs)):
            raise ValueError(
                f"The Pallas kernel at {source_line(node.source)} takes arrays that are split over the mesh, and "
                "nothing says along which dimensions it can run on tiles. Say so with meshloom.local, as in "
                'ml.local(kernel, "b t d -> b t d", split="b t")(x).'
            )


def placement_notes(lowered: Lowered, found: Findings) -> list[str]:
    unknown = {
        node.name
        for node in found.choices
        if node.name not in RULES and node.name not in CALLBACKS and any(found.placement(v).axes for v in node.inputs)
    }
    remedy = "To run a kernel on each device's tile, wrap it in meshloom.local."
    notes = [f"Run on whole arrays, having no rule: {', '.join(sorted(unknown))}. {remedy}"] if unknown else []
    notes += _indexed_layers(lowered, found)
    largest: dict[tuple[str, str], Value] = {}
    counts: Counter[tuple[str, str]] = Counter()
    for node in lowered.graph.walk():
        for tile in node.outputs:
            value, placement, user = lowered.origins.get(tile, (None, None, None))
            if value is None or placement is None or value.nbytes < _LARGE_BYTES or placement.axes or placement.partial:
                continue
            if reason := _reason(node, value, user, found):
                key = reason, source_line(user.source) if user else "the end of the step"
                largest[key] = max(largest.get(key, value), value, key=lambda each: each.nbytes)
                counts[key] += 1
    for (reason, line), value in sorted(largest.items(), key=lambda item: -item[1].nbytes):
        others = f", with {counts[reason, line] - 1} more" * (counts[reason, line] > 1)
        notes.append(f"{value.dtype}{list(value.shape)} ({size_text(value.nbytes)}{others}) at {line} is {reason}.")
    return notes


def _indexed_layers(lowered: Lowered, found: Findings) -> list[str]:
    """Stacks of weights that a model axis splits as for a pipeline, and that no scan runs along."""
    staged = {axis for node in lowered.graph.walk() for axis in node.stages}
    takers: dict[Value, list[Node]] = defaultdict(list)
    for node in (node for node in found.choices if node.name in _TAKING):
        stack = node.inputs[0]
        if len(stack.shape) > 2 and not found.is_active(stack) and not found.is_free(stack):
            takers[stack] += [node for x in node.outputs if x.shape in (stack.shape[1:], (1, *stack.shape[1:]))]
    firsts: dict[str, Node] = {}
    for stack, nodes in takers.items():
        axes = [axis for axis in named(found.placement(stack).dims[0]) if axis not in found.roles.spread | staged]
        in_turn = len(nodes) >= stack.shape[0] or any(x.constant is None for node in nodes for x in node.inputs[1:2])
        if axes and in_turn:
            firsts.setdefault("+".join(axes), nodes[0])
    return [
        f"The step has no pipeline along {axes}, since {source_line(node.source)} indexes the stack that it splits: "
        "each layer's weights leave their device. For a pipeline, run the layers by jax.lax.scan(layer, x, stack), "
        "and compute the gradients with meshloom.accumulate."
        for axes, node in firsts.items()
    ]


def _reason(node: Node, value: Value, user: Node | None, found: Findings) -> str | None:
    """None for what is as the strategy means it to be: a gathered weight, a view of one, or the rows of a table."""
    if user is not None and user.label == LABEL:
        return None
    if not isinstance(node.run, Transfer):
        if node.bodies or not found.sizes or (user and (user.manual or user.is_barrier)):
            return None
        is_repeat = user in found.views and (value not in found.free or node.name != "random_bits")
        return None if is_repeat else "computed on every device, since nothing splits it"
    if user is None:
        return "gathered whole on every device, as a result"
    if value in user.outputs:
        return "summed whole onto every device"
    takes_weights = user.bodies or user in found.views or (user.name in RULES and _meets_batch(user, found))
    if takes_weights and not found.is_active(value):
        return None
    return f"gathered whole on every device, since {user.name} needs it so"


def _meets_batch(node: Node, found: Findings) -> bool:
    return any(map(found.is_active, (*node.inputs, *node.outputs))) or bool(node.manual)
