"""Compile a per-replica function, with the variables that it touches as donated arguments."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from meshloom import _cluster
from meshloom._base.signals import uninterrupted
from meshloom._compiler.axes import MeshAxes
from meshloom._compiler.module import Port
from meshloom._graph.levels import is_staging, is_traced
from meshloom._layout.cores import is_placed_on
from meshloom._layout.dispatch import finish_on_cpu
from meshloom._layout.formats import Format, Placed, format_of, spans_hosts
from meshloom._layout.mesh import Mesh, trace_on
from meshloom._layout.transfer import place
from meshloom._state.cell import moved
from meshloom._state.examples import Arrangement, SameExamples, look_at
from meshloom._state.fitting import fitted
from meshloom._state.outline import Outline, take_arrays
from meshloom._state.per_replica import run_replicas
from meshloom._state.program import Program
from meshloom._state.replicas import AXIS
from meshloom._state.scope import current_scope, forget_inner_traces, trace
from meshloom._state.updates import as_array, canonical


def replicate(fn: Callable[..., Any], mesh: Mesh) -> Callable[..., Any]:
    """Compile a function to run once for each replica, as `strategy.run` does in TensorFlow.

    Args:
        fn: What one replica does. It may read and write variables, and use `jax.lax` collectives over "data".
        mesh: The devices. The replicas lie along its axis "data".

    Returns:
        A function with the arguments of `fn`. It gives each replica a slice of the first dimension of every array;
        scalars and variables are not split. Each array that `fn` returns comes back with a row for each replica.

    Raises:
        ValueError: The mesh has no axis "data".

    Example:
        ```python
        import numpy as np
        import meshloom as ml

        sums = ml.replicate(lambda x: x.sum(), ml.Mesh("data:2"))(np.arange(4))
        assert sums.tolist() == [1, 5]
        ```
    """
    if not callable(fn) or not isinstance(mesh, Mesh):
        raise TypeError(f"replicate takes a function and a meshloom.Mesh, not {fn!r} and {mesh!r}.")
    if AXIS not in mesh.shape:
        raise ValueError(f"Replicas lie along the axis {AXIS!r}, which the mesh {mesh} lacks. Add '{AXIS}:1'.")
    programs: dict[Any, _Replicated] = {}

    @functools.wraps(fn, updated=())
    def replicated(*args: Any, **kwargs: Any) -> Any:
        arrays, outline = take_arrays((args, kwargs))
        if current_scope() is not None or any(map(is_traced, arrays)) or is_staging():
            return run_replicas(fn, mesh, args, kwargs)
        weak = [type(array) in (int, float, complex) or getattr(array, "weak_type", False) for array in arrays]
        arrays = [x if isinstance(x, Placed) else canonical(as_array(x), "An argument") for x in arrays]
        avals = tuple(
            jax.ShapeDtypeStruct(array.shape, array.dtype, weak_type=weak_type)
            for array, weak_type in zip(arrays, weak, strict=True)
        )
        if (outline, avals) not in programs:
            programs[outline, avals] = _Replicated(fn, mesh, outline, avals)
        return programs[outline, avals](arrays)

    replicated._programs = programs  # type: ignore[attr-defined]  # noqa: SLF001
    return replicated


class _Replicated:
    """`fn`, traced for one kind of arguments, with the cells that it touches as inputs and outputs."""

    def __init__(self, fn: Callable[..., Any], mesh: Mesh, outline: Outline, avals: Sequence[Any]) -> None:
        def flat(*arrays: Any) -> list[Any]:
            results, self.outline = take_arrays(run_replicas(fn, mesh, *outline.fill(arrays)))
            return results

        self.mesh = mesh.jax_mesh
        forget_inner_traces()
        self.traced = trace_on(mesh, lambda: trace(flat, [], avals))
        self.arguments = list(map(self._argument, avals, outline.owners))
        self._examples = SameExamples() if spans_hosts(self.mesh) else None
        self.programs: dict[tuple[tuple[Format, ...], tuple[Port, ...]], Program] = {}

    def __call__(self, arrays: Sequence[Any]) -> Any:
        formats = tuple(moved(cell.home, self.mesh) for cell in self.traced.cells)
        ports = tuple(map(self._as_given, self.arguments, arrays))
        if (program := self.programs.get((formats, ports))) is None:
            program = self.programs[formats, ports] = self._build(formats, ports)
        if self._examples is not None:
            self._check_arguments(self._examples, arrays, program.inputs)
        # Arguments are not donated, so one that is already in place needs no copy.
        arguments = [place(array, format, copy=False) for array, format in zip(arrays, program.inputs, strict=True)]
        call = program.prepare(program.executable(), arguments)
        with uninterrupted():
            results = call()
        finish_on_cpu(self.mesh, ([program.cells[i].source for i in program.written], results))
        return self.outline.fill(list(map(Format.unpack, program.results, results)))

    def _check_arguments(self, examples: SameExamples, arrays: Sequence[Any], formats: Sequence[Format]) -> None:
        leaves = {f"argument {i}": array for i, array in enumerate(arrays)}
        arrangement = Arrangement(leaves, dict(zip(leaves, formats, strict=True)), (AXIS,))
        examples.check(_cluster.exchange("a replicated call", look_at(leaves)), lambda: arrangement)

    def _argument(self, aval: Any, owner: Any) -> Port:
        if owner is not None and (format := replace(owner, leaf=aval).home).shape == aval.shape:
            return _variable(moved(format, self.mesh), per_replica=owner.options.on_read)
        spec = PartitionSpec(AXIS) if aval.ndim and owner is None else PartitionSpec()
        return Port(Format.of(aval.shape, aval.dtype, NamedSharding(self.mesh, spec)), is_batch=True)

    def _as_given(self, port: Port, array: Any) -> Port:
        """An infeed's batch keeps its tiles."""
        stays = port.is_batch and is_placed_on(array, self.mesh)
        return replace(port, format=format_of(array)) if stays else port

    def _build(self, formats: Sequence[Format], arguments: Sequence[Port]) -> Program:
        state = [_variable(f, per_replica=cell.per_replica) for cell, f in zip(self.traced.cells, formats, strict=True)]
        # Every process must be able to read the results. Processes may differ in their callbacks, so they cannot
        # meet to share an error.
        shared = self.mesh.is_multi_process
        with _cluster.compiling():
            parts = fitted(self.traced, MeshAxes.of(self.mesh, [AXIS]), state, arguments)
            return Program(*parts, whole_results=shared, holds_errors=not shared)


def _variable(format: Format, *, per_replica: bool) -> Port:
    return Port(format, "a variable", frozenset([] if per_replica else [AXIS]), is_batch=per_replica)
