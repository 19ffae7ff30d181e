"""Say which of a user's layouts do less than they seem to."""

from collections.abc import Iterator, Sequence

from meshloom._base.text import some_text
from meshloom._compiler.strategy import Strategy
from meshloom._layout.cores import on_cores
from meshloom._layout.layout import Layout, NamedSpec
from meshloom._layout.mesh import Mesh
from meshloom._layout.patterns import (
    OPTIONAL_AXES,
    Dims,
    Layouts,
    axes_for_names,
    dimension_names,
    matching,
    path_rules,
    written_spec,
)
from meshloom._layout.slots import find_weights
from meshloom._layout.xla_forms import tiling_of


def notes_on_layouts(strategy: Strategy, shapes: dict[str, tuple[int, ...]]) -> list[str]:
    """`shapes` has the state's leaves, by path."""
    layouts, dims, mesh = strategy.layouts, strategy.dims, strategy.mesh
    return [
        *_on_axes(layouts, dims, mesh, "layouts"),
        *_on_axes(strategy.batch_layouts, None, mesh, "batch_layouts"),
        *_on_order(layouts, dims, mesh, shapes),
    ]


def _on_axes(layouts: Layouts, dims: Dims | None, mesh: Mesh, argument: str) -> Iterator[str]:
    """Rules that split nothing on this mesh, and XLA forms that it cannot hold as they are."""
    names = dimension_names(dims or {})
    known = {name for entry in names.values() for name in entry}
    users: dict[str, list[str]] = {}
    for name, axes in axes_for_names(layouts, names).items():
        if name not in known and name != "batch":
            yield f"The rule for {name!r} in {argument}= splits nothing, since dims= gives no dimension that name."
        elif name != "batch":
            for axis in _axes_in(axes):
                users.setdefault(axis, []).append(name)
    for option, pattern, value in path_rules(layouts, dims, mesh, argument):
        if isinstance(value, Layout) and value.mesh is None:
            found = on_cores(tiling_of(value), mesh.shape)
            if found and found.shortfall:
                yield f"{value!r} in {option}[{pattern!r}] {found.shortfall}"
        elif option != "dims":
            for axis in _axes_in(written_spec(value)):
                users.setdefault(axis, []).append(pattern)
    for axis, rules in users.items():
        if axis in OPTIONAL_AXES and mesh.shape.get(axis, 1) == 1:
            lack = "only one device along it" if axis in mesh.shape else f"no {axis!r} axis"
            yield (
                f"{argument}= splits nothing over {axis!r}, since the mesh {mesh} has {lack}. Change the mesh, or "
                f"name another axis in the rules for {some_text(list(map(repr, rules)), 3)}."
            )


def _on_order(layouts: Layouts, dims: Dims | None, mesh: Mesh, shapes: dict[str, tuple[int, ...]]) -> list[str]:
    """Patterns that an earlier one overrules: on every leaf, or on slots that they single out from their weights."""
    patterns = [pattern for option, pattern, _ in path_rules(layouts, dims, mesh, "layouts") if option != "dims"]
    if len(patterns) < 2:
        return []
    paths = list(shapes)
    weights = find_weights(paths, list(shapes.values()))
    winners: dict[int, str] = {}
    notes = []
    for pattern in patterns:
        matched = set(matching(pattern, paths))
        lost = [leaf for leaf in sorted(matched) if winners.setdefault(leaf, pattern) != pattern]
        if len(lost) < len(matched):
            lost = [leaf for leaf in lost if weights.get(leaf, leaf) not in matched]
        if lost:
            notes.append(_overruled(pattern, [paths[leaf] for leaf in lost], winners[lost[0]]))
    return notes


def _axes_in(spec: NamedSpec) -> list[str]:
    return [spec] if isinstance(spec, str) else [axis for entry in spec or () for axis in _axes_in(entry)]


def _overruled(pattern: str, paths: Sequence[str], winner: str) -> str:
    return (
        f"layouts[{pattern!r}] has no effect on {some_text(list(map(repr, paths)), 2)}, since the first pattern that "
        f"matches wins. Put it before {winner!r}."
    )
