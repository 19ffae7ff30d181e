"""Find the scans that run along a split dimension, and keep the axes on it out of their bodies."""

from meshloom._compiler.module import Module
from meshloom._compiler.place.partition import Partition
from meshloom._compiler.place.propagation import place
from meshloom._graph.graph import Graph, Node, Value, outer_reads, substitute
from meshloom._graph.jaxprs import pass_through
from meshloom._graph.lines import source_line
from meshloom._graph.placement import Axes, is_contiguous, named
from meshloom._graph.rules.pointwise import elementwise
from meshloom._graph.traits import declare

# An identity that no partial sum passes.
declare("fence", elementwise=True, identity=True)(elementwise)


def find_stages(module: Module) -> None:
    """Give stages to each scan along a split dimension, and place the program again."""

    def visit(graph: Graph) -> bool:
        nodes, changed = list[Node](), False
        for node in graph.nodes:
            if node.bodies and not node.stages and (along := _axes_along(node, module.found)):
                axes = named(along)
                if obstacle := find_obstacle(node.bodies[0], axes) or _layout_on(node.bodies[0], axes):
                    module.notes.append(
                        f"The scan at {source_line(node.source)} gathers what {'+'.join(axes)} splits, and is no "
                        f"pipeline, because of {obstacle}."
                    )
                else:
                    node.params = node.params | {"rounds": along[0]} if along != axes else node.params
                    nodes += _fence(node, axes)
                    changed = True
            for body in node.bodies:
                changed |= visit(body)
            nodes.append(node)
        graph.nodes = nodes
        return changed

    while visit(module.graph):
        place(module)


def find_obstacle(body: Graph, axes: tuple[str, ...]) -> str | None:
    """A stage with nothing to do runs on stale values, which must be harmless."""
    for node in body.nodes:
        if node.stages == axes:
            continue
        if node.has_effects or node.traits.once:
            return f"the side effect at {source_line(node.source)}"
        if node.name == "while":
            return f"the while loop at {source_line(node.source)}"
        if node.traits.edge and not node.manual.isdisjoint(axes):
            return f"the shard_map at {source_line(node.source)}"
        if obstacle := next(filter(None, (find_obstacle(inner, axes) for inner in node.bodies)), None):
            return obstacle
    return None


def _layout_on(body: Graph, axes: tuple[str, ...]) -> str | None:
    for node in body.walk():
        if any(axis in axes for each in (*node.params.get("spec", ()), node.stages) for axis in each or ()):
            return f"the layout at {source_line(node.source)}"
    return None


def _axes_along(node: Node, found: Partition) -> Axes:
    """The rounds and model axes on the first dimension of the largest stack, unless they split more in other ways."""

    def leading(stack: Value) -> Axes:
        axes = found.placement(stack).dims[0]
        own = tuple(axis for axis in axes if axis not in found.axes.spread and axis not in node.manual)
        return own if named(own) and is_contiguous(axes[1:]) else ()

    stacks = [stack for stack, _ in node.sliced() if leading(stack) and not found.is_free(stack)]
    if not stacks:
        return ()
    axes = leading(max(stacks, key=lambda stack: stack.nbytes))
    others = {v for v in outer_reads(node) if v not in stacks and not set(axes).isdisjoint(found.placement(v).axes)}
    return axes if sum(v.nbytes for v in stacks) > sum(v.nbytes for v in others) else ()


def _fence(node: Node, axes: tuple[str, ...]) -> list[Node]:
    """Each stage runs the body by itself, so all that it takes but its slices must be whole along `axes`."""
    (body,), node.stages = node.bodies, axes
    stacks = node.inputs[node.carries :]
    node.inputs = node.inputs[: node.carries]
    fenced = {value: value.like() for value in outer_reads(node) if value.constant is None and value.dtype is not None}
    substitute(Graph([], [node], []), fenced)
    node.inputs += stacks
    for inner in body.walk():
        inner.manual |= set(axes)
    manual = node.manual.union(axes)
    return [Node("fence", [old], [new], pass_through, manual=manual, source=node.source) for old, new in fenced.items()]
