"""A loop's state: the user's pytree, with a cell behind each array."""

from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from meshloom._base.paths import quoted, subject
from meshloom._base.signals import uninterrupted
from meshloom._checkpoint.io.opaque import REGISTER, changed_place, hidden_array, hidden_values
from meshloom._checkpoint.io.read import Grow, restore_into
from meshloom._checkpoint.io.renaming import Rename
from meshloom._checkpoint.io.store import Location
from meshloom._checkpoint.io.unmatched import Unmatched
from meshloom._compiler.storage import Storage, choose_storage, gathered_storage
from meshloom._compiler.strategy import Strategy
from meshloom._layout.formats import Format, Placed, format_of, host_memory, narrowed, spans_hosts
from meshloom._layout.lazy import Lazy
from meshloom._layout.patterns import Asked, resolve_rules
from meshloom._layout.slots import warn_of_lost_slots
from meshloom._layout.transfer import place
from meshloom._loop.digests import take_digests
from meshloom._loop.sources import GivenState, Promised, flatten_state
from meshloom._state.agreement import Digests, check_same
from meshloom._state.cell import Cell, moved
from meshloom._state.outline import is_live
from meshloom._state.scope import Scope
from meshloom._state.variable import Variable, attach, backing_of, wrap

NUMBERS = (bool, int, float, complex)


@dataclass
class HeldLeaf:
    path: str
    given: Any
    """What the step sees if that is no plain array: a variable, a Python number, any other object."""
    cell: Cell | None = None
    contents: dict[str, Any] = field(default_factory=dict)
    """The numbers inside a constant, as they were when it was given."""
    is_setting: bool = False
    """Whether it is a number that has a cell only because the user changed it between steps."""

    @property
    def is_number(self) -> bool:
        return type(self.given) in NUMBERS

    def on_host(self) -> Any:
        if self.cell is None or isinstance(self.given, Variable):
            return self.given
        value = self.cell.read()
        if not self.is_number:
            return value
        # So that 0.1 comes back as 0.1, and not as the nearest float32.
        is_as_given = type(value.item()) is type(self.given) and np.asarray(self.given).astype(value.dtype) == value
        return self.given if is_as_given else value.item()


class HeldState:
    """A Python number stays one, as a model's settings must, until something changes it."""

    def __init__(self, state: GivenState, strategy: Strategy) -> None:
        self._strategy, self.mesh = strategy, strategy.mesh.jax_mesh
        paths, leaves, contents, self.structure = state
        self.leaves = [HeldLeaf(path, leaf) for path, leaf in zip(paths, leaves, strict=True)]
        arrays = {i: as_array(paths[i], value) for i, value in enumerate(contents) if is_array(value)}
        shapes = [(leaves[i] if isinstance(leaves[i], Variable) else array).shape for i, array in arrays.items()]
        named = [paths[i] for i in arrays]
        rules = resolve_rules(named, shapes, strategy.mesh, strategy.layouts, strategy.dims, skipped=strategy.of_batch)
        asked = [self._asked(leaves[i], arrays[i], rule) for i, rule in zip(arrays, rules, strict=True)]
        warn_of_lost_slots(named, asked, [rule.spec if rule else None for rule in rules], strategy.state_axes)
        whole = [rule is not None and rule.whole for rule in rules]
        self.storage: dict[Cell, Storage] = {}
        for (i, array), storage in zip(arrays.items(), choose_storage(asked, whole, strategy), strict=True):
            self._adopt(self.leaves[i], array, storage)
        self._layouts = [cell for i in arrays if (cell := self.leaves[i].cell)], asked, whole
        """For each array: its cell, the format that its layout asks for, and whether it is to stay whole."""
        self._unchanged: set[Cell] | None = None
        """With frozen="gathered", the cells that no program has changed yet."""
        self.rounds: dict[tuple[tuple[str, ...], int], int] = {}
        """For the axes on a leaf's first dimension and its length, in how many rounds it is interleaved."""
        for leaf in self.leaves:
            leaf.contents = hidden_values(leaf.given) if leaf.cell is None else {}
        self.version = 0
        """Goes up at each change to a constant or to how a leaf is held, which outdates the programs so far."""
        self.closed_over: dict[Cell, Storage] = {}
        self.writes_outside = False
        """Whether a step writes any of those."""
        self._unchecked: Digests | None = None
        if spans_hosts(self.mesh):
            self._unchecked = take_digests(paths, [arrays.get(i, value) for i, value in enumerate(contents)])

    def check_processes(self) -> None:
        """Raise unless all gave the same state. This waits for its first use, since a restore may replace it."""
        if self._unchecked is not None:
            check_same(self._unchecked)
            self._unchecked = None

    def restore(self, path: Location, *, partial: bool, rename: Rename | None, grow: Grow) -> Unmatched:
        sources = [leaf.cell and leaf.cell.source for leaf in self.leaves]
        tree, unmatched = restore_into(path, self.as_variables(), partial=partial, rename=rename, grow=grow)
        restored = flatten_state(tree)[1]
        for i, (leaf, source, value) in enumerate(zip(self.leaves, sources, restored, strict=True)):
            if value is not leaf.given if leaf.cell is None else leaf.cell.source is not source:
                self._trust(leaf)
            if leaf.cell is None and leaf.is_number and not is_same(value, leaf.given):
                self.set_constants({i: value})
        return unmatched

    def _asked(self, leaf: Any, array: Any, rule: Asked | None) -> Format:
        """The format that a leaf's layout asks for: by `layouts=`, or else its own."""
        mesh = self.mesh
        if isinstance(leaf, Variable):
            own = backing_of(leaf).home if is_live(leaf) else _format_of_copy(leaf, array)
        elif isinstance(array, Placed):
            own = format_of(array)
        elif isinstance(found := getattr(array, "sharding", None), NamedSharding) and found.mesh == mesh:
            own = Format.of(array.shape, array.dtype, found)
        else:
            own = replace(Format.whole(array.shape, array.dtype, mesh), memory=host_memory(found))
        own = self._on_mesh(own, isinstance(leaf, Variable) and leaf.synchronization == "on_read")
        if rule is None:
            return own
        rows = len(own.shape) - len(leaf.shape) if isinstance(leaf, Variable) else 0
        return replace(
            own, mesh=rule.mesh_for(mesh), spec=own.spec[:rows] + rule.spec, memory=rule.memory or own.memory
        )

    def _on_mesh(self, format: Format, per_replica: bool) -> Format:
        replicas = self._strategy.replicas
        if per_replica and format.shape[0] not in (replicas, self.mesh.shape.get("data")):
            raise ValueError(
                f"An on_read variable has {format.shape[0]} replicas, but the loop has {replicas}. "
                "Create it with the loop's mesh."
            )
        return moved(format, self.mesh)

    def _adopt(self, leaf: HeldLeaf, array: Any, storage: Storage) -> None:
        format = storage.format
        if isinstance(array, Variable):
            cell = backing_of(array).cell
            assert cell is not None
        else:
            cell = Cell(format, array.source if isinstance(array, Promised) else place(array, format))
            plain_scalar = not format.shape and not isinstance(leaf.given, Variable)
            cell.weak = leaf.is_number or (plain_scalar and getattr(array, "weak_type", False))
            if isinstance(leaf.given, Variable):
                leaf.given = attach(backing_of(leaf.given).options, cell)
            elif not leaf.is_number:
                leaf.given = None
        leaf.cell = cell
        cell.request(self.storage.setdefault(cell, storage).format)

    def keep_gathered(self, unchanged: Container[int]) -> None:
        """Stop sharding the cells at these positions. One that any program changes stays sharded for good."""
        cells = {cell for position, cell in enumerate(self.storage) if position in unchanged}
        self._unchanged = cells if self._unchanged is None else cells & self._unchanged
        self._choose_again()

    def interleave(self, rounds: dict[tuple[tuple[str, ...], int], int]) -> None:
        self.rounds = rounds
        self._choose_again()

    def _choose_again(self) -> None:
        def dealt(format: Format) -> Format:
            axes = tuple(axis for axis in format.spec[0] if format.mesh.shape[axis] > 1) if format.shape else ()
            axes = axes if format.total_bytes else ()
            return replace(format, rounds=self.rounds.get((axes, format.shape[0]), 1)) if axes else format

        (cells, asked, whole), chosen = self._layouts, dict[Cell, Storage]()
        asked = list(map(dealt, asked))
        for cell, format, storage in zip(cells, asked, choose_storage(asked, whole, self._strategy), strict=True):
            is_gathered = cell in (self._unchanged or ()) and storage.format != format
            chosen.setdefault(cell, gathered_storage(format, self._strategy) if is_gathered else storage)
        self.version += any(storage != self.storage[cell] for cell, storage in chosen.items())
        self.storage |= chosen

    def storage_of(self, cells: Sequence[Cell]) -> list[tuple[str, Storage]]:
        """The path and storage of the state's cells, and of those of variables that the step closes over."""
        new = [cell for cell in cells if cell not in self.storage and cell not in self.closed_over]
        asked = [self._on_mesh(cell.home, cell.per_replica) for cell in new]
        self.closed_over.update(zip(new, choose_storage(asked, [False] * len(new), self._strategy), strict=True))
        listed = dict(zip([*self.storage, *self.closed_over], self.listed(), strict=True))
        return [listed[cell] for cell in cells]

    def listed(self) -> list[tuple[str, Storage]]:
        """Each cell once, by its first path."""
        paths = {leaf.cell: leaf.path for leaf in reversed(self.leaves)}
        others = [(f"(variable {i} outside the state)", s) for i, s in enumerate(self.closed_over.values())]
        return [(paths[cell], storage) for cell, storage in self.storage.items()] + others

    def on_host(self) -> Any:
        return self.structure.unflatten(leaf.on_host() for leaf in self.leaves)

    def as_variables(self) -> Any:
        return self.structure.unflatten(
            leaf.given if leaf.cell is None or isinstance(leaf.given, Variable) else wrap(leaf.cell)
            for leaf in self.leaves
        )

    def constants_that_are(self, number: Any) -> dict[int, Any]:
        """The leaves that are this Python number, with the dtypes that `jax.jit` would give them."""
        return {
            i: jnp.result_type(number)
            for i, leaf in enumerate(self.leaves)
            if leaf.cell is None and leaf.is_number and leaf.given is number
        }

    def make_arrays(self, dtypes: dict[int, Any], *, by_step: bool) -> None:
        for i, dtype in dtypes.items():
            leaf = self.leaves[i]
            self._adopt(leaf, as_array(leaf.path, leaf.given), Storage(Format.whole((), dtype, self.mesh), "a scalar"))
            leaf.is_setting = not by_step
            self.version += 1

    def make_settings_constant(self) -> bool:
        """Undo `make_arrays` for the numbers that no step changes. Returns whether there were any."""
        values = {i: leaf.on_host() for i, leaf in enumerate(self.leaves) if leaf.is_setting}
        with uninterrupted():
            self.set_constants(values)
        return bool(values)

    def set_constants(self, values: dict[int, Any]) -> None:
        for i, value in values.items():
            leaf = self.leaves[i]
            if leaf.cell is not None:
                del self.storage[leaf.cell]
            self.leaves[i] = HeldLeaf(leaf.path, value, contents=hidden_values(value))
            self._trust(leaf)
            self.version += 1

    def commit(self, leaf: HeldLeaf, buffer: jax.Array, format: Format, given: Any) -> None:
        """Replace an array by one that all processes are known to share, and that the user gave as `given`."""
        assert leaf.cell is not None
        leaf.cell.commit(buffer, format)
        if leaf.is_number and type(given) in NUMBERS:
            leaf.given = given
        self._trust(leaf)

    def _trust(self, leaf: HeldLeaf) -> None:
        if self._unchecked is not None:
            self._unchecked.pop(leaf.path, None)

    def read(self, scope: Scope) -> Any:
        """The state as the step sees it."""
        return self.structure.unflatten(
            leaf.given if leaf.cell is None or isinstance(leaf.given, Variable) else scope.read(leaf.cell)
            for leaf in self.leaves
        )

    @contextmanager
    def guarding_constants(self, by: str) -> Iterator[None]:
        """Refuse a change in place to an object in the state, which would happen in the trace and never again."""
        before = [(leaf, hidden_values(leaf.given)) for leaf in self.leaves if leaf.cell is None]
        yield
        for leaf, values in before:
            if place := changed_place(leaf.given, values):
                kind = type(leaf.given).__name__
                raise ValueError(
                    f"{by} changes {kind}{place} in {quoted(leaf.path)}, but a {kind} is not a "
                    f"pytree, so the loop holds it as a constant. {REGISTER}"
                )


def is_array(value: Any) -> bool:
    return isinstance(
        value, Variable | jax.Array | np.ndarray | np.generic | Lazy | Placed | Promised | jax.ShapeDtypeStruct
    )


def as_array(path: str, value: Any) -> Any:
    if isinstance(value, jax.ShapeDtypeStruct):
        raise ValueError(f"{subject(path)} is only a shape. Give arrays, or a function that makes the state.")
    if isinstance(value, jax.Array) and value.is_deleted():
        raise ValueError(f"{subject(path)} has been donated or deleted. Give the loop live arrays.")
    if isinstance(value, Variable | jax.Array | Lazy | Placed | Promised):
        return value
    try:
        return narrowed(value, copy=False)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{subject(path)} {error}") from None


def _format_of_copy(copy: Variable, array: Any) -> Format:
    """From the options alone, since the copy's own leaf may be a tracer that is no longer valid."""
    shape = tuple(array.shape)[int(copy.synchronization == "on_read") :]
    return backing_of(copy).options.stored_format(shape, array.dtype)


def is_same(new: Any, old: Any) -> bool:
    comparable = type(new) is type(old) and not is_array(new)
    return new is old or (comparable and not hidden_array(new) and bool(new == old))
