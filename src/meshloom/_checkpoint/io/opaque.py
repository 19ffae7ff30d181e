"""Look inside objects that are no pytrees, for the state that JAX cannot see there."""

from collections import deque
from collections.abc import Iterator
from functools import cached_property
from types import FunctionType, MethodType, ModuleType
from typing import Any

import jax
import numpy as np

from meshloom._checkpoint.holders import ArrayHolder
from meshloom._layout.formats import Placed
from meshloom._layout.layout import Layout
from meshloom._layout.mesh import Mesh

REGISTER = "Register its class, as with jax.tree_util.register_dataclass, or use a dict."

_NUMBERS = (int, float, complex, np.number, np.bool_)
# Code, and descriptions of devices. What they hold is never a model's state.
_SEALED = (type, ModuleType, FunctionType, MethodType, Mesh, Layout, jax.sharding.Mesh, jax.sharding.Sharding)


def hidden_array(leaf: Any) -> str | None:
    """Where the object holds an array, such as ".layers[0].w", if it does."""
    return next((place for place, value in _parts(leaf) if _is_array(value)), None)


def hidden_values(leaf: Any) -> dict[str, Any]:
    """The numbers and arrays inside the object, by place."""
    return {place: value for place, value in _parts(leaf) if isinstance(value, _NUMBERS) or _is_array(value)}


def changed_place(leaf: Any, before: dict[str, Any]) -> str | None:
    """Where the object differs from its earlier `hidden_values`. Entries that a cache adds do not count."""
    for place, value in hidden_values(leaf).items():
        old = before.get(place, value)
        if isinstance(value, jax.core.Tracer):
            return place
        if old is not value and (_is_array(old) or _is_array(value) or old != value):
            return place
    return None


def _is_array(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind not in "OSU"
    return isinstance(value, jax.Array | jax.ShapeDtypeStruct | ArrayHolder | Placed)


def _parts(leaf: Any) -> Iterator[tuple[str, Any]]:
    waiting, seen = deque([("", leaf)]), set()
    while waiting:
        place, holder = waiting.popleft()
        if id(holder) not in seen and not isinstance(holder, (*_SEALED, *_NUMBERS, str)) and not _is_array(holder):
            seen.add(id(holder))
            parts = [(place + name, value) for name, value in _members(holder)]
            yield from parts
            waiting.extend(parts)


def _members(holder: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(holder, dict):
        yield from ((f"[{key!r}]", value) for key, value in holder.items())
    elif isinstance(holder, list | tuple | deque):
        yield from ((f"[{index}]", value) for index, value in enumerate(holder))
    for name, value in getattr(holder, "__dict__", {}).items():
        if not isinstance(getattr(type(holder), name, None), cached_property):
            yield f".{name}", value
    for base in type(holder).__mro__:
        slots = vars(base).get("__slots__", ())
        for name in [slots] if isinstance(slots, str) else slots:
            if not name.startswith("__"):
                yield f".{name}", getattr(holder, name, None)
