"""A user's `layouts=` and `dims=` as plain data, which names mesh axes but no devices."""

from collections.abc import Iterator, Mapping
from typing import Any

from jax.sharding import NamedSharding, PartitionSpec

from meshloom._base.axes import parse_pairs
from meshloom._layout.formats import Spec, host_memory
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


def plain_or_none(rules: Any) -> Any:
    """None for rules that are tied to a number of devices, which the user then gives to `Loop` too."""
    try:
        return plain(rules)
    except ValueError:
        return None


def axes_of(layouts: Any, batch_layouts: Any) -> list[str]:
    """The batch axis, and then the other axes that plain layouts name."""
    axes = [(*batch_axes_of(layouts), *batch_axes_of(batch_layouts), "data")[0]]
    for rules in (layouts, batch_layouts):
        axes += [axis for _, axis in parse_pairs(rules, "")] if isinstance(rules, str) else _names(rules)
    return list(dict.fromkeys(axes))


def _names(rules: Any) -> Iterator[str]:
    if isinstance(rules, str):
        yield rules
    elif isinstance(rules, Mapping) and rules.keys() == KEPT_FIELDS:
        yield from _names(rules["spec"])
    elif isinstance(rules, Mapping | tuple):
        for value in rules.values() if isinstance(rules, Mapping) else rules:
            yield from _names(value)


def with_leaves_on_host(layouts: Any, specs: Mapping[str, Spec]) -> dict[str, Any]:
    """Plain layouts, behind a rule for each of these paths that keeps its split and puts it in the host's memory."""
    if isinstance(layouts, str):
        pairs = parse_pairs(layouts, "")
        axes = {name: tuple(axis for other, axis in pairs if other == name) for name, _ in pairs}
        layouts = {name: own if own[1:] else own[0] for name, own in axes.items()}
    elif layouts is not None and (not isinstance(layouts, Mapping) or layouts.keys() == KEPT_FIELDS):
        layouts = {"*": layouts}
    rules = {
        path: {"spec": tuple(x or None for x in spec), "whole": False, "memory": "pinned_host"}
        for path, spec in specs.items()
    }
    return rules | {pattern: rule for pattern, rule in (layouts or {}).items() if pattern not in rules}
