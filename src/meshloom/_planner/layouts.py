"""A user's `layouts=` and `dims=` as plain data, which names mesh axes but no devices."""

from collections.abc import Iterator, Mapping
from typing import Any

from jax.sharding import NamedSharding, PartitionSpec

from meshloom._base.axes import parse_pairs
from meshloom._layout.formats import host_memory
from meshloom._layout.layout import Layout
from meshloom._layout.patterns import KEPT_FIELDS, batch_axes_of, is_replicated


def plain(rules: Any) -> Any:
    """Dicts, tuples, strings and None, whether from the user's objects or from JSON."""
    if is_replicated(rules) or host_memory(rules):
        return {"spec": plain(rules.spec), "whole": is_replicated(rules), "memory": host_memory(rules)}
    if isinstance(rules, Layout) and rules.mesh is None:
        raise ValueError(
            f"{rules!r} is for a fixed number of devices, but a plan tries several meshes. "
            "Name the axes instead, as in (None, 'model')."
        )
    if isinstance(rules, Layout | NamedSharding):
        return plain(rules.spec)
    if isinstance(rules, Mapping):
        return {pattern: plain(value) for pattern, value in rules.items()}
    return tuple(map(plain, rules)) if isinstance(rules, tuple | list | PartitionSpec) else rules


def axes_of(layouts: Any) -> tuple[str, list[str]]:
    """The batch axis, and the other axes that plain layouts name."""
    batch = (*batch_axes_of(layouts), "data")[0]
    named = [axis for _, axis in parse_pairs(layouts, "")] if isinstance(layouts, str) else _names(layouts)
    return batch, [axis for axis in dict.fromkeys(named) if axis != batch]


def _names(rules: Any) -> Iterator[str]:
    if isinstance(rules, str):
        yield rules
    elif isinstance(rules, Mapping) and rules.keys() == KEPT_FIELDS:
        yield from _names(rules["spec"])
    elif isinstance(rules, Mapping | tuple):
        for value in rules.values() if isinstance(rules, Mapping) else rules:
            yield from _names(value)
