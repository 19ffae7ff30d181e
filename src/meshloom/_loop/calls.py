"""Trace the functions other than the step that run on a loop's state: those of evaluate, apply and update."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax

from meshloom._checkpoint.io.opaque import REGISTER, hidden_values
from meshloom._compiler.module import Port
from meshloom._feeds.batches import Batch, PyTree
from meshloom._feeds.foreign import as_plain
from meshloom._feeds.outfeed import RowFunction, Valid, on_batch
from meshloom._graph.levels import is_traced
from meshloom._layout.cores import is_placed_on
from meshloom._layout.formats import Format, Placed, format_of, is_key, spans_hosts
from meshloom._loop.builder import Builder, Draft, as_arrays
from meshloom._loop.changes import write_update
from meshloom._loop.programs import Fixed
from meshloom._state.outline import Outline, is_variable, take_arrays
from meshloom._state.scope import Scope
from meshloom._state.variable import Variable


@dataclass(frozen=True)
class Arguments:
    """Arrays and numbers are inputs of the program. The rest is built into it."""

    inputs: Batch
    outline: Outline

    @classmethod
    def of(cls, args: tuple[Any, ...]) -> "Arguments":
        arrays, outline = take_arrays(as_plain(args, is_variable))
        inputs = Batch.of(arrays)
        inputs.refuse_texts()
        return cls(inputs, outline)

    @property
    def signature(self) -> object:
        """Equal for arguments that trace alike. An object that may have been edited since equals nothing."""
        is_stable = all(isinstance(leaf, str | Variable) for leaf in self.outline.fixed.values())
        return (self.inputs.signature, self.outline) if is_stable else object()


Kind = Callable[[Builder, Callable[..., PyTree], Arguments], Draft]


def evaluation(builder: Builder, fn: RowFunction, inputs: Batch, valid: Valid, summed: bool) -> Draft:
    """For a batch and a mask that are `Placed`, or split by rows."""

    def body(scope: Scope, inputs: tuple[PyTree, jax.Array], floats_vary: bool) -> Any:
        return on_batch(lambda *pair: as_arrays(fn(builder.held.read(scope), *pair)), *inputs, valid, summed), True

    formats = inputs.formats(builder.strategy.mesh, builder.strategy.batch_axes, None)
    return Draft(builder.trace(body, inputs), builder.batch_ports(inputs, formats))


def application(builder: Builder, fn: Callable[..., Any], arguments: Arguments) -> Draft:
    def body(scope: Scope, arrays: list[jax.Array], floats_vary: bool) -> Any:
        with builder.held.guarding_constants("The function"):
            results = fn(builder.held.read(scope), *arguments.outline.fill(arrays))
        return jax.tree.map(_result, results, is_leaf=is_variable), True

    ports = [_by_rows(builder, *pair) for pair in enumerate(arguments.inputs.leaves)]
    # Every process must be able to read the results.
    return Draft(builder.trace(body, arguments.inputs), ports, whole_results=spans_hosts(builder.held.mesh))


def update(builder: Builder, fn: Callable[..., PyTree], arguments: Arguments) -> Draft:
    """Its results are the constants to replace."""

    def body(scope: Scope, arrays: list[jax.Array], floats_vary: bool) -> Any:
        with builder.held.guarding_constants("The update"):
            state = fn(builder.held.read(scope), *arguments.outline.fill(arrays))
        return Fixed(write_update(builder.held, scope, state, floats_vary=floats_vary)), True

    # An argument with the shape of a leaf is most likely bound for it.
    like = {storage.format.shape: storage for storage in builder.held.storage.values() if storage.format.shape}
    ports = []
    for number, leaf in enumerate(arguments.inputs.leaves):
        port = _by_rows(builder, number, leaf)
        if (storage := like.get(leaf.shape)) and not isinstance(leaf, Placed) and not is_key(leaf.dtype):
            port = Port(
                Format(leaf.shape, leaf.dtype, storage.format.mesh, storage.format.spec), port.leaf, storage.stored
            )
        ports.append(port)
    return Draft(builder.trace(body, arguments.inputs), ports)


def _by_rows(builder: Builder, number: int, leaf: Any) -> Port:
    mesh = builder.held.mesh
    format = Format.whole(leaf.shape, leaf.dtype, mesh)
    if is_placed_on(leaf, mesh):
        format = format_of(leaf)
    elif leaf.shape and all(leaf.shape) and not is_key(leaf.dtype):
        format = Format(leaf.shape, leaf.dtype, mesh, (builder.strategy.batch_axes, *format.spec[1:]))
    return Port(format, f"argument {number}", is_batch=True)


def _result(leaf: Any) -> jax.Array | Fixed:
    leaf = leaf.value if isinstance(leaf, Variable) else leaf
    if isinstance(leaf, jax.Array):
        return leaf
    if any(map(is_traced, hidden_values(leaf).values())):
        raise ValueError(f"The function returns arrays inside a {type(leaf).__name__}, which is no pytree. {REGISTER}")
    return Fixed(leaf)
