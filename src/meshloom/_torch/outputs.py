"""What stands for a module's results where JAX has no container for them."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import jax


@jax.tree_util.register_pytree_with_keys_class
class Fields(dict[str, Any]):
    """A dataclass, or an output of Transformers. A field is read by attribute, by name or by position."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"The module's result has no {name!r}, only {list(self)}.")
        return self[name]

    def __getitem__(self, key: Any) -> Any:
        is_position = isinstance(key, int | slice) and key not in list(self)
        return tuple(self.values())[key] if is_position else super().__getitem__(key)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[str, ...]]:
        return [(jax.tree_util.DictKey(name), x) for name, x in self.items()], tuple(self)

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], values: Iterable[Any]) -> "Fields":
        return cls(zip(names, values, strict=True))


@jax.tree_util.register_static
@dataclass(frozen=True)
class Absent:
    """In place of an object such as a cache, which only PyTorch could use."""

    kind: str
