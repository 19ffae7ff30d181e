"""Trace a step on a loop's state, and build its programs. The planner uses this too, with no loop."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import jax
import jax.numpy as jnp

from meshloom import _cluster
from meshloom._base.paths import WHOLE_STATE
from meshloom._compiler.module import Port
from meshloom._compiler.strategy import Strategy
from meshloom._feeds.batches import Batch
from meshloom._graph.jaxprs import Reader
from meshloom._graph.unchanged import find_unchanged
from meshloom._layout.formats import Format
from meshloom._layout.mesh import trace_on
from meshloom._loop.changes import NumbersChange, write_step
from meshloom._loop.held import HeldState
from meshloom._loop.interleaving import interleaved
from meshloom._loop.sources import read_state
from meshloom._loop.steps import Steps
from meshloom._ops.microbatches.accumulate import Override, overriding
from meshloom._state.cell import Cell
from meshloom._state.examples import Arrangement
from meshloom._state.fitting import axes_of_batch, fitted
from meshloom._state.outline import is_variable
from meshloom._state.program import Program
from meshloom._state.scope import Scope, Traced, current_scope, forget_inner_traces, trace
from meshloom._state.variable import Variable

Body = Callable[[Scope, Any, bool], Any]
"""A function to trace, of the scope, the inputs, and whether a float that it changes may become an array."""


@dataclass(frozen=True)
class Draft:
    """A traced function, and where its arguments lie."""

    traced: Traced
    arguments: list[Port]
    whole_results: bool = True


class Builder:
    def __init__(self, step: Callable[..., tuple[Any, Any]], state: Any, strategy: Strategy) -> None:
        self._step = step
        self.override = Override(strategy.microbatches)
        with _cluster.compiling():
            given = trace_on(strategy.mesh, lambda: read_state(state))
            self.strategy = strategy.for_state(given.paths)
            self.held = HeldState(given, self.strategy)

    def batch_formats(self, batch: Batch) -> list[Format]:
        batch.refuse_texts()
        return batch.formats(self.strategy.mesh, self.strategy.batch_axes, self.strategy.batch_layouts)

    def arrangement(self, batch: Batch) -> Arrangement:
        return batch.arrangement(self.batch_formats(batch), self.strategy.batch_axes)

    def batch_ports(self, batch: Batch, formats: list[Format]) -> list[Port]:
        paths = (f"batch/{path}".rstrip("/") for path in batch.paths)
        return [Port(format, path, is_batch=True) for path, format in zip(paths, formats, strict=True)]

    def training(self, batch: Batch) -> Steps:
        """The step. Building it may change how the state is held, which outdates earlier programs."""
        ports = self.batch_ports(batch, self.batch_formats(batch))
        with _cluster.compiling():
            traced = self.trace_step(batch)
            if self.strategy.frozen == "gathered":
                self.held.keep_gathered(find_unchanged(Reader(to_run=False).read(traced.jaxpr)))
            build = partial(self.build, Draft(traced, ports))
            steps = interleaved(self.held, self.strategy, build, lambda steps: steps.program.step)
        written = (steps.program.cells[i] for i in steps.program.written)
        self.held.writes_outside |= any(cell not in self.held.storage for cell in written)
        return steps

    def trace_step(self, batch: Batch) -> Traced:
        def body(scope: Scope, inputs: Any, floats_vary: bool) -> Any:
            state = self.held.read(scope)
            arguments = () if inputs is None and _takes_one(self._step) else (inputs,)
            with self.held.guarding_constants("The step"):
                result = self._step(state, *arguments)
            if not isinstance(result, tuple | list) or len(result) != 2:
                raise ValueError(
                    "The step must return a pair, (state, metrics). With no metrics, return (state, None)."
                )
            metrics = as_arrays(result[1])
            write_step(self.held, scope, result[0])
            # The extra result gives `run` something to wait for when the step has no metrics.
            return metrics, True

        return self.trace(body, batch)

    def trace(self, body: Body, batch: Batch, *, floats_vary: bool = True) -> Traced:
        """Traces again whenever a Python number in the state turns out to be needed as an array, or as a number."""
        try:
            return self._trace(lambda inputs: body(cast(Scope, current_scope()), inputs, floats_vary), batch)
        except NumbersChange as change:
            self.held.make_arrays(change.dtypes, by_step=change.by_step)
        except AttributeError as error:
            # The step may treat a Python number as an array, which under `jax.jit` it would be.
            numbers = self.held.constants_that_are(error.obj)
            if not numbers:
                raise
            self.held.make_arrays(numbers, by_step=True)
        except (TypeError, ValueError):
            # A number that the user has changed may steer Python code, as a dropout rate does.
            if not floats_vary or not self.held.make_settings_constant():
                raise
            floats_vary = False
        return self.trace(body, batch, floats_vary=floats_vary)

    def _trace(self, body: Callable[[Any], Any], batch: Batch) -> Traced:
        def attempt() -> Traced:
            forget_inner_traces()
            return trace(body, list(self.held.storage), [batch.abstract()])

        with overriding(self.override):
            return trace_on(self.strategy.mesh, attempt, self.strategy.batch_axes)

    def state_ports(self, cells: Sequence[Cell]) -> list[Port]:
        return [
            Port(
                storage.format,
                path or WHOLE_STATE,
                frozenset() if cell.per_replica else storage.stored,
                cell.per_replica,
            )
            for cell, (path, storage) in zip(cells, self.held.storage_of(cells), strict=True)
        ]

    def build(self, draft: Draft) -> Steps:
        traced, arguments, state = draft.traced, draft.arguments, self.state_ports(draft.traced.cells)
        parts = fitted(traced, self.strategy.axes(axes_of_batch(arguments)), state, arguments)
        return Steps(Program(*parts, whole_results=draft.whole_results, options=self.strategy))


def _takes_one(step: Callable[..., Any]) -> bool:
    try:
        inspect.signature(step).bind(None, None)
    except TypeError:
        return True
    return False


def as_arrays(results: Any) -> Any:
    return jax.tree.map(_metric, results, is_leaf=is_variable)


def _metric(leaf: Any) -> jax.Array:
    try:
        return jnp.asarray(leaf.value if isinstance(leaf, Variable) else leaf)
    except TypeError:
        raise ValueError(f"Metrics and results must be arrays or numbers, not {leaf!r}.") from None
