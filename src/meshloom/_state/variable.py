"""A value that lives on a mesh."""

import dataclasses
import math
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import ArrayLike, DTypeLike

from meshloom._checkpoint.holders import ArrayHolder, MutableArray
from meshloom._checkpoint.io.read import restore_one
from meshloom._graph.levels import is_traced
from meshloom._layout.formats import host_memory
from meshloom._layout.layout import Layout, NamedSpec
from meshloom._layout.mesh import Mesh
from meshloom._state import rows
from meshloom._state.backing import Backing
from meshloom._state.cell import Cell
from meshloom._state.checkpointed import Checkpointed
from meshloom._state.initial import make_cell, read_initial
from meshloom._state.operators import Operators
from meshloom._state.options import Residence, VariableOptions, sharding_held
from meshloom._state.replicas import ReplicaScope
from meshloom._state.scope import current_scope
from meshloom._state.writes import Writes


class Variable(Writes, Operators, ArrayHolder):
    """A mutable array on a mesh. It works with Python's operators and in `jax.numpy`.

    Args:
        initial: An array, which is copied. Or a function of no arguments, which makes one, already split, at the
            variable's first use.
        mesh: The devices. The default is the layout's, else the initial value's, else all devices along `data`.
        layout: A `Layout`, or a mesh axis or None for each dimension. The default is the initial value's, else
            a whole copy on every device.
        synchronization: With "on_write" all replicas hold one value. With "on_read" each has its own, which starts
            as `initial`.
        aggregation: "none", "sum", "mean" or "only_first_replica". For "on_write" it combines what the replicas
            write. For "on_read" it combines their values when the variable is read outside `replicate`.
        dtype: The type of the elements, by default the initial value's.
        trainable: If False, `jax.grad` gives the variable zeros. The default is True, or False for "on_read".
        save_as_bf16: Whether checkpoints store it as bfloat16.

    Raises:
        ValueError: An option is unknown, or does not fit the value or the mesh.

    Example:
        ```python
        import numpy as np
        import meshloom as ml

        table = ml.Variable(np.zeros((10, 2)), mesh=ml.Mesh("data:4"), layout=("data", None))
        table.scatter_add([9, 0, 9], 1.0)
        assert table.value[9, 0] == 2
        ```
    """

    _backing: Backing

    def __init__(
        self,
        initial: ArrayLike | Callable[[], ArrayLike],
        *,
        mesh: Mesh | None = None,
        layout: Layout | NamedSpec = None,
        synchronization: str = "on_write",
        aggregation: str = "none",
        dtype: DTypeLike | None = None,
        trainable: bool | None = None,
        save_as_bf16: bool = False,
    ) -> None:
        value = read_initial(initial, dtype)
        if isinstance(initial, Variable):
            origin: Residence | None = backing_of(initial).options.residence
            memory = backing_of(initial).options.memory
        else:
            source = None if is_traced(value) else value if callable(initial) else initial
            origin, memory = Residence.of(source), host_memory(sharding_held(source))
        options = VariableOptions(
            trainable=synchronization == "on_write" if trainable is None else bool(trainable),
            synchronization=synchronization,
            aggregation=aggregation,
            save_as_bf16=bool(save_as_bf16),
            rank=len(value.shape),
            residence=Residence.choose(mesh, layout, origin),
            memory=memory,
        )
        options.check(value.dtype)
        if is_traced(value):
            options.stored_format(value.shape, value.dtype)  # Refuses a bad layout.
            stacked = options.on_read and not isinstance(current_scope(), ReplicaScope)
            self._backing = _holding(options, rows.copies(value, options.replicas) if stacked else value)
        else:
            self._backing = Backing(options, make_cell(value, options))

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the value."""
        return self._backing.shape

    @property
    def dtype(self) -> np.dtype:
        """The type of the elements."""
        return self._backing.dtype

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def layout(self) -> Layout:
        """The layout that it was given. A `Loop` may split it further while it trains it."""
        return self._backing.options.residence.layout

    @property
    def synchronization(self) -> str:
        """Whether all replicas hold one value ("on_write"), or each its own ("on_read")."""
        return self._backing.options.synchronization

    @property
    def aggregation(self) -> str:
        """How the replicas' writes or values are combined."""
        return self._backing.options.aggregation

    @property
    def trainable(self) -> bool:
        """Whether `jax.grad` gives it a gradient, and not zeros."""
        return self._backing.options.trainable

    @property
    def save_as_bf16(self) -> bool:
        """Whether checkpoints store it as bfloat16. It can be set between steps, and counts from the next save.

        Example:
            ```python
            import meshloom as ml

            v = ml.Variable([1.001])
            v.save_as_bf16 = True
            ml.save("small", {"v": v})
            v.restore("small", "v")
            assert v.value[0] == 1
            ```
        """
        return self._backing.options.save_as_bf16

    @save_as_bf16.setter
    def save_as_bf16(self, narrow: bool) -> None:
        if current_scope() is not None:
            raise ValueError("save_as_bf16 cannot be set inside compiled code. Set it between steps.")
        options = dataclasses.replace(self._backing.options, save_as_bf16=bool(narrow))
        self._backing = dataclasses.replace(self._backing, options=options)

    @property
    def value(self) -> np.ndarray | jax.Array:
        """The value: a NumPy copy outside compiled code, and a traced array inside it.

        An "on_read" variable gives a replica its own value inside `replicate`, and the aggregate anywhere else. On
        several hosts every process must read it.

        Example:
            ```python
            import meshloom as ml

            v = ml.Variable([2.0, 4.0])
            assert v.value.tolist() == [2, 4]
            ```
        """
        return self._backing.read(on_host=True)

    @property
    def components(self) -> np.ndarray | jax.Array | tuple[np.ndarray | jax.Array, ...]:
        """What each replica holds, indexed by replica. It cannot be read inside `replicate`.

        If the layout splits the variable over `data`, this is a tuple of each replica's part.

        Example:
            ```python
            import numpy as np
            import meshloom as ml

            v = ml.Variable(np.arange(3), mesh=ml.Mesh("data:2"), layout=("data",))
            assert [part.tolist() for part in v.components] == [[0, 1], [2]]
            ```
        """
        if isinstance(current_scope(), ReplicaScope):
            raise ValueError(
                "Inside replicate a replica sees only its own component, as .value. "
                "For all of them, use jax.lax.all_gather(variable.value, 'data')."
            )
        contents = self._backing.contents(on_host=True)
        if self._backing.has_rows(contents.shape):
            return contents
        return rows.replica_parts(contents, self._backing.home) or rows.copies(contents, self._backing.options.replicas)

    def relayout(self, layout: Layout | NamedSpec) -> None:
        """Move the variable to another layout. Call it between steps. One in the host's memory stays there.

        Args:
            layout: A `Layout`, on this mesh or another, or an axis of this mesh or None for each dimension.

        Example:
            ```python
            import numpy as np
            import meshloom as ml

            v = ml.Variable(np.zeros(4), mesh=ml.Mesh("data:2"))
            v.relayout(("data",))
            assert v.layout.tile_counts == (2,)
            ```
        """
        self._backing = self._backing.moved(layout)

    def restore(self, path: str | os.PathLike[str], key: str) -> None:
        """Take one value from a checkpoint. If the variable's initializer has not run yet, it never will.

        Args:
            path: The checkpoint.
            key: The value's path in it, such as "params/table".

        Raises:
            CheckpointError: The checkpoint has no such value, or one that does not fit.

        Example:
            ```python
            import numpy as np
            import meshloom as ml

            ml.save("saved", {"table": np.ones(2, np.float32)})
            v = ml.Variable([2.0, 4.0])
            v.restore("saved", "table")
            assert v.value.tolist() == [1, 1]
            ```
        """
        self._backing.between_steps("restore")
        restore_one(self, path, key)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.value, dtype, copy=copy or None)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("A scalar variable has no length.")
        return self.shape[0]

    def __deepcopy__(self, memo: Any) -> "Variable":
        if self._backing.cell is None:
            return copy_holding(self._backing.options, self._backing.leaf)
        cell = self._backing.between_steps("deepcopy")
        buffer = cell.buffer()
        return attach(self._backing.options, Cell(cell.format, jnp.copy(buffer)))

    def __repr__(self) -> str:
        if self._backing.cell is None:
            return f"Variable({self._backing.leaf!r})"
        return (
            f"Variable(shape={self.shape}, dtype={self.dtype}, layout={self.layout!r}, "
            f"synchronization={self.synchronization!r}, aggregation={self.aggregation!r})"
        )

    def _array(self) -> Any:
        return self._backing.read()

    def _is_writable(self) -> bool:
        return self._backing.cell is not None

    def _mutable_array(self) -> MutableArray:
        return Checkpointed(self, self._backing, attach)


def backing_of(variable: Variable) -> Backing:
    return variable._backing  # noqa: SLF001


def copy_holding(options: VariableOptions, leaf: Any) -> Variable:
    """A copy such as a pytree operation makes, with no storage."""
    return _variable(_holding(options, leaf))


def attach(options: VariableOptions, cell: Cell) -> Variable:
    """A variable whose storage is `cell`, which takes these options' layout as its home."""
    backing = Backing(options, cell)
    cell.home, cell.per_replica = backing.home, options.on_read
    return _variable(backing)


def wrap(cell: Cell) -> Variable:
    """A plain mirrored variable whose storage is `cell`."""
    residence = Residence.on(cell.format.sharding)
    options = VariableOptions(True, "on_write", "none", False, len(cell.format.shape), residence, cell.format.memory)
    return _variable(Backing(options, cell))


def _holding(options: VariableOptions, leaf: Any) -> Backing:
    frozen = not options.trainable and is_traced(leaf) and jnp.issubdtype(leaf.dtype, jnp.inexact)
    return Backing(options, leaf=lax.stop_gradient(leaf) if frozen else leaf)


def _variable(backing: Backing) -> Variable:
    variable = object.__new__(Variable)
    variable._backing = backing
    return variable


def _flatten(variable: Variable) -> tuple[list[tuple[Any, Any]], VariableOptions]:
    backing = backing_of(variable)
    return [(jax.tree_util.GetAttrKey("value"), backing.contents())], backing.options


jax.tree_util.register_pytree_with_keys(Variable, _flatten, lambda options, leaves: copy_holding(options, *leaves))
