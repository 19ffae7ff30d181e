"""Read a jaxpr into a graph. All that differs between JAX versions is here."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import core
from jax.sharding import NamedSharding, PartitionSpec

from meshloom._graph import manual
from meshloom._graph.binding import Bound
from meshloom._graph.expansions import expansion
from meshloom._graph.graph import Graph, Node, Value, prune, substitute
from meshloom._graph.levels import is_traced
from meshloom._graph.lines import source_line
from meshloom._graph.replay import replay
from meshloom._graph.traits import TRAITS, UNKNOWN
from meshloom._layout.formats import to_spec
from meshloom._layout.tiling import translate

# The step has been differentiated already, so a custom derivative is by now an ordinary call.
CALLS = frozenset(
    """
    call closed_call composite core_call custom_jvp_call custom_partitioning custom_vjp_call custom_vmap_call
    eval_jaxpr jit linear_call pjit remat_opt
    """.split()  # noqa: SIM905
)
REMATS = frozenset(["remat2", "remat", "checkpoint"])
# These change only what JAX's types say about a value.
RETYPING = frozenset(["pvary", "reshard", "stage"])


class Reader:
    """Reads for a mesh of these `axes`, or with None for one device. Calls are inlined, and dead code dropped."""

    def __init__(
        self, axes: Mapping[str, int] | None = None, platform: str | None = None, *, to_run: bool = True
    ) -> None:
        """A graph that is not `to_run` is only looked at, so each `shard_map` stays one node."""
        self._to_run = to_run
        self._axes, self._platform = axes, platform or jax.default_backend()
        self._manual: frozenset[str] = frozenset()
        self._source: tuple[Any, ...] = ()
        self._expanding = False
        self.notes: list[str] = []
        self.results: list[tuple[str, Any, list[Value]]] = []
        """The name, source and results of each of the step's own equations, in an order that no mesh changes."""

    def read(self, closed: Any) -> Graph:
        graph = self._body(closed, [], [_value(var.aval) for var in getattr(closed, "jaxpr", closed).invars])
        prune(graph)
        return graph

    def _body(self, closed: Any, outer: Sequence[Value], inputs: list[Value]) -> Graph:
        nodes: list[Node] = []
        outputs = self._inline(closed, [*outer, *inputs], nodes)
        return Graph(list(inputs), nodes, outputs)

    def _inline(self, closed: Any, arguments: Sequence[Value], nodes: list[Node]) -> list[Value]:
        jaxpr = getattr(closed, "jaxpr", closed)
        constants = map(
            _value, (var.aval for var in jaxpr.constvars), map(self._constant, getattr(closed, "consts", ()))
        )
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

        def find(atom: Any) -> Value:
            return _value(atom.aval, self._constant(atom.val)) if isinstance(atom, core.Literal) else values[atom]

        for eqn in jaxpr.eqns:
            outer = self._source
            self._source = outer if self._expanding else (eqn.source_info, *outer)
            results = self._equation(eqn, [find(atom) for atom in eqn.invars], nodes)
            values.update(zip(eqn.outvars, results, strict=True))
            if not self._expanding and not self._manual:
                self.results.append((eqn.primitive.name, self._source, list(results)))
            self._source = outer
        return [find(atom) for atom in jaxpr.outvars]

    def _constant(self, constant: Any) -> Any:
        """One device cannot use an array where it lies on a mesh."""
        is_concrete = isinstance(constant, jax.Array) and not is_traced(constant)
        if self._axes is None and self._to_run and is_concrete and len(constant.sharding.device_set) > 1:
            return jax.device_get(constant)
        return constant

    def _equation(self, eqn: Any, inputs: list[Value], nodes: list[Node]) -> list[Value]:
        name, params = eqn.primitive.name, eqn.params
        if name in RETYPING:
            return inputs
        if name in REMATS:
            return self._inline(params["jaxpr"], self._behind_barrier(eqn, inputs, nodes), nodes)
        if name in CALLS:
            called = next(
                params[key] for key in ("jaxpr", "call_jaxpr", "call", "callee", "fwd_jaxpr") if key in params
            )
            return self._inline(called, inputs, nodes)
        if name == "cond" and (platforms := params.get("branches_platforms")):
            names = {self._platform, *(("cuda", "rocm") if self._platform == "gpu" else ())}
            branch = next(i for i, listed in enumerate(platforms) if listed is None or names.intersection(listed))
            return self._inline(params["branches"][branch], inputs[1:], nodes)
        if name == "shard_map" and self._to_run:
            return self._shard_map(eqn, inputs, nodes)
        if name == "sharding_constraint":
            return [self._constraint(params["sharding"], inputs[0], nodes)]
        if name == "device_put":
            return [self._transfer(*pair, nodes) for pair in zip(params["devices"], inputs, strict=True)]
        if expanded := expansion(name, params):
            return self._expand(partial(expanded, params), inputs, nodes)

        node = self._node(name, inputs, [_value(var.aval) for var in eqn.outvars], params=params)
        if name in ("scan", "while", "cond"):
            self._read_bodies(node)
        elif name in manual.PLAIN_COLLECTIVES:
            node.run = lambda x: [manual.PLAIN_COLLECTIVES[name](params, x)]
        else:
            # A sharding among the parameters speaks of whole arrays, and the node will run on tiles.
            node.params = {key: None if key in ("sharding", "out_sharding") else x for key, x in params.items()}
            if name == "pure_callback":
                node.params["vmap_method"] = params["vmap_method"] or "sequential"
            node.run = Bound(eqn.primitive, node.params, eqn)
        node.has_effects = bool(eqn.effects) and any(
            type(effect).__name__ != "NamedAxisEffect" for effect in eqn.effects
        )
        nodes.append(node)
        return node.outputs

    def _node(self, name: str, inputs: list[Value], outputs: list[Value], **fields: Any) -> Node:
        return Node(name, inputs, outputs, manual=self._manual, source=self._source, **fields)

    def _read_bodies(self, node: Node) -> None:
        params, inputs = node.params, node.inputs
        if node.name == "scan":
            constants, node.carries = _scan_counts(params)
            inner = [_value(aval) for aval in params["jaxpr"].in_avals[constants:]]
            node.inputs, node.bodies = inputs[constants:], [self._body(params["jaxpr"], inputs[:constants], inner)]
        elif node.name == "while":
            tests, steps = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
            inner = [value.like() for value in node.outputs]
            node.inputs, node.carries = inputs[steps:], len(inner)
            node.bodies = [
                self._body(params["cond_jaxpr"], inputs[:tests], inner),
                self._body(params["body_jaxpr"], inputs[tests:steps], inner),
            ]
        else:
            node.inputs, node.bodies = inputs[:1], [self._body(branch, inputs[1:], []) for branch in params["branches"]]

    def _expand(self, fn: Callable[..., Any], inputs: list[Value], nodes: list[Node]) -> list[Value]:
        """Read what `fn` traces to, as part of the current equation."""
        traced = jax.make_jaxpr(fn)(*(jax.ShapeDtypeStruct(value.shape, value.dtype) for value in inputs))
        outer, self._expanding = self._expanding, True
        results = self._inline(traced, inputs, nodes)
        self._expanding = outer
        return results

    def _behind_barrier(self, eqn: Any, inputs: list[Value], nodes: list[Node]) -> list[Value]:
        """Without a barrier XLA would merge a recomputation with the forward pass, and keep its results."""
        wanted = eqn.params["prevent_cse"]
        flags = wanted if isinstance(wanted, tuple) else [wanted] * len(inputs)
        held = {
            value: value.like() for value, flag in zip(inputs, flags, strict=True) if flag and value.dtype is not None
        }
        if not eqn.params["differentiated"] or not held:
            return inputs
        nodes.append(self._node("remat_barrier", list(held), list(held.values()), run=barrier))
        return [held.get(value, value) for value in inputs]

    def _constraint(self, sharding: Any, value: Value, nodes: list[Node]) -> Value:
        """The node's `spec` has the axes of each dimension, or None for one that is left open."""
        if self._axes is None or not value.shape:
            return value
        node, spec = self._node("sharding_constraint", [value], [value.like()], run=pass_through), None
        if isinstance(sharding, NamedSharding):
            spec = translate(to_spec(sharding.spec, len(value.shape)), sharding.mesh.shape, self._axes)
        elif sharding.is_fully_replicated:
            spec = ((),) * len(value.shape)
        if spec is None:
            self.notes.append(
                f"The layout at {source_line(self._source)} follows no axes of the mesh, so it has no effect."
            )
            return value
        left_open = [dim for dim, x in enumerate(getattr(sharding, "spec", ())) if x is PartitionSpec.UNCONSTRAINED]
        node.params = {"spec": tuple(None if dim in left_open else axes for dim, axes in enumerate(spec))}
        nodes.append(node)
        return node.outputs[0]

    def _transfer(self, target: Any, value: Value, nodes: list[Node]) -> Value:
        """A program has one set of devices, so what is left of a `device_put` is a layout and a kind of memory."""
        if isinstance(target, NamedSharding):
            value = self._constraint(target, value, nodes)
        if "host" in (getattr(target, "memory_kind", None) or ""):
            target = jax.memory.Space.Host
        elif isinstance(target, jax.sharding.Sharding):
            target = jax.memory.Space.Device
        if not isinstance(target, jax.memory.Space):
            return value
        nodes.append(self._node("device_put", [value], [value.like()], run=partial(_in_memory, target)))
        return nodes[-1].outputs[0]

    def _shard_map(self, eqn: Any, inputs: list[Value], nodes: list[Node]) -> list[Value]:
        params, results = eqn.params, [_value(var.aval) for var in eqn.outvars]
        axes, body = manual.manual_axes(params), params["jaxpr"]
        tiles = [_value(var.aval) for var in getattr(body, "jaxpr", body).invars]
        taken = [manual.manual_spec(*pair, axes) for pair in zip(params["in_specs"], inputs, strict=True)]
        given = [manual.manual_spec(*pair, axes) for pair in zip(params["out_specs"], results, strict=True)]
        if self._axes is None or any(self._axes.get(axis) != size for axis, size in axes.items()):
            line = source_line(self._source)
            self.notes.append(f"The shard_map at {line} is not on the axes of the mesh, so it runs as a vmap.")
            graph = Reader(None, self._platform).read(body)
            try:
                return self._expand(manual.as_vmap(lambda *xs: replay(graph, xs), axes, taken, given), inputs, nodes)
            except (NotImplementedError, AssertionError, ValueError) as error:
                raise ValueError(
                    f"The shard_map at {line} has to run as a vmap, on one device or on a mesh without its axes "
                    f"{axes}, and JAX cannot vmap it: {error}. Run it on a mesh with those axes, without check."
                ) from error

        outer, self._manual = self._manual, self._manual | set(axes)
        for value, tile, spec in zip(inputs, tiles, taken, strict=True):
            nodes.append(self._node("enter_manual", [value], [tile], run=pass_through, params={"spec": spec}))
        inner: list[Node] = []
        ends, later = self._inline(body, tiles, inner), set()
        leaving = []
        for end, result, spec, sums in zip(ends, results, given, manual.last_sums(inner, ends), strict=True):
            summed = sums[0].params["axes"] if sums else ()
            if not all(axis in axes and not any(axis in names for names in spec) for axis in summed):
                summed, sums = (), []
            later.update(sums)
            fields = {"run": pass_through, "params": {"spec": spec, "summed": tuple(summed)}}
            leaving.append(self._node("leave_manual", [end], [result], **fields))
        nodes += [replace(node, name="copy", run=pass_through) if node in later else node for node in inner] + leaving
        self._manual = outer
        return results


def traced(fn: Callable[..., Any], operands: Sequence[Value], at: Node, reader: Reader | None = None) -> Graph:
    """The nodes that compute `fn` of these values, to stand where the node `at` is."""
    with jax.enable_x64() if any(value.dtype.itemsize > 4 for value in operands) else nullcontext():
        jaxpr = jax.make_jaxpr(fn)(*(jax.ShapeDtypeStruct(value.shape, value.dtype) for value in operands))
    graph = (reader or Reader()).read(jaxpr)
    substitute(graph, dict(zip(graph.inputs, operands, strict=True)))
    for node in graph.walk():
        node.manual, node.source = node.manual | at.manual, at.source
    return graph


def calls_host(graph: Graph) -> bool:
    """Whether the program calls back into Python, where it may raise part-way through."""

    def inside(params: Mapping[str, Any]) -> bool:
        equations = (eqn for jaxpr in core.jaxprs_in_params(params) for eqn in getattr(jaxpr, "jaxpr", jaxpr).eqns)
        return any(TRAITS.get(eqn.primitive.name, UNKNOWN).calls_host or inside(eqn.params) for eqn in equations)

    def calls(node: Node) -> bool:
        if node.traits.kernel:
            return node.params["kernel"].calls_host
        return node.traits.calls_host or (not node.bodies and not node.traits.is_view and inside(node.params))

    return any(map(calls, graph.walk()))


def _value(aval: Any, constant: Any = None) -> Value:
    if isinstance(constant, np.ndarray) and not jax.typeof(constant).sharding.mesh.empty:
        # A literal remembers the mesh that it was traced under.
        constant = np.asarray(constant)
    if isinstance(aval, jax.core.ShapedArray):
        return Value(tuple(aval.shape), aval.dtype, constant)
    return Value((), None, constant)


def _scan_counts(params: dict[str, Any]) -> tuple[int, int]:
    if "num_carry" in params:
        return params["num_consts"], params["num_carry"]
    constants, carries, _ = params["ft_in"].unpack()
    return len(constants), len(carries)


def barrier(*arrays: Any) -> Sequence[Any]:
    return lax.optimization_barrier(arrays)


def pass_through(array: Any) -> list[Any]:
    return [array]


def _in_memory(space: Any, array: Any) -> list[Any]:
    return [jax.device_put(array, space)]
