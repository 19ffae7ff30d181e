"""The storage behind a variable: one buffer, the format that it is in, or the promise of one."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np

from meshloom import _cluster
from meshloom._base.digest import digest_of
from meshloom._cluster.recovery.attempt import can_restart
from meshloom._cluster.recovery.programs import KeptProgram
from meshloom._compiler.axes import MeshAxes
from meshloom._compiler.driver import shard_step
from meshloom._compiler.module import Port
from meshloom._layout.cores import CORES
from meshloom._layout.formats import Format, Placed, spans_hosts
from meshloom._layout.mesh import compiling_for
from meshloom._layout.tiling import translate
from meshloom._layout.transfer import place, same_devices
from meshloom._state.examples import look_at


class Initializer:
    """A traceable function that makes the values of some cells from the values of others."""

    def __init__(self, make: Callable[..., Sequence[Any]], inputs: Sequence["Cell"] = ()) -> None:
        self.make = make
        self.inputs = inputs


class Cell:
    """Holds a value in whichever format was last asked for, and converts only on a mismatch."""

    def __init__(self, format: Format, source: jax.Array | tuple[Initializer, int]) -> None:
        """`source` is a buffer in `format`, or an initializer and the index of this cell's result."""
        self.format = format
        self.home = format
        """The format that its variable's own layout asks for."""
        self.weak = False
        """Whether it is a scalar that takes the dtype of what it meets, as a Python number does."""
        self.per_replica = False
        """Whether the first dimension is a row a replica, as for an on-read variable."""
        self.conversions = 0
        self.source = source
        self.origins: dict[str, Any] = {}
        """Where checkpoints hold the present value. A write starts a new record; a change of format does not."""
        self.unchecked: str | None = None
        """On a mesh of several processes, a digest of what this one gave it, until they have compared theirs."""
        self.dependents: WeakKeyDictionary[Cell, None] = WeakKeyDictionary()
        """Lazy variables whose initializers read this one."""
        if isinstance(source, tuple):
            for needed in source[0].inputs:
                needed.dependents[self] = None

    @property
    def pending(self) -> bool:
        return isinstance(self.source, tuple)

    def request(self, format: Format) -> None:
        """Have a value that does not exist yet made in `format`."""
        if self.pending:
            self.format = format

    def buffer(self, format: Format | None = None) -> jax.Array:
        """The live buffer. A caller that donates it must `commit` the successor."""
        if format is not None and format is not self.format:
            if not self.pending and format != self.format:
                if spans_hosts(format.mesh) and not spans_hosts(self.format.mesh):
                    self.unchecked = None
                    self.note_given(self.read())
                self.source = place(Placed(self.buffer(), self.format), format)
                self.conversions += 1
            self.format = format
        if self.pending or self.dependents:
            # The caller may be about to overwrite what the dependents start from.
            create([self, *self.dependents])
            self.dependents.clear()
        return self.source  # type: ignore[return-value]

    def commit(self, buffer: jax.Array, format: Format) -> None:
        """Replace the value. An initializer that has not run never will."""
        self.source, self.format, self.origins, self.unchecked = buffer, format, {}, None

    def note_given(self, *values: Any) -> None:
        """Add to `unchecked` those of `values` that this process has whole."""
        if seen := look_at({str(i): value for i, value in enumerate(values)}):
            self.unchecked = digest_of(np.array([self.unchecked or "", *(digest for digest, _ in seen.values())]))

    def read(self) -> Any:
        buffer = self.buffer()
        return self.format.get(buffer)

    def snapshot(self) -> Any:
        """A copy of the value for `jax.numpy`, which later writes and donations leave alone."""
        buffer = self.buffer()
        even = _unpadded(self.home)
        if even is None:
            return self.read()
        return even.unpack(place(Placed(buffer, self.format), even))


# The cells of lazy variables, oldest first, so that every process compiles the same program for them.
_lazy: WeakKeyDictionary[Cell, None] = WeakKeyDictionary()


def lazy_cell(format: Format, initializer: Initializer) -> Cell:
    """A pending cell that the next `create` on its mesh takes along."""
    cell = Cell(format, (initializer, 0))
    _lazy[cell] = None
    return cell


def abandon(cell: Cell) -> None:
    """Have `create` make this cell only if it is asked to."""
    _lazy.pop(cell, None)


def create(cells: Sequence[Cell]) -> None:
    """Make the pending ones among `cells` in one compiled call for each mesh.

    The call also makes the cells that they depend on, and every lazy variable on the same mesh.
    """
    for cell in cells:
        if cell.pending:
            mesh = cell.format.mesh
            _create_together([other for other in (*cells, *_lazy) if other.format.mesh == mesh], mesh)


def _create_together(cells: Sequence[Cell], mesh: jax.sharding.Mesh) -> None:
    pending: dict[Cell, tuple[Initializer, int]] = {}
    ready: dict[Cell, tuple[Any, Format]] = {}

    def visit(cell: Cell) -> None:
        if cell in pending or cell in ready:
            return
        if cell.format.mesh != mesh:
            if cell.pending:
                _create_together([cell], cell.format.mesh)
            nearby = moved(cell.format, mesh)
            ready[cell] = place(Placed(cell.source, cell.format), nearby), nearby  # type: ignore[arg-type]
        elif isinstance(cell.source, tuple):
            for needed in cell.source[0].inputs:
                visit(needed)
            pending[cell] = cell.source
        else:
            ready[cell] = cell.source, cell.format

    for cell in cells:
        if cell.pending:
            visit(cell)

    def values_of(*given: jax.Array) -> list[jax.Array]:
        values = dict(zip(ready, given, strict=True))
        results: dict[Initializer, Sequence[Any]] = {}
        for cell, (initializer, index) in pending.items():
            if initializer not in results:
                results[initializer] = initializer.make(*(values[needed] for needed in initializer.inputs))
            values[cell] = results[initializer][index]
        return [jnp.asarray(values[cell], cell.format.dtype) for cell in pending]

    def make_all(*buffers: jax.Array) -> list[jax.Array]:
        return step(*map(Format.on_devices, inputs, buffers))

    inputs = [format for _, format in ready.values()]
    with _cluster.compiling(), compiling_for(mesh):
        jaxpr = jax.make_jaxpr(values_of)(*(jax.ShapeDtypeStruct(format.shape, format.dtype) for format in inputs))
        ports = list(map(Port, inputs)), [Port(cell.format) for cell in pending]
        step = shard_step(jaxpr, MeshAxes.of(mesh), *ports)
        program = jax.jit(make_all, out_shardings=[cell.format.sharding for cell in pending])
        given = [buffer for buffer, _ in ready.values()]
        if can_restart() and not given:
            buffers = KeptProgram(program.lower(), mesh.devices.flat, calls_host=step.calls_host).runnable()()
        else:
            buffers = program(*given)
    if step.calls_host:
        step.finish(buffers)
    for cell, buffer in zip(pending, buffers, strict=True):
        cell.source = buffer
        abandon(cell)


def moved(format: Format, mesh: jax.sharding.Mesh) -> Format:
    """The nearest format on `mesh`. What was split stays split."""
    if format.mesh == mesh:
        return format
    format = dataclasses.replace(format, rounds=1)
    if same_devices(format.mesh, mesh) and (same := translate(format.spec, format.mesh.shape, mesh.shape)) is not None:
        return dataclasses.replace(format, mesh=mesh, spec=same)
    spec = [tuple(axis for axis in axes if axis in mesh.shape) for axes in format.spec]
    if not any(spec) and max(format.parts, default=1) > 1:
        # Tiles for the cores of one replica go to those of each.
        if format.mesh.size == mesh.shape.get(CORES) and not format.mesh.shape.keys() & mesh.shape.keys():
            on_cores = translate(format.spec, format.mesh.shape, {CORES: format.mesh.size})
            if on_cores is not None:
                return dataclasses.replace(format, mesh=mesh, spec=on_cores)
        spec[format.parts.index(max(format.parts))] = tuple(mesh.axis_names)
    return dataclasses.replace(format, mesh=mesh, spec=tuple(spec))


def _unpadded(format: Format) -> Format | None:
    """A format with no padding, as a `jax.Array` needs. None if that would undo every split.

    An axis that does not divide its own dimension moves to one that it does divide.
    """
    format = dataclasses.replace(format, rounds=1)
    if not format.is_padded:
        return format
    left = list(format.shape)
    spec: list[tuple[str, ...]] = [()] * len(left)
    for dim, axes in enumerate(format.spec):
        for axis in axes:
            size = format.mesh.shape[axis]
            for candidate in (dim, *range(len(left))):
                if left[candidate] % size == 0:
                    left[candidate] //= size
                    spec[candidate] += (axis,)
                    break
    return dataclasses.replace(format, spec=tuple(spec)) if tuple(left) != format.shape else None
