"""The programs that a loop has built, kept for as long as the state is held as they expect."""

import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from types import MethodType
from typing import Any

import jax
import numpy as np
from jax.extend import core

from meshloom import _cluster
from meshloom._base.digest import digest_of
from meshloom._base.signals import ctrl_c_kept
from meshloom._feeds.batches import Batch, PyTree
from meshloom._loop.builder import Builder, Draft
from meshloom._loop.steps import Steps

# A program takes megabytes, and over a hundred of the memory mappings that a process may have.
_CALLS_KEPT, _SHAPES_KEPT, _MANY_SHAPES = 16, 64, 20


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class Fixed:
    """A result that tracing alone gives."""

    value: Any


@dataclass(frozen=True, eq=False)
class Call:
    """A compiled function other than the step. As with the step, a second result gives something to wait for."""

    fn: object
    signature: object
    form: object
    """Equal for functions that one program serves."""
    steps: Steps
    result_structure: Any

    def result(self, buffers: list[jax.Array]) -> PyTree:
        tree = self.steps.unpacked(buffers, self.result_structure)[0]
        return jax.tree.map(lambda leaf: leaf.value if _is_fixed(leaf) else leaf, tree, is_leaf=_is_fixed)


class Programs:
    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._version = builder.held.version
        self._training: OrderedDict[Hashable, Steps] = OrderedDict()
        self.calls: list[Call] = []
        """The least lately used first. Not weak references, or processes could differ in what they compile."""

    def training(self, batch: Batch) -> Steps:
        self._drop_outdated()
        if batch.signature not in self._training:
            with ctrl_c_kept():
                steps = self._builder.training(batch)
            self._drop_outdated()
            if len(self._training) == _MANY_SHAPES:
                warnings.warn(
                    f"The step has been compiled for over {_MANY_SHAPES} shapes of batch, the last with "
                    f"{batch.describe()}. Pad the batches to a few shapes. Only {_SHAPES_KEPT} programs are kept.",
                    stacklevel=4,
                )
            if len(self._training) == _SHAPES_KEPT:
                self._training.popitem(last=False)
            self._training[batch.signature] = steps
        self._training.move_to_end(batch.signature)
        return self._training[batch.signature]

    def call(self, fn: object, signature: object, trace: Callable[[], Draft]) -> Call:
        """A new function object is traced, but compiled only if it computes something new, unlike under `jax.jit`."""
        self._drop_outdated()
        old = new = next((c for c in self.calls if _is_same(c.fn, fn) and c.signature == signature), None)
        if new is None:
            with _cluster.compiling():
                draft = trace()
                self._drop_outdated()
                form = draft.traced.cells, draft.arguments, draft.whole_results, _form(draft.traced.jaxpr)
                old = next((call for call in self.calls if call.form == form), None)
                steps = old.steps if old else self._builder.build(draft)
            new = Call(fn, signature, form, steps, jax.tree.structure(draft.traced.results))
        self.calls = [*(call for call in self.calls if call is not old), new][-_CALLS_KEPT:]
        if old is not None:
            # Each process may have compiled both of two functions, and now call a different one.
            old.steps.program.check_choice()
        return new

    def _drop_outdated(self) -> None:
        if self._version != self._builder.held.version:
            self._training, self.calls, self._version = OrderedDict(), [], self._builder.held.version


def _is_fixed(node: object) -> bool:
    return isinstance(node, Fixed)


def _is_same(one: object, other: object) -> bool:
    return one is other or (isinstance(one, MethodType) and one == other)


def _form(closed: Any) -> object:
    """All that decides what a jaxpr computes, in a form that `==` compares."""
    jaxpr = getattr(closed, "jaxpr", closed)
    numbers: dict[Any, int] = {}

    def atoms(variables: Any) -> list[tuple[Any, object]]:
        return [
            (v.aval, _constant(v.val) if isinstance(v, core.Literal) else numbers.setdefault(v, len(numbers)))
            for v in variables
        ]

    def parameters(eqn: Any) -> dict[str, object]:
        # The rule of a custom derivative is a new object at each trace, and is never run from here on.
        names = ["call_jaxpr"] if eqn.primitive.name in ("custom_jvp_call", "custom_vjp_call") else eqn.params
        return {name: _parameter(eqn.params[name]) for name in names}

    return (
        list(map(_constant, getattr(closed, "consts", ()))),
        atoms([*jaxpr.constvars, *jaxpr.invars]),
        [(eqn.primitive, parameters(eqn), atoms(eqn.invars), atoms(eqn.outvars)) for eqn in jaxpr.eqns],
        atoms(jaxpr.outvars),
    )


def _parameter(value: object) -> object:
    if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        return _form(value)
    return tuple(map(_parameter, value)) if type(value) is tuple else value


def _constant(value: Any) -> str:
    """The program keeps an array on the devices alive, so no other can take its identity."""
    return f"at {id(value)}" if isinstance(value, jax.Array | jax.Ref) else digest_of(np.asarray(value))
