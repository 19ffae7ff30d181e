"""A module's forward pass as a list of operations with no side effects, and how to run one."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from meshloom._torch.table import KEPT, Like, Lowering, wide


class Source(NamedTuple):
    kind: Literal["params", "buffers", "inputs", "constants", "keys"]
    name: str | int
    part: int | slice | None = None
    """Of a stack."""


@dataclass(eq=False)
class Value:
    shape: tuple[int, ...]
    dtype: Any
    maker: "Op | None" = field(default=None, repr=False)
    source: Source | None = None

    @property
    def like(self) -> Like:
        return Like(self.shape, self.dtype)

    def made_by(self, *names: str) -> "Op | None":
        return self.maker if self.maker and self.maker.name in names else None


class Place(NamedTuple):
    """Where in the user's code an operation is."""

    line: str = ""
    blocks: tuple[tuple[str, str], ...] = ()
    """For each numbered module round it, from the outside in: the path of its list, and a name for this call."""
    classes: tuple[str, ...] = ()


@dataclass(eq=False)
class Op:
    name: str
    lowering: Lowering
    first: Any
    others: dict[str, Any]
    """Like `first`, each is a `Value`, a constant, or tuples of these."""
    outputs: list[Value]
    place: Place = field(default_factory=Place)
    fault: str | None = None
    """Why it cannot run. That matters only if its result is needed."""

    def __post_init__(self) -> None:
        for value in self.outputs:
            value.maker = self

    def inputs(self) -> list[Value]:
        return list(values_in((self.first, *self.others.values())))

    def become(self, name: str, lowering: Lowering, first: Any, **others: Any) -> None:
        self.name, self.lowering, self.first, self.others = name, lowering, first, others


def values_in(argument: Any) -> Iterator[Value]:
    if isinstance(argument, Value):
        yield argument
    elif type(argument) is tuple:
        for each in argument:
            yield from values_in(each)


def mapped(function: Callable[[Value], Any], argument: Any) -> Any:
    if isinstance(argument, Value):
        return function(argument)
    return tuple(mapped(function, each) for each in argument) if type(argument) is tuple else argument


def needed(ops: Sequence[Op], outputs: Iterable[Value]) -> list[Op]:
    wanted, kept = set(outputs), []
    for op in reversed(ops):
        if not wanted.isdisjoint(op.outputs):
            kept.append(op)
            wanted.update(op.inputs())
    return kept[::-1]


def read_from_outside(ops: Sequence[Op]) -> list[Value]:
    made = {value for op in ops for value in op.outputs}
    return list(dict.fromkeys(value for op in ops for value in op.inputs() if value not in made))


class Arrays(dict[Value, Any]):
    """What each value is in one run. One with a source is looked up in `given`, by its kind and name."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self._given = given

    def __missing__(self, value: Value) -> Any:
        assert value.source, f"{value.maker and value.maker.name} gave no such result"
        kind, name, part = value.source
        array = self._given[kind][name]
        if kind != "keys":
            array = jax.numpy.asarray(array).astype(value.dtype)
        self[value] = array if part is None or part == slice(0, len(array), 1) else array[part]
        return self[value]


def run(ops: Sequence[Op], arrays: dict[Value, Any], outputs: Sequence[Value]) -> list[jax.Array]:
    for op in ops:
        try:
            results = results_of(op, arrays.__getitem__)
        except Exception as error:
            error.add_note(f"In PyTorch's {op.name}, at {op.place.line or 'an unknown line'}")
            raise
        arrays.update((value, x) for value, x in zip(op.outputs, results, strict=True) if x is not None)
    return [arrays[value] for value in outputs]


def results_of(op: Op, array_of: Callable[[Value], Any]) -> list[Any]:
    lowering = op.lowering

    def operand(value: Value) -> Any:
        if lowering.operands is None or value.dtype is None:
            return array_of(value)
        dtype = op.outputs[0].dtype
        return array_of(value).astype(wide(dtype) if lowering.operands == "wide" else dtype)

    others = {name: mapped(operand, argument) for name, argument in op.others.items()}
    if lowering.asks_for("like"):
        others["like"] = op.outputs[0].like
    made = lowering.function(mapped(operand, op.first), **others)
    results = list(made) if isinstance(made, tuple | list) else [made]
    shapes = [value.shape if x is None else np.shape(x) for x, value in zip(results, op.outputs, strict=False)]
    if len(results) != len(op.outputs) or shapes != [value.shape for value in op.outputs]:
        raise ValueError(
            f"the JAX function for {op.name} gave results of the shapes {[np.shape(x) for x in results]}, "
            f"where PyTorch's have {[value.shape for value in op.outputs]}"
        )
    results = [
        None if x is None else jax.lax.convert_element_type(x, value.dtype)
        for x, value in zip(results, op.outputs, strict=True)
    ]
    return [checkpoint_name(x, KEPT) for x in results] if lowering.is_costly else results


def as_function(ops: Sequence[Op], inputs: Sequence[Value], outputs: Sequence[Value]) -> Callable[..., list[Any]]:
    return lambda *arrays: run(ops, dict(zip(inputs, arrays, strict=True)), outputs)
