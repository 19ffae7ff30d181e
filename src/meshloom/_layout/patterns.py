"""Turn a user's `layouts=` and `dims=` into a sharding for each leaf."""

import difflib
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from meshloom._base.axes import parse_pairs
from meshloom._layout.cores import CORES, finer_mesh, numbering_text, on_cores
from meshloom._layout.formats import Spec, axes_in, host_memory, to_partition_spec, to_spec
from meshloom._layout.layout import Layout, NamedSpec
from meshloom._layout.mesh import Mesh
from meshloom._layout.shardings import read_spec, spec_on
from meshloom._layout.slots import find_weights, mirrors
from meshloom._layout.tiling import ONE_DEVICE
from meshloom._layout.xla_forms import tiling_of

Rule = Layout | NamedSharding | NamedSpec
Layouts = Rule | Mapping[str, Any]
"""A rule for each pattern or name of a dimension, one rule for every leaf, or text such as "heads:model"."""
Dims = Mapping[str, str | Sequence[str | None]]
"""For each pattern, the names of its dimensions."""

# Models ship rules for these axes, and must also run on meshes that lack them.
OPTIONAL_AXES = ("model", "expert")
KEPT_FIELDS = frozenset(["spec", "whole", "memory"])
"""The keys of a layout that is whole or on the host, as plain data for a plan."""
_RULES_EXAMPLE = "Rules look like 'batch:data,heads:model', with dims={pattern: names} naming the dimensions."


@dataclass(frozen=True)
class Asked:
    """What a rule asks for a leaf."""

    spec: Spec
    whole: bool = False
    """Whether it is to stay whole on each device, as opposed to being split over no model axis."""
    memory: str | None = None
    finer: bool = False
    """Whether `spec` names the axes of the finer mesh."""

    def mesh_for(self, mesh: jax.sharding.Mesh) -> jax.sharding.Mesh:
        return finer_mesh(mesh) if self.finer else mesh


class _FromDims(tuple[Any, ...]):
    """A layout that was worked out from the names of its dimensions."""


def resolve_layouts(
    paths: Sequence[str],
    shapes: Sequence[tuple[int, ...]],
    mesh: Mesh,
    layouts: Layouts,
    dims: Dims | None = None,
    *,
    argument: str = "layouts",
    rows: tuple[str, ...] = (),
) -> list[NamedSharding | None]:
    """The sharding on the mesh or its finer mesh that the user asked for each leaf, or None where they did not."""
    found = resolve_rules(paths, shapes, mesh, layouts, dims, argument=argument, rows=rows)
    return [NamedSharding(x.mesh_for(mesh.jax_mesh), to_partition_spec(x.spec)) if x else None for x in found]


def resolve_rules(
    paths: Sequence[str],
    shapes: Sequence[tuple[int, ...]],
    mesh: Mesh,
    layouts: Layouts,
    dims: Dims | None = None,
    *,
    argument: str = "layouts",
    skipped: Collection[str] = (),
    rows: tuple[str, ...] = (),
) -> list[Asked | None]:
    """`argument` names the option in error messages. The patterns of `dims` that are `skipped` are for another tree.

    In a batch, the axes `rows` give each replica its share before a form that is for one replica cuts that.
    """
    rules = [rule for rule in path_rules(layouts, dims, mesh, argument) if rule[0] != "dims" or rule[1] not in skipped]
    if not rules:
        return [None] * len(paths)
    shapes = [tuple(shape) for shape in shapes]
    weights = find_weights(paths, shapes)
    specs: dict[int, Asked | None] = {}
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
                specs[leaf] = _fitted(value, shapes[leaf], mesh, rows, exact=option == "dims")
            except ValueError as error:
                larger = (other for other in matched if len(shapes[other]) > len(shapes[leaf]))
                if not any(mirrors(paths[leaf], paths[other]) for other in larger):
                    raise ValueError(f"{option}[{pattern!r}] does not fit {paths[leaf]!r}: {error}") from None
                specs[leaf] = None
    for slot, weight in weights.items():
        if slot not in specs and shapes[slot] == shapes[weight]:
            specs[slot] = specs.get(weight)
    return [specs.get(leaf) for leaf in range(len(paths))]


def rules_for(layouts: Layouts, paths: Sequence[str]) -> Any:
    """`layouts` less its patterns that match none of `paths`."""
    if not isinstance(layouts, Mapping):
        return layouts
    return {
        pattern: layout
        for pattern, layout in layouts.items()
        if not isinstance(pattern, str) or matching(pattern, paths)
    }


def batch_axes_of(layouts: Layouts) -> tuple[str, ...]:
    """The axes of the rules for "batch"."""
    if isinstance(layouts, str):
        return tuple(axis for name, axis in parse_pairs(layouts, _RULES_EXAMPLE) if name == "batch")
    ruled = layouts.get("batch") if isinstance(layouts, Mapping) else None
    return (ruled,) if isinstance(ruled, str) else ()


def read_axes(given: Any, mesh: Mesh, option: str, what: str) -> tuple[str, ...]:
    """An option that names one axis of `mesh`, or several."""
    axes = (given,) if isinstance(given, str) else tuple(given) if isinstance(given, tuple | list) else ()
    if not axes or not all(isinstance(axis, str) for axis in axes) or len(set(axes)) < len(axes):
        raise ValueError(
            f"{option}= takes an axis, or a tuple of different ones such as ('replica', 'data'), not {given!r}."
        )
    for axis in axes:
        if axis not in mesh.shape:
            raise ValueError(f"The mesh {mesh} has no axis {axis!r} to split {what} over. Name one with {option}=.")
    return axes


def axes_named(batch_layouts: Layouts, mesh: Mesh) -> set[str]:
    """Every axis that the layouts of a batch use."""
    axes: set[str] = set()
    for option, pattern, value in path_rules(batch_layouts, None, mesh, "batch_layouts"):
        try:
            asked = _read_layout(value, mesh)
        except ValueError as error:
            raise ValueError(f"{option}[{pattern!r}] is wrong: {error}") from None
        axes.update(axis if axis in mesh.shape else CORES for axis in axes_in(asked.spec))
    return axes


def batch_patterns(dims: Dims | None, state: Sequence[str]) -> list[str]:
    """The patterns of `dims` that match no leaf of the state, and have the name "batch" or names that go with it."""
    names = dimension_names(dims or {})
    spare = [p for p in names if isinstance(p, str) and not any(matches(p, path) for path in state)]
    of_batch = {None, *(name for pattern in spare if "batch" in names[pattern] for name in names[pattern])}
    return [pattern for pattern in spare if any(names[pattern]) and of_batch.issuperset(names[pattern])]


def layouts_of_batch(
    batch_layouts: Layouts, layouts: Layouts, dims: Dims, patterns: Sequence[str], axes: Sequence[str], mesh: Mesh
) -> dict[str, Any]:
    """`batch_layouts` with a rule added for each of these patterns of `dims`. "batch" is on `axes`."""
    own = isinstance(batch_layouts, str)
    given = {} if own else {pattern: x for _, pattern, x in path_rules(batch_layouts, None, mesh, "batch_layouts")}
    names = dimension_names(dims)
    rules = (
        path_rules(batch_layouts, dims, mesh, "batch_layouts")
        if own
        else path_rules(layouts or {}, dims, mesh, "layouts")
    )
    for option, pattern, spec in rules:
        if option == "dims" and pattern in patterns:
            entries = (
                tuple(axes) if name == "batch" else entry for name, entry in zip(names[pattern], spec, strict=True)
            )
            # A batch that is one array has no path, and goes by this name.
            given.setdefault("*" if pattern == "batch" else pattern.removeprefix("batch/"), _FromDims(entries))
    return given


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


def matching(pattern: str, paths: Sequence[str]) -> list[int]:
    """The leaves that `pattern` names, or failing that those in a subtree that it names."""
    for each in (pattern, f"{pattern}/*"):
        if matched := [leaf for leaf, path in enumerate(paths) if matches(each, path)]:
            return matched
    return []


def _matches(pattern: Any, paths: Sequence[str], option: str) -> list[int]:
    if not isinstance(pattern, str):
        raise ValueError(f"The keys of {option}= are path patterns, such as '*/mlp/up', not {pattern!r}.")
    if matched := matching(pattern, paths):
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


def _fitted(value: Any, shape: tuple[int, ...], mesh: Mesh, rows: tuple[str, ...], exact: bool) -> Asked:
    asked = _read_layout(value, mesh, rows if shape else ())
    if len(asked.spec) > len(shape) or (exact and len(asked.spec) < len(shape)):
        raise ValueError(
            f"it is for {len(asked.spec)} dimensions, but the leaf has the shape {shape}. "
            "Give one entry for each dimension, or narrow the pattern."
        )
    return replace(asked, spec=to_spec(asked.spec, len(shape)))


def is_replicated(layout: Any) -> bool:
    """Whether it is `Layout.replicated`, in either form."""
    return isinstance(layout, Layout) and layout == Layout.replicated(layout.mesh)


def written_spec(value: Any) -> Any:
    """The axes of each dimension as a rule names them, whether or not the mesh has them."""
    if isinstance(value, Mapping) and value.keys() == KEPT_FIELDS:
        value = value["spec"]
    spec = value.spec if isinstance(value, Layout | NamedSharding) else value
    return () if spec is None else (spec,) if isinstance(spec, str) else spec


def _read_layout(value: Any, mesh: Mesh, rows: tuple[str, ...] = ()) -> Asked:
    if isinstance(value, Layout) and value.mesh is None:
        return _read_form(value, mesh, rows)
    spec = read_spec(written_spec(value), mesh, optional=OPTIONAL_AXES)
    if isinstance(value, Mapping):
        return Asked(spec, value["whole"], value["memory"])
    return Asked(spec, is_replicated(value), host_memory(value))


def _read_form(layout: Layout, mesh: Mesh, rows: tuple[str, ...]) -> Asked:
    if found := on_cores(tiling_of(layout), mesh.shape, rows):
        first, *others = found.spec or [()]
        spec = ((*rows, *first), *others) if rows else found.spec
        return Asked(spec, whole=tiling_of(layout).kind == ONE_DEVICE, finer=found.finer)
    if (on_all := spec_on(layout, mesh)) is None:
        raise ValueError(
            f"{layout!r} does not follow the axes of the mesh {mesh}. {numbering_text(mesh.shape)} Name the axes, "
            "as in ('data', None), or make a mesh whose axes and order of devices match it."
        )
    return Asked(on_all, is_replicated(layout))


def axes_for_names(layouts: Layouts, names: Mapping[str, tuple[str | None, ...]]) -> dict[str, Any]:
    """The rules that are for names of dimensions, as opposed to paths."""
    if isinstance(layouts, str):
        pairs = parse_pairs(layouts, _RULES_EXAMPLE)
        # A name that comes twice is split over both axes.
        return {name: tuple(axis for other, axis in pairs if other == name) for name, _ in pairs}
    if not isinstance(layouts, Mapping):
        return {}
    known = {name for entry in names.values() for name in entry}
    return {key: value for key, value in layouts.items() if key in known or (names and isinstance(value, str))}


def path_rules(layouts: Layouts, dims: Dims | None, mesh: Mesh, argument: str) -> list[tuple[str, str, Any]]:
    """In order of precedence: the option that a pattern came from, the pattern and its layout."""
    if isinstance(layouts, str):
        axes = axes_for_names(layouts, {})
        if not dims and axes.keys() - {"batch"}:
            raise ValueError(f"{argument}={layouts!r} needs dims= as well. {_RULES_EXAMPLE}")
        return _dimension_rules(axes, dimension_names(dims or {}), mesh, argument)
    is_plain_data = isinstance(layouts, Mapping) and layouts.keys() == KEPT_FIELDS
    if is_plain_data or isinstance(layouts, tuple | PartitionSpec | Layout | NamedSharding):
        layouts = {"*": layouts}
    if layouts is None and dims:
        raise ValueError(f"dims= names dimensions, but no {argument}= maps them to axes. {_RULES_EXAMPLE}")
    if layouts is not None and not isinstance(layouts, Mapping):
        raise ValueError(f"{argument}= is a dict such as {{'*/mlp/up': (None, 'model')}}, not {layouts!r}.")
    layouts = layouts or {}
    names = dimension_names(dims or {})
    axes = axes_for_names(layouts, names)
    direct = [
        ("dims" if isinstance(value, _FromDims) else argument, key, value)
        for key, value in layouts.items()
        if key not in axes
    ]
    return direct + _dimension_rules(axes, names, mesh, argument)


def dimension_names(dims: Dims) -> dict[str, tuple[str | None, ...]]:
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
            read_spec((axis,), mesh, optional=OPTIONAL_AXES)
        except ValueError as error:
            raise ValueError(f"The rule for the dimension {name!r} in {argument}= is wrong: {error}") from None
        # One set of rules may serve several models, so a spare rule is an error only if it looks like a slip.
        spare = name not in known and name != "batch"
        if spare and (axes.keys().isdisjoint(known) or difflib.get_close_matches(name, known, cutoff=0.75)):
            raise ValueError(f"{argument}= has a rule for {name!r}, but dims= names only {', '.join(known)}.")
    return [("dims", pattern, tuple(axes.get(name) for name in entry)) for pattern, entry in names.items()]
