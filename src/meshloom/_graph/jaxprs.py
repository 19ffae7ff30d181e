"""Read a jaxpr into a graph. All that differs between JAX versions is here."""

import hashlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import core, source_info_util

from meshloom._graph.graph import Graph, Node, Value, prune
from meshloom._layout.formats import is_key

# The step has been differentiated already, so a custom derivative is by now an ordinary call.
_CALLS = {
    "jit",
    "pjit",
    "closed_call",
    "eval_jaxpr",
    "core_call",
    "custom_jvp_call",
    "custom_vjp_call",
    "custom_vmap_call",
}
# `vmap` over a named axis, as in `replicate`, leaves these behind with plain dimensions for axes.
_REDUCTIONS = {"psum": lax.reduce_sum, "pmax": lax.reduce_max, "pmin": lax.reduce_min}
_REMATS = {"remat2", "remat", "checkpoint"}


def read(closed: Any) -> Graph:
    """A closed jaxpr as a graph, with calls inlined and dead code dropped."""
    graph = _body(closed, [], [_value(aval) for aval in closed.in_avals])
    prune(graph)
    return graph


def calls_host(closed: Any) -> bool:
    """Whether the program calls back into Python, where it may raise part-way through."""
    return any(
        "callback" in eqn.primitive.name or any(map(calls_host, core.jaxprs_in_params(eqn.params)))
        for eqn in getattr(closed, "jaxpr", closed).eqns
    )


def fingerprint(graph: Graph) -> str:
    """A digest of the operations, their shapes and their constants."""
    digest = hashlib.sha256()
    for node in graph.walk():
        digest.update(repr((node.name, [(value.shape, str(value.dtype)) for value in node.outputs])).encode())
        for value in node.inputs:
            if (
                value.constant is not None
                and value.dtype is not None
                and getattr(value.constant, "is_fully_addressable", True)
            ):
                bits = jax.random.key_data(value.constant) if is_key(value.dtype) else value.constant
                digest.update(np.asarray(bits).tobytes())
    return digest.hexdigest()[:16]


def _value(aval: Any, constant: Any = None) -> Value:
    if isinstance(aval, jax.core.ShapedArray):
        return Value(tuple(aval.shape), aval.dtype, constant)
    return Value((), None, constant)


def _body(closed: Any, outer: Sequence[Value], inputs: list[Value]) -> Graph:
    nodes: list[Node] = []
    outputs = _inline(closed, [*outer, *inputs], nodes)
    return Graph(list(inputs), nodes, outputs)


def _inline(closed: Any, arguments: Sequence[Value], nodes: list[Node]) -> list[Value]:
    jaxpr = getattr(closed, "jaxpr", closed)
    constants = [
        _value(var.aval, constant) for var, constant in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True)
    ]
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

    def find(atom: Any) -> Value:
        return _value(atom.aval, atom.val) if isinstance(atom, core.Literal) else values[atom]

    for eqn in jaxpr.eqns:
        values.update(zip(eqn.outvars, _equation(eqn, [find(atom) for atom in eqn.invars], nodes), strict=True))
    return [find(atom) for atom in jaxpr.outvars]


def _equation(eqn: Any, inputs: list[Value], nodes: list[Node]) -> list[Value]:
    name, params = eqn.primitive.name, eqn.params
    if name in _REMATS:
        return _inline(params["jaxpr"], _behind_barrier(params, inputs, nodes), nodes)
    if name in _CALLS:
        return _inline(next(params[key] for key in ("jaxpr", "call_jaxpr", "call") if key in params), inputs, nodes)

    node = Node(name, inputs, [_value(var.aval) for var in eqn.outvars], params=params)
    if name in _REDUCTIONS and len(inputs) == 1 and all(isinstance(axis, int) for axis in params["axes"]):
        node.name, node.run = f"reduce_{name[1:]}", lambda x: [_REDUCTIONS[name](x, params["axes"])]
    elif name == "scan":
        constants, node.carries = _scan_counts(params)
        inner = [_value(aval) for aval in params["jaxpr"].in_avals[constants:]]
        node.inputs, node.bodies = inputs[constants:], [_body(params["jaxpr"], inputs[:constants], inner)]
    elif name == "while" and not params["cond_jaxpr"].out_avals[0].shape:
        tests, steps = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        inner = [value.like() for value in node.outputs]
        node.inputs, node.carries = inputs[steps:], len(inner)
        node.bodies = [
            _body(params["cond_jaxpr"], inputs[:tests], inner),
            _body(params["body_jaxpr"], inputs[tests:steps], inner),
        ]
    elif name == "cond" and not params.get("branches_platforms"):
        node.inputs, node.bodies = (
            inputs[:1],
            [_body(branch, inputs[1:], []) for branch in params["branches"]],
        )
    else:
        node.run = _binder(eqn)
    node.has_effects = bool(eqn.effects)
    nodes.append(node)
    return node.outputs


def _scan_counts(params: dict[str, Any]) -> tuple[int, int]:
    if "num_carry" in params:
        return params["num_consts"], params["num_carry"]
    constants, carries, _ = params["ft_in"].unpack()
    return len(constants), len(carries)


def _behind_barrier(params: dict[str, Any], inputs: list[Value], nodes: list[Node]) -> list[Value]:
    """Without a barrier XLA would merge a recomputation with the forward pass, and keep its results."""
    wanted = params["prevent_cse"]
    flags = wanted if isinstance(wanted, tuple) else [wanted] * len(inputs)
    held = {value: value.like() for value, flag in zip(inputs, flags, strict=True) if flag and value.dtype is not None}
    if not params["differentiated"] or not held:
        return inputs
    nodes.append(Node("remat_barrier", list(held), list(held.values()), lambda *xs: lax.optimization_barrier(xs)))
    return [held.get(value, value) for value in inputs]


def _binder(eqn: Any) -> Any:
    def bind(*arguments: Any, **changes: Any) -> Sequence[Any]:
        params = eqn.primitive.get_bind_params({**eqn.params, **changes})
        names = source_info_util.current_name_stack() + eqn.source_info.name_stack
        with source_info_util.user_context(eqn.source_info.traceback, name_stack=names), eqn.ctx.manager:
            results = eqn.primitive.bind(*arguments, **params)
        return results if eqn.primitive.multiple_results else [results]

    return bind
