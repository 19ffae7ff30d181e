"""Compile a per-replica function, with the variables that it touches as donated arguments."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from meshloom import _cluster
from meshloom._base.signals import uninterrupted
from meshloom._compiler.callbacks import HeldErrors
from meshloom._compiler.safeguards import safeguard
from meshloom._graph import jaxprs
from meshloom._graph.levels import is_staging, is_traced
from meshloom._graph.replay import replay
from meshloom._layout.dispatch import finish_on_cpu
from meshloom._layout.formats import Format
from meshloom._layout.mesh import Mesh
from meshloom._layout.transfer import place
from meshloom._state.cell import create, moved
from meshloom._state.outline import Outline, take_arrays
from meshloom._state.per_replica import run_replicas
from meshloom._state.replicas import AXIS
from meshloom._state.scope import current_scope, trace
from meshloom._state.updates import as_array, canonical


def replicate(fn: Callable[..., Any], mesh: Mesh) -> Callable[..., Any]:
    """Compile `fn` to run once for each replica along the mesh's "data" axis.

    Each replica gets its slice of the leading dimension of every array argument. Scalars and variables
    are not split. `fn` may use `jax.lax` collectives over "data", and read and write variables. Each
    array that it returns comes back with a row a replica.
    """
    if not callable(fn) or not isinstance(mesh, Mesh):
        raise TypeError(f"replicate takes a function and a meshloom.Mesh, not {fn!r} and {mesh!r}.")
    if AXIS not in mesh.shape:
        raise ValueError(f"Replicas lie along the axis {AXIS!r}, which the mesh {mesh} lacks. Add '{AXIS}:1'.")
    programs: dict[Any, Program] = {}

    @functools.wraps(fn, updated=())
    def replicated(*args: Any, **kwargs: Any) -> Any:
        arrays, outline = take_arrays((args, kwargs))
        if current_scope() is not None or any(map(is_traced, arrays)) or is_staging():
            return run_replicas(fn, mesh, args, kwargs)
        weak = [type(array) in (int, float, complex) or getattr(array, "weak_type", False) for array in arrays]
        arrays = [canonical(as_array(array), "An argument") for array in arrays]
        avals = tuple(
            jax.ShapeDtypeStruct(array.shape, array.dtype, weak_type=weak_type)
            for array, weak_type in zip(arrays, weak, strict=True)
        )
        if (outline, avals) not in programs:
            programs[outline, avals] = Program(fn, mesh, outline, avals)
        return programs[outline, avals](arrays)

    replicated._programs = programs  # type: ignore[attr-defined]  # noqa: SLF001
    return replicated


class Program:
    """`fn`, traced for one kind of arguments, with the cells that it touches as inputs and outputs."""

    def __init__(self, fn: Callable[..., Any], mesh: Mesh, outline: Outline, avals: Sequence[Any]) -> None:
        def flat(*arrays: Any) -> list[Any]:
            results, self.outline = take_arrays(run_replicas(fn, mesh, *outline.fill(arrays)))
            return results

        self.mesh = mesh.jax_mesh
        self.traced = trace(flat, [], avals)
        self.written = [cell for cell in self.traced.cells if cell in self.traced.written]
        self.cells = self.written + [cell for cell in self.traced.cells if cell not in self.traced.written]
        self.argument_formats = list(map(self._argument_format, avals, outline.owners))
        # Python code in `fn` may raise after a donated variable has been overwritten.
        self.may_fail = jaxprs.calls_host(self.traced.jaxpr)
        self.graph = jaxprs.read(self.traced.jaxpr)
        safeguard(self.graph, self.mesh)
        # Processes may differ in their callbacks, so they cannot meet to share an error.
        self.errors = None if self.mesh.is_multi_process else HeldErrors(self.graph)
        self.compiled: dict[tuple[Format, ...], Any] = {}

    def __call__(self, arrays: Sequence[Any]) -> Any:
        formats = tuple(moved(cell.home, self.mesh) for cell in self.cells)
        if formats not in self.compiled:
            with _cluster.compiling():
                self.compiled[formats] = self._compile(formats)
        # Arguments are not donated, so one that is already in place needs no copy.
        arguments = [place(x, f, copy=False) for x, f in zip(arrays, self.argument_formats, strict=True)]
        for cell, format in zip(self.cells, formats, strict=True):
            cell.request(format)
        create(self.cells)
        buffers = [cell.buffer(format) for cell, format in zip(self.cells, formats, strict=True)]
        count = len(self.written)
        with uninterrupted():
            updated, results = self.compiled[formats](buffers[:count], buffers[count:], arguments)
            if self.may_fail:
                jax.block_until_ready((updated, results))
                if self.errors is not None:
                    self.errors.release(self.mesh)
            for cell, buffer, format in zip(self.written, updated, formats, strict=False):
                cell.commit(buffer, format)
        finish_on_cpu(self.mesh, (updated, results))
        return self.outline.fill(results)

    def _argument_format(self, aval: Any, owner: Any) -> Format:
        if owner is not None and (format := replace(owner, leaf=aval).home).shape == aval.shape:
            return moved(format, self.mesh)
        spec = PartitionSpec(AXIS) if aval.ndim and owner is None else PartitionSpec()
        return Format.of(aval.shape, aval.dtype, NamedSharding(self.mesh, spec))

    def _compile(self, formats: Sequence[Format]) -> Any:
        format_of = dict(zip(self.cells, formats, strict=True))
        order = self.traced.cells

        def run(written: list[Any], read: list[Any], arguments: list[Any]) -> Any:
            buffers = dict(zip(self.cells, written + read, strict=True))
            inputs = [format_of[cell].unpack(buffers[cell]) for cell in order]
            outputs = replay(self.graph, [*inputs, *map(Format.unpack, self.argument_formats, arguments)])
            values = dict(zip(order, outputs, strict=False))
            return [format_of[cell].pack(values[cell]) for cell in self.written], outputs[len(order) :]

        count = len(self.written)
        # Every process must be able to read the results.
        results = NamedSharding(self.mesh, PartitionSpec()) if self.mesh.is_multi_process else None
        shardings = [format.sharding for format in formats[:count]], results
        stored = [format.stored for format in formats]
        program = jax.jit(run, donate_argnums=() if self.may_fail else 0, out_shardings=shardings)
        return program.lower(stored[:count], stored[count:], [f.stored for f in self.argument_formats]).compile()
