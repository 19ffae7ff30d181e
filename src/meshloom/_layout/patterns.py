"""Turn a user's `layouts=` and `dims=` into a sharding for each leaf."""

import difflib
import re
from collections.abc import Mapping, Sequence
from typing import Any

from jax.sharding import NamedSharding, PartitionSpec

from meshloom._base.axes import parse_pairs
from meshloom._layout.formats import Spec, to_partition_spec
from meshloom._layout.layout import Layout, read_spec, spec_on
from meshloom._layout.mesh import Mesh
from meshloom._layout.slots import find_weights, mirrors

# Models ship rules for this axis, and must also run on meshes that have none.
_OPTIONAL_AXIS = "model"
_RULES_EXAMPLE = "Rules look like 'batch:data,heads:model', with dims={pattern: names} naming the dimensions."


def resolve_layouts(
    paths: Sequence[str],
    shapes: Sequence[tuple[int, ...]],
    mesh: Mesh,
    layouts: Any,
    dims: Mapping[str, Any] | None = None,
    *,
    argument: str = "layouts",
) -> list[NamedSharding | None]:
    """The sharding on `mesh.jax_mesh` that the user asked for each leaf, or None where they did not.

    `argument` names the option in error messages.
    """
    rules = _path_rules(layouts, dims, mesh, argument)
    if not rules:
        return [None] * len(paths)
    shapes = [tuple(shape) for shape in shapes]
    weights = find_weights(paths, shapes)
    specs: dict[int, Spec | None] = {}
    for option, pattern, value in rules:
        matched = _matches(pattern, paths, option)
        leaves = [leaf for leaf in matched if leaf not in specs]
        # A rule is about the weights that it matches, not about their factored slots or stray scalars.
        arrays, inside = any(shapes[leaf] for leaf in matched), set(matched)
        for leaf in leaves:
            weight = weights.get(leaf)
            if (weight in inside and shapes[weight] != shapes[leaf]) or (arrays and not shapes[leaf]):
                specs[leaf] = None
                continue
            try:
                specs[leaf] = _spec_for(value, shapes[leaf], mesh, exact=option == "dims")
            except ValueError as error:
                larger = (other for other in matched if len(shapes[other]) > len(shapes[leaf]))
                if not any(mirrors(paths[leaf], paths[other]) for other in larger):
                    raise ValueError(f"{option}[{pattern!r}] does not fit {paths[leaf]!r}: {error}") from None
                specs[leaf] = None
    for slot, weight in weights.items():
        if slot not in specs and shapes[slot] == shapes[weight]:
            specs[slot] = specs.get(weight)
    found = (specs.get(leaf) for leaf in range(len(paths)))
    return [None if spec is None else NamedSharding(mesh.jax_mesh, to_partition_spec(spec)) for spec in found]


def rules_for(layouts: Any, paths: Sequence[str]) -> Any:
    """`layouts` less its patterns that match none of `paths`."""
    if not isinstance(layouts, Mapping):
        return layouts
    return {
        pattern: layout
        for pattern, layout in layouts.items()
        if not isinstance(pattern, str) or any(matches(pattern, path) for path in paths)
    }


def batch_axis_of(layouts: Any) -> str:
    """The axis of a rule for "batch", or else "data"."""
    rules = dict(parse_pairs(layouts, _RULES_EXAMPLE)) if isinstance(layouts, str) else layouts
    ruled = rules.get("batch") if isinstance(rules, Mapping) else None
    return ruled if isinstance(ruled, str) else "data"


def matches(pattern: str, path: str) -> bool:
    """Whether `pattern` matches the end of `path`, from the start of a key. `*` matches anything."""
    first, *others = (pattern if pattern.startswith(("/", "*")) else f"/{pattern}").split("*")
    text = f"/{path}"
    if not others:
        return text.endswith(first)
    position = 0
    for part in (first, *others[:-1]):
        position = text.find(part, position)
        if position < 0:
            return False
        position += len(part)
    return text.endswith(others[-1], position)


def _matches(pattern: Any, paths: Sequence[str], option: str) -> list[int]:
    if not isinstance(pattern, str):
        raise ValueError(f"The keys of {option}= are path patterns, such as '*/mlp/up', not {pattern!r}.")
    matched = [leaf for leaf, path in enumerate(paths) if matches(pattern, path)]
    if matched:
        return matched
    wanted = pattern.strip("*/")

    def likeness(path: str) -> float:
        end = "/".join(path.split("/")[-wanted.count("/") - 1 :])
        return max(difflib.SequenceMatcher(None, wanted, end).ratio(), 0.9 * (wanted in path))

    nearest = ", ".join(map(repr, sorted(paths, key=likeness, reverse=True)[:5])) or "none"
    raise ValueError(
        f"The pattern {pattern!r} in {option}= matches no leaf. The nearest paths: {nearest}. "
        "A pattern matches the end of a path, and * matches anything."
    )


def _spec_for(value: Any, shape: tuple[int, ...], mesh: Mesh, exact: bool) -> Spec:
    if isinstance(value, NamedSharding):
        value = value.spec
    if isinstance(value, Layout) and value.mesh is None:
        spec = spec_on(value, mesh)
        if spec is None:
            raise ValueError(
                f"{value!r} does not follow the axes of the mesh {mesh}. Name the axes, as in "
                "('data', None), or make a mesh whose axes and order of devices match it."
            )
    else:
        spec = read_spec(value.spec if isinstance(value, Layout) else value, mesh, optional=_OPTIONAL_AXIS)
    if len(spec) > len(shape) or (exact and len(spec) < len(shape)):
        raise ValueError(
            f"it is for {len(spec)} dimensions, but the leaf has the shape {shape}. "
            "Give one entry for each dimension, or narrow the pattern."
        )
    return spec + ((),) * (len(shape) - len(spec))


def _path_rules(layouts: Any, dims: Mapping[str, Any] | None, mesh: Mesh, argument: str) -> list[tuple[str, str, Any]]:
    """In order of precedence: the option that a pattern came from, the pattern and its layout."""
    if isinstance(layouts, str):
        pairs = parse_pairs(layouts, _RULES_EXAMPLE)
        if not dims and any(name != "batch" for name, _ in pairs):
            raise ValueError(f"{argument}={layouts!r} needs dims= as well. {_RULES_EXAMPLE}")
        # A name that comes twice is split over both axes.
        axes = {name: tuple(axis for other, axis in pairs if other == name) for name, _ in pairs}
        return _dimension_rules(axes, _dimension_names(dims or {}), mesh, argument)
    if isinstance(layouts, tuple | PartitionSpec | Layout | NamedSharding):
        layouts = {"*": layouts}
    if layouts is None and dims:
        raise ValueError(f"dims= names dimensions, but no {argument}= maps them to axes. {_RULES_EXAMPLE}")
    if layouts is not None and not isinstance(layouts, Mapping):
        raise ValueError(f"{argument}= is a dict such as {{'*/mlp/up': (None, 'model')}}, not {layouts!r}.")
    layouts = layouts or {}
    names = _dimension_names(dims or {})
    known = {name for entry in names.values() for name in entry}
    axes = {key: value for key, value in layouts.items() if key in known or (names and isinstance(value, str))}
    direct = [(argument, key, value) for key, value in layouts.items() if key not in axes]
    return direct + _dimension_rules(axes, names, mesh, argument)


def _dimension_names(dims: Mapping[str, Any]) -> dict[str, tuple[str | None, ...]]:
    if not isinstance(dims, Mapping) or not all(isinstance(v, str | tuple | list) for v in dims.values()):
        raise ValueError(f"dims= is a dict such as {{'*/mlp/up': ('embed', 'hidden')}}, not {dims!r}.")
    return {
        pattern: tuple(re.findall(r"[^\s,;]+", names) if isinstance(names, str) else names)
        for pattern, names in dims.items()
    }


def _dimension_rules(
    axes: Mapping[Any, Any], names: Mapping[str, tuple[str | None, ...]], mesh: Mesh, argument: str
) -> list[tuple[str, str, Any]]:
    known = sorted({name for entry in names.values() for name in entry if name})
    for name, axis in axes.items():
        try:
            read_spec((axis,), mesh, optional=_OPTIONAL_AXIS)
        except ValueError as error:
            raise ValueError(f"The rule for the dimension {name!r} in {argument}= is wrong: {error}") from None
        # One set of rules may serve several models, so a spare rule is an error only if it looks like a slip.
        spare = name not in known and name != "batch"
        if spare and (axes.keys().isdisjoint(known) or difflib.get_close_matches(name, known, cutoff=0.75)):
            raise ValueError(f"{argument}= has a rule for {name!r}, but dims= names only {', '.join(known)}.")
    return [("dims", pattern, tuple(axes.get(name) for name in entry)) for pattern, entry in names.items()]
