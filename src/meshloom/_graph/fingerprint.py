"""Digests of a program that are equal in every process which computes the same: nothing in them is an address."""

import dataclasses
import enum
import inspect
import re
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import xxhash
from jax.extend import core

from meshloom._base.digest import digest_of
from meshloom._graph.graph import Graph, Node, Value
from meshloom._graph.traits import TRAITS, UNKNOWN
from meshloom._layout.formats import to_bits

_PLAIN = (bool, int, float, complex, str, bytes, type(None), type, enum.Enum, np.dtype)


def fingerprint(graph: Graph) -> str:
    """Of its operations, their wiring, parameters and constants, and the programs nested in them."""
    return _digest([digest for _, digest in operation_digests(graph)])


def operation_digests(graph: Graph) -> list[tuple[Node | None, str]]:
    """One for each node, in order, and a last one for the graph's inputs and outputs."""
    numbers: dict[Value, int] = {}
    constants: dict[int, object] = {}

    def named(values: list[Value]) -> list[object]:
        for value in values:
            if value.constant is not None and id(value.constant) not in constants:
                constants[id(value.constant)] = _form(value.constant)
        return [
            (v.shape, str(v.dtype), constants.get(id(v.constant)) or numbers.setdefault(v, len(numbers)))
            for v in values
        ]

    def of(node: Node) -> str:
        # The programs among the parameters of a loop or a branch are its bodies.
        params = {"length": node.params.get("length"), "reverse": node.params.get("reverse")}
        bodies = [(named(body.inputs), named(body.outputs)) for body in node.bodies]
        own = params if node.bodies else _parameters(node.name, node.params)
        return _digest([node.name, own, named(node.inputs), bodies, named(node.outputs)])

    inputs = named(graph.inputs)
    digests: list[tuple[Node | None, str]] = [(node, of(node)) for node in graph.walk()]
    return [*digests, (None, _digest([inputs, named(graph.outputs)]))]


def _digest(form: object) -> str:
    return xxhash.xxh3_64_hexdigest(repr(form).encode())


def _parameters(name: str, params: Mapping[str, Any]) -> object:
    """What a callback does, such as print its rank, is the business of each process."""
    return None if TRAITS.get(name, UNKNOWN).calls_host else _form(params)


def _form(value: Any) -> object:
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        is_known = not isinstance(value, jax.core.Tracer) and (
            not isinstance(value, jax.Array) or value.is_fully_addressable or value.is_fully_replicated
        )
        return value.shape, str(value.dtype), digest_of(to_bits(value)) if is_known else None
    if isinstance(value, _PLAIN):
        return repr(value)
    if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        return _jaxpr(value)
    if isinstance(value, tuple | list):
        return list(map(_form, value))
    if isinstance(value, Mapping):
        return sorted((str(key), repr(_form(item))) for key, item in value.items())
    if isinstance(value, set | frozenset):
        return sorted(repr(_form(item)) for item in value)
    if dataclasses.is_dataclass(value):
        fields = (getattr(value, field.name, None) for field in dataclasses.fields(value))
        return type(value).__name__, *map(_form, fields)
    if callable(value):
        # A kernel's function keeps what it traced to.
        traced = getattr(inspect.unwrap(value), "jaxpr", None)
        return getattr(value, "__qualname__", type(value).__name__) if traced is None else _form(traced)
    # The order of a set's strings differs between processes.
    text = re.sub(r"0x[0-9a-f]+", "", repr(value))
    return re.sub(r"\{([^{}]*)\}", lambda match: repr(sorted(re.split(", ?", match[1]))), text)


def _jaxpr(closed: Any) -> str:
    jaxpr = getattr(closed, "jaxpr", closed)
    numbers: dict[Any, int] = {}

    def named(atoms: Any) -> list[object]:
        return [
            (
                getattr(atom.aval, "shape", None),
                str(getattr(atom.aval, "dtype", None)),
                _form(atom.val) if isinstance(atom, core.Literal) else numbers.setdefault(atom, len(numbers)),
            )
            for atom in atoms
        ]

    inputs = _form(list(getattr(closed, "consts", ()))), named([*jaxpr.constvars, *jaxpr.invars])
    equations = [
        (eqn.primitive.name, _parameters(eqn.primitive.name, eqn.params), named(eqn.invars), named(eqn.outvars))
        for eqn in jaxpr.eqns
    ]
    return _digest([inputs, equations, named(jaxpr.outvars)])
