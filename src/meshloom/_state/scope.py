"""Trace a function that reads and writes variables, with their cells as explicit inputs and outputs."""

import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import jax

from meshloom._graph.levels import trace_level
from meshloom._layout.constraint import Remarks, collecting
from meshloom._layout.formats import zeros
from meshloom._state.cell import Cell, abandon

# JAX caches the trace of an inner `jit` or `scan`, with whatever it closed over. This context is part of
# the cache's key, and changes whenever a value that such a trace has read goes out of date.
_cache_key = jax.make_user_context(None)
_fresh_keys = itertools.count(1)


class _Generation(threading.local):
    key = 0
    captured = False
    """Whether an inner transformation has read a variable under `key`."""


_generation = _Generation()
_current: ContextVar["Scope | None"] = ContextVar("meshloom_scope", default=None)


def forget_inner_traces() -> None:
    """Keep the next scope from reusing a `jit`'s trace, which may depend on a mesh or a microbatch count."""
    _generation.captured = True


def current_scope() -> "Scope | None":
    return _current.get()


class Scope:
    """The traced values of the cells that a function has written so far, over those that it started from."""

    def __init__(self) -> None:
        self.written: dict[Cell, jax.Array] = {}

    def initial(self, cell: Cell) -> jax.Array:
        """The value that `cell` had when the scope began."""
        raise NotImplementedError

    def announce(self, cell: Cell) -> None:
        """Note a cell that the function has just created."""
        raise NotImplementedError

    def peek(self, cell: Cell) -> jax.Array:
        return self.written[cell] if cell in self.written else self.initial(cell)

    def read(self, cell: Cell) -> jax.Array:
        if trace_level() != self._level:
            _generation.captured = True
        return self.peek(cell)

    def write(self, cell: Cell, value: jax.Array) -> None:
        self.check_level()
        self.written[cell] = value
        self.expire_inner_traces()

    def check_level(self) -> None:
        if trace_level() != self._level:
            raise ValueError(
                "A variable cannot be written inside an inner jit, grad, vmap, scan, cond or checkpoint: "
                "the write would be lost. Return the value from that function (has_aux=True, for grad) "
                "and assign it outside; for a conditional write, assign jnp.where(condition, new, variable)."
            )

    @contextmanager
    def entered(self) -> Iterator[None]:
        outer = current_scope()
        self._level = trace_level()
        self._key: int | None = None
        token = _current.set(self)
        try:
            with ExitStack() as self._contexts:
                self.expire_inner_traces()
                yield
        finally:
            _current.reset(token)
            if outer is not None:
                outer.expire_inner_traces()

    def expire_inner_traces(self) -> None:
        if _generation.captured or not _generation.key:
            _generation.key, _generation.captured = next(_fresh_keys), False
        if self._key != _generation.key:
            self._key = _generation.key
            self._contexts.enter_context(_cache_key(self._key))


class Nested(Scope):
    """For a function that is traced apart. Its caller then makes its writes in the scope round it."""

    def __init__(self, outer: Scope) -> None:
        super().__init__()
        self._outer = outer

    def initial(self, cell: Cell) -> jax.Array:
        return self._outer.read(cell)

    def announce(self, cell: Cell) -> None:
        self._outer.announce(cell)


class _Attempt(Scope):
    """One trace of a function. It counts only if every cell that it touched was among its inputs."""

    def __init__(self, cells: Sequence[Cell], born_before: Sequence[Cell]) -> None:
        super().__init__()
        self.cells = list(cells)
        self.inputs: dict[Cell, jax.Array] = {}
        self.missing: dict[Cell, None] = {}
        self.born: list[Cell] = []
        self.reborn: set[Cell] = set()
        self.unclaimed = dict.fromkeys(born_before)

    def announce(self, cell: Cell) -> None:
        self.born.append(cell)

    def initial(self, cell: Cell) -> jax.Array:
        self.unclaimed.pop(cell, None)
        if cell in self.inputs or self._succeed(cell):
            return self.inputs[cell]
        self.missing[cell] = None
        return zeros(cell.format.shape, cell.format.dtype)

    def write(self, cell: Cell, value: jax.Array) -> None:
        if cell not in self.written:
            self.initial(cell)
        if cell in self.reborn:
            raise ValueError(
                "This function creates a variable and writes to it on every call, but it is compiled once. "
                "Create the variable outside the function, or give it its final value when you create it."
            )
        super().write(cell, value)

    def _succeed(self, cell: Cell) -> bool:
        """Give a cell made in this trace the input of a like one that was made in the last trace."""
        if cell not in self.born:
            return False
        for old in self.unclaimed:
            if _abstract(old) == _abstract(cell):
                del self.unclaimed[old]
                abandon(old)
                self.inputs[cell] = self.inputs.pop(old)
                self.cells[self.cells.index(old)] = cell
                self.reborn.add(cell)
                return True
        return False


@dataclass(frozen=True)
class Traced:
    """`jaxpr` maps (the cells' values, the flat arguments) to (their new values, the flat results)."""

    jaxpr: Any
    cells: list[Cell]
    results: Any
    """The function's result, with a `ShapeDtypeStruct` for each leaf."""
    written: frozenset[Cell] = frozenset()
    remarks: Remarks = field(default_factory=Remarks)


_MAX_ATTEMPTS = 8


def trace(fn: Callable[..., Any], cells: Sequence[Cell], args: Sequence[Any]) -> Traced:
    """Trace `fn(*args)`. The result's cells are `cells`, then any others that `fn` turned out to touch.

    `fn` is traced again for as long as it touches new cells.
    """
    scope = _Attempt(cells, ())
    written: set[Cell] = set()
    remarks = Remarks()  # Of every attempt, since a later one may reuse the trace of an inner `jit`.
    for _ in range(_MAX_ATTEMPTS):
        written.clear()

        def threaded(values: list[jax.Array], *args: Any, scope: _Attempt = scope) -> Any:
            scope.inputs.update(zip(scope.cells, values, strict=True))
            with scope.entered(), collecting(remarks):
                results = fn(*args)
            values = [scope.peek(cell) for cell in scope.cells]
            written.update(scope.written)
            scope.inputs.clear()  # Tracers must not outlive their trace.
            scope.written.clear()
            return values, results

        values = [_abstract(cell) for cell in scope.cells]
        jaxpr, (_, results) = jax.make_jaxpr(threaded, return_shape=True)(values, *args)
        if not scope.missing:
            return Traced(jaxpr, scope.cells, results, frozenset(written), remarks)
        known = scope.cells + [cell for cell in scope.missing if cell not in scope.cells]
        scope = _Attempt(known, [cell for cell in scope.born if cell in scope.missing or cell in scope.reborn])
    raise ValueError(
        "This function uses different variables each time that it is traced, so it cannot be compiled. "
        "Create its variables once, outside it."
    )


def _abstract(cell: Cell) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(cell.format.shape, cell.format.dtype, weak_type=cell.weak)
