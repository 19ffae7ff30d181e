"""A module's nested arguments and results."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
import torch
from torch.utils import _pytree

from meshloom._torch.arrays import as_array, narrowed, torch_type
from meshloom._torch.outputs import Absent, Fields


class Arguments:
    """PyTorch flattens them, since JAX would sort a dict that the module may go through in order."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        plain = _pytree.tree_map(lambda x: dict(x) if isinstance(x, Mapping) else x, (args, kwargs))
        leaves, self._structure = _pytree.tree_flatten(plain)
        leaves = [as_array(x, "An input") if isinstance(x, torch.Tensor) else x for x in leaves]
        leaves = [narrowed(np.asarray(x), "An input") if isinstance(x, np.ndarray | np.generic) else x for x in leaves]
        self.arrays = [x for x in leaves if isinstance(x, jax.Array | np.ndarray)]
        self._outline = tuple(
            jax.ShapeDtypeStruct(x.shape, x.dtype) if isinstance(x, jax.Array | np.ndarray) else _constant(x)
            for x in leaves
        )

    @property
    def signature(self) -> tuple[Any, ...]:
        return repr(self._structure), self._outline, tuple(map(type, self._outline))

    def examples(self, device: Any) -> tuple[Any, ...]:
        return tuple(
            torch.empty(x.shape, dtype=(dtype := torch_type(x.dtype)), device=device).requires_grad_(
                dtype.is_floating_point
            )
            for x in self.arrays
        )

    def holding(self, tensors: list[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        each = iter(tensors)
        leaves = [next(each) if isinstance(x, jax.ShapeDtypeStruct) else x for x in self._outline]
        return _pytree.tree_unflatten(leaves, self._structure)


def _constant(leaf: object) -> object:
    if leaf is None or isinstance(leaf, bool | int | float | str | torch.dtype) or callable(leaf):
        return leaf
    raise TypeError(
        f"A module's arguments are arrays, numbers, strings and None, in tuples, lists and dicts, not a "
        f"{type(leaf).__name__}. Build that inside the module's forward."
    )


@dataclasses.dataclass(frozen=True)
class Slot:
    """Stands for a tensor among the results."""

    index: int


def outline_of(result: Any, slot: Callable[[Any], Slot]) -> Any:
    """The same results in containers that JAX knows, with slots for the tensors."""
    if isinstance(result, torch.Tensor):
        return slot(result)
    if result is None or isinstance(result, bool | int | float | str):
        return result
    if isinstance(result, Mapping):
        items = {name: outline_of(x, slot) for name, x in result.items()}
        return items if type(result) is dict else Fields(items)
    if dataclasses.is_dataclass(result):
        return Fields(
            {field.name: outline_of(getattr(result, field.name), slot) for field in dataclasses.fields(result)}
        )
    if isinstance(result, tuple | list):
        parts = [outline_of(x, slot) for x in result]
        if hasattr(result, "_fields"):
            return type(result)(*parts)
        return tuple(parts) if isinstance(result, tuple) else parts
    return Absent(type(result).__name__)
