"""PyTorch's tensors share memory and change in place. These follow that, with a new value for each change."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from meshloom._torch.program import Op, Place, Value, results_of
from meshloom._torch.table import TABLE, Like, Lowering, carrying, is_inexact

_CARRYING = Lowering(lambda value, /, other: carrying(value, other))


@dataclass(frozen=True)
class View:
    name: str
    lowering: Lowering
    others: tuple[tuple[str, Any], ...]
    likes: tuple[Like, ...]
    index: int = 0


@dataclass(eq=False)
class Tensor:
    value: Value
    base: "Tensor | None" = None
    view: View | None = None
    seen: Value | None = None
    """The value that `base` had when `value` was made from it."""


class Builder:
    """Adds operations at `place`, but none that does nothing."""

    def __init__(self) -> None:
        self.ops: list[Op] = []
        self.place = Place()

    def add(
        self, name: str, lowering: Lowering, first: Any, others: dict[str, Any], likes: Any, fault: str | None = None
    ) -> list[Value]:
        if isinstance(first, Value) and [first.like] == list(likes) and _does_nothing(name, first, others):
            return [first]
        outputs = [Value(like.shape, like.dtype) for like in likes]
        self.ops.append(Op(name, lowering, first, others, outputs, self.place, fault))
        return outputs

    def plain(self, name: str, first: Value, like: Like, **others: Any) -> Value:
        return self.add(name, TABLE[name][0], first, others, [like])[0]

    def detached(self, tensor: Tensor) -> Tensor:
        base = self.read(tensor)
        view = View("detach", TABLE["detach"][0], (), (base.like,))
        return Tensor(self.plain("detach", base, base.like), tensor, view, base)

    def carrying(self, value: Value, other: Value) -> Value:
        return self.add("carrying", _CARRYING, value, {"other": other}, [value.like])[0] if is_inexact(value) else value

    def read(self, tensor: Tensor) -> Value:
        if tensor.base and (view := tensor.view) and (now := self.read(tensor.base)) is not tensor.seen:
            if view.name == "detach":
                tensor.value = self.carrying(now, tensor.value)
            else:
                tensor.value = self.add(view.name, view.lowering, now, dict(view.others), view.likes)[view.index]
            tensor.seen = now
        return tensor.value

    def write(self, tensor: Tensor, value: Value) -> None:
        tensor.value = value = self.plain("reshape", value, tensor.value.like)
        if not tensor.base or not (view := tensor.view):
            return
        base = self.read(tensor.base)
        if view.name == "detach":
            value = self.carrying(value, base)
        elif view.name in ("slice", "select"):
            value = self.plain(f"{view.name}_scatter", base, base.like, src=value, **dict(view.others))
        elif view.name != "reshape":
            (value,) = self.add("write_view", _WRITE_VIEW, base, {"value": value, "view": view}, [base.like])
        self.write(tensor.base, value)
        tensor.seen = tensor.base.value


def _does_nothing(name: str, first: Value, others: dict[str, Any]) -> bool:
    if name in ("add", "sub", "mul", "div"):
        return others["other"] == (name in ("mul", "div")) and not others.get("rounding_mode")
    if name == "dropout":
        return others["key"] is None
    return name in ("reshape", "expand", "slice") or (name == "detach" and not is_inexact(first))


def _write_view(base: jax.Array, /, value: jax.Array, view: View) -> jax.Array:
    """The view of the elements' numbers says where each of its own lies."""
    if value.dtype != base.dtype:
        raise ValueError("a tensor is changed through a view of another type; make a new one instead")
    numbers = jnp.arange(base.size).reshape(base.shape)
    outputs = [Value(like.shape, numbers.dtype) for like in view.likes]
    op = Op(view.name, view.lowering, Value(base.shape, numbers.dtype), dict(view.others), outputs)
    places = results_of(op, lambda _: numbers)[view.index]
    return base.ravel().at[places].set(value, unique_indices=True).reshape(base.shape)


_WRITE_VIEW = Lowering(_write_view)
