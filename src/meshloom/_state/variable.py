"""A value that lives on a mesh."""

import dataclasses
import math
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from meshloom._graph.levels import is_staging, is_traced
from meshloom._layout.formats import Format
from meshloom._layout.layout import Layout
from meshloom._layout.mesh import Mesh
from meshloom._state import rows, updates
from meshloom._state.cell import Cell, place
from meshloom._state.initial import make_cell, read_initial
from meshloom._state.operators import Operators
from meshloom._state.options import Residence, VariableOptions
from meshloom._state.replicas import NOT_THREADED, ReplicaScope, agree, agree_on_scatter
from meshloom._state.scope import Scope, current_scope


class Variable(Operators):
    """A mutable array on a mesh.

    `initial` is an array, or a function of no arguments that makes one at the variable's first use. The
    variable takes the mesh and the layout of its initial value unless it is given its own.

    With `synchronization="on_write"` all replicas hold one value, and `aggregation` combines what they
    write to it. With `"on_read"` each replica has its own, starting from `initial`, and `aggregation`
    combines them when the variable is read outside `replicate`. It is "none", "sum", "mean" or
    "only_first_replica". `trainable` defaults to True for on_write and False for on_read.
    """

    _options: VariableOptions
    _cell: Cell | None
    """Its storage. None in a copy that a pytree operation rebuilt, which holds a bare `_leaf`."""
    _leaf: Any
    """The value. For an on-read variable outside `replicate`, a row a replica."""

    def __init__(
        self,
        initial: Any,
        *,
        mesh: Mesh | None = None,
        layout: Layout | tuple[Any, ...] | None = None,
        synchronization: str = "on_write",
        aggregation: str = "none",
        dtype: Any = None,
        trainable: bool | None = None,
        save_as_bf16: bool = False,
    ) -> None:
        value = read_initial(initial, dtype)
        if isinstance(initial, Variable):
            origin: Residence | None = initial._options.residence
        else:
            origin = None if is_traced(value) else Residence.of(value if callable(initial) else initial)
        self._options = VariableOptions(
            trainable=synchronization == "on_write" if trainable is None else bool(trainable),
            synchronization=synchronization,
            aggregation=aggregation,
            save_as_bf16=bool(save_as_bf16),
            rank=len(value.shape),
            residence=Residence.choose(mesh, layout, origin),
        )
        self._options.check(value.dtype)
        if is_traced(value):
            self._options.stored_format(value.shape, value.dtype)  # Refuses a bad layout.
            stacked = self._options.on_read and not isinstance(current_scope(), ReplicaScope)
            self._hold(rows.copies(value, self._options.replicas) if stacked else value)
        else:
            self._cell, self._leaf = make_cell(value, self._options), None

    @property
    def shape(self) -> tuple[int, ...]:
        shape = np.shape(self._leaf) if self._cell is None else self._cell.format.shape
        return shape[1:] if self._has_rows(shape) else shape

    @property
    def dtype(self) -> Any:
        if self._cell is not None:
            return self._cell.format.dtype
        return self._leaf.dtype if hasattr(self._leaf, "dtype") else jnp.result_type(self._leaf)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def layout(self) -> Layout:
        return self._options.residence.layout

    @property
    def synchronization(self) -> str:
        return self._options.synchronization

    @property
    def aggregation(self) -> str:
        return self._options.aggregation

    @property
    def trainable(self) -> bool:
        return self._options.trainable

    @property
    def save_as_bf16(self) -> bool:
        return self._options.save_as_bf16

    @property
    def value(self) -> Any:
        """The value: traced inside compiled code, and a host copy outside it."""
        return self._as_read(self._contents(on_host=True))

    @property
    def components(self) -> Any:
        """What each replica holds, indexed by replica. A layout that splits over "data" gives each a part."""
        if isinstance(current_scope(), ReplicaScope):
            raise ValueError(
                "Inside replicate a replica sees only its own component, as .value. "
                "For all of them, use jax.lax.all_gather(variable.value, 'data')."
            )
        contents = self._contents(on_host=True)
        if self._has_rows(contents.shape):
            return contents
        return rows.replica_parts(contents, self._format) or rows.copies(contents, self._options.replicas)

    def assign(self, value: Any) -> None:
        self._assign("assign", value)

    def assign_add(self, value: Any) -> None:
        self._assign("assign_add", value)

    def assign_sub(self, value: Any) -> None:
        self._assign("assign_sub", value)

    def scatter_add(self, indices: Any, values: Any) -> None:
        self._scatter("scatter_add", indices, values)

    def scatter_sub(self, indices: Any, values: Any) -> None:
        self._scatter("scatter_sub", indices, values)

    def scatter_mul(self, indices: Any, values: Any) -> None:
        self._scatter("scatter_mul", indices, values)

    def scatter_div(self, indices: Any, values: Any) -> None:
        """Integers are divided toward zero."""
        self._scatter("scatter_div", indices, values)

    def scatter_min(self, indices: Any, values: Any) -> None:
        self._scatter("scatter_min", indices, values)

    def scatter_max(self, indices: Any, values: Any) -> None:
        self._scatter("scatter_max", indices, values)

    def scatter_update(self, indices: Any, values: Any) -> None:
        """Where an index repeats, its last value wins."""
        self._scatter("scatter_update", indices, values)

    def relayout(self, layout: Layout | tuple[Any, ...]) -> None:
        """Move the variable to another layout, on this mesh or another."""
        cell = self._uncompiled("relayout")
        mesh = self._options.residence.mesh
        if isinstance(layout, Layout) and layout.mesh is not None:
            mesh = layout.mesh
        options = dataclasses.replace(self._options, residence=Residence.choose(mesh, layout, None))
        format = options.stored_format(self.shape, self.dtype)
        if format.shape != cell.format.shape:
            cell.commit(place(rows.spread(self.value, self.aggregation, options.replicas), format), format)
        elif cell.pending:
            cell.request(format)
        else:
            cell.buffer(format)
        self._options, cell.home = options, format

    def restore(self, path: str | os.PathLike[str], key: str) -> None:
        """Take the value stored as `key` in a checkpoint. An initializer that has not run never will."""
        from meshloom._checkpoint.read import restore_variable

        self._uncompiled("restore")
        restore_variable(self, path, key)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.value, dtype, copy=copy or None)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("A scalar variable has no length.")
        return self.shape[0]

    def __deepcopy__(self, memo: Any) -> "Variable":
        if self._cell is None:
            return self._with_leaf(self._leaf)
        cell = self._uncompiled("deepcopy")
        buffer = cell.buffer()
        return self._attach(Cell(cell.format, jnp.copy(buffer)))

    def __repr__(self) -> str:
        if self._cell is None:
            return f"Variable({self._leaf!r})"
        return (
            f"Variable(shape={self.shape}, dtype={self.dtype}, layout={self.layout!r}, "
            f"synchronization={self.synchronization!r}, aggregation={self.aggregation!r})"
        )

    # The read path.

    def _contents(self, *, on_host: bool = False) -> Any:
        """The pytree leaf."""
        if self._cell is None:
            return self._leaf
        scope = self._scope()
        if scope is not None:
            return scope.read(self._cell)
        return self._cell.read() if on_host else self._cell.snapshot()

    def _array(self) -> Any:
        return self._as_read(self._contents())

    def _as_read(self, contents: Any) -> Any:
        if not self._has_rows(getattr(contents, "shape", ())):
            return contents
        scope = current_scope()
        if isinstance(scope, ReplicaScope):
            return scope.own_row(contents)
        return rows.combine(contents, self.aggregation)

    def _has_rows(self, shape: tuple[int, ...]) -> bool:
        return self._options.on_read and len(shape) == self._options.rank + 1

    def _scope(self) -> Scope | None:
        """The scope through which to reach the cell, or None to reach it directly."""
        scope = current_scope()
        if scope is None and is_staging():
            raise ValueError(NOT_THREADED)
        return scope

    # The write path.

    def _assign(self, name: str, value: Any) -> None:
        cell, scope = self._writable(name)
        value = updates.operand(value, self.shape, self.dtype, f"The value of {name}")
        if isinstance(scope, ReplicaScope):
            if not self._options.on_read:
                value = agree(value, self.aggregation, f"The argument of {name}")
        elif self._options.on_read:
            value = rows.spread(value, self.aggregation, cell.format.shape[0])
        self._write(name, cell, scope, value)

    def _scatter(self, name: str, indices: Any, values: Any) -> None:
        cell, scope = self._writable(name)
        if self._options.on_read:
            raise ValueError(
                f"{name} is not defined for an on_read variable. Use assign, assign_add or assign_sub, "
                "or synchronization='on_write'."
            )
        indices, values = updates.scatter_operands(name, indices, values, self.shape, self.dtype)
        if isinstance(scope, ReplicaScope):
            indices, values = agree_on_scatter(name, indices, values, self.aggregation)
        self._write(name, cell, scope, indices, values)

    def _writable(self, name: str) -> tuple[Cell, Scope | None]:
        if self._cell is None:
            raise ValueError(
                f"{name} was called on a copy of a variable, so the variable would not change. jax.jit, "
                "jax.grad and jax.tree.map make such copies, as does Variable() of a traced value. Call it "
                "on the variable itself, outside compiled code or inside meshloom.replicate or a Loop's step."
            )
        scope = self._scope()
        if scope is not None:
            scope.check_level()
        return self._cell, scope

    def _write(self, name: str, cell: Cell, scope: Scope | None, *operands: Any) -> None:
        if scope is not None:
            scope.write(cell, updates.update(name, scope.read(cell), *operands))
        elif any(map(is_traced, operands)):
            raise ValueError(NOT_THREADED)
        else:
            updates.update_now(name, cell, *operands)

    def _uncompiled(self, name: str) -> Cell:
        cell, scope = self._writable(name)
        if scope is not None:
            raise ValueError(f"{name} cannot run inside compiled code. Call it between steps.")
        return cell

    # For the loop and for checkpoints.

    def _hold(self, leaf: Any) -> None:
        frozen = not self.trainable and is_traced(leaf) and jnp.issubdtype(leaf.dtype, jnp.inexact)
        self._cell, self._leaf = None, lax.stop_gradient(leaf) if frozen else leaf

    def _with_leaf(self, leaf: Any) -> "Variable":
        return _rebuild(self._options, [leaf])

    @property
    def _format(self) -> Format:
        """The format that its own layout asks for, with the replicas' dimension if it is on-read."""
        return self._options.stored_format(self.shape, self.dtype)

    def _attach(self, cell: Cell) -> "Variable":
        """A variable with these options whose storage is `cell`."""
        variable = self._with_leaf(None)
        variable._cell = cell
        cell.home, cell.per_replica = variable._format, self._options.on_read
        return variable

    @staticmethod
    def _wrap(cell: Cell) -> "Variable":
        """A plain mirrored variable whose storage is `cell`."""
        residence = Residence.on(cell.format.sharding)
        variable = _rebuild(VariableOptions(True, "on_write", "none", False, len(cell.format.shape), residence), [None])
        variable._cell = cell
        return variable

    def _stored(self) -> Any:
        """The leaf at the shape of a cell: for an on-read variable, a row a replica."""
        leaf = self._contents()
        if self._options.on_read and not self._has_rows(np.shape(leaf)):
            return rows.spread(updates.as_array(leaf), self.aggregation, self._options.replicas)
        return leaf

    def _target(self) -> Format:
        """The format in which `_aggregate` gives, and `_spread` best takes, the value as read."""
        if self._cell is None or self._options.on_read:
            return self._options.value_format(self.shape, self.dtype)
        return self._cell.format

    def _aggregate(self) -> tuple[jax.Array, Format]:
        """The value as read. For a mirrored variable that is its live buffer."""
        if self._cell is None:
            return place(updates.as_array(self.value), self._target()), self._target()
        buffer = self._cell.buffer()
        if not self._options.on_read:
            return buffer, self._cell.format
        format = rows.without_rows(self._cell.format)
        return rows.combiner(self.aggregation, self._cell.format, format)(buffer), format

    def _spread(self, buffer: jax.Array, format: Format) -> tuple[jax.Array, Format]:
        """What to commit to the cell so that the variable reads as `buffer`, which is in `_target()`."""
        if not self._options.on_read:
            return buffer, format
        return rows.spreader(self.aggregation, format, self._format)(buffer), self._format


def _rebuild(options: VariableOptions, leaves: Any) -> Variable:
    variable = object.__new__(Variable)
    variable._options = options
    variable._hold(*leaves)
    return variable


jax.tree_util.register_pytree_with_keys(
    Variable,
    lambda variable: ([(jax.tree_util.GetAttrKey("value"), variable._contents())], variable._options),
    _rebuild,
)
