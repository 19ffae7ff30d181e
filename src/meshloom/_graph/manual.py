"""A user's own `shard_map`: on the step's mesh its body runs as written, and elsewhere `vmap` stands in for it."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from meshloom._graph.graph import Node, Value
from meshloom._layout.formats import Spec, to_spec

# The compiled program does not track which values vary between devices, so it takes the plain forms.
PLAIN_COLLECTIVES: dict[str, Callable[..., Any]] = {
    "psum_invariant": lambda params, x: lax.psum(x, params["axes"]),
    "all_gather_invariant": lambda params, x: lax.all_gather(
        x, params["axis_name"], axis=params["all_gather_dimension"], tiled=params["tiled"]
    ),
}


def manual_axes(params: Mapping[str, Any]) -> dict[str, int]:
    """The axes that a `shard_map` takes, with their sizes."""
    return {axis: size for axis, size in params["mesh"].shape.items() if axis in params["newly_manual_axes"]}


def manual_spec(spec: Any, value: Value, axes: Mapping[str, int]) -> Spec:
    return tuple(tuple(axis for axis in names if axis in axes) for names in to_spec(spec, len(value.shape)))


def last_sums(nodes: Sequence[Node], outputs: Sequence[Value]) -> list[list[Node]]:
    """For each result of a body, the `psum`s that it ends with, if they could be left until later."""
    makers = {value: node for node in nodes for value in node.outputs}
    uses = Counter([*outputs, *(value for node in nodes for value in node.reads())])

    def find(value: Value, depth: int) -> list[Node]:
        node = makers.get(value)
        if node is None or uses[value] > 1 or value.dtype not in _SUMMABLE or not depth:
            return []
        if node.name in ("psum", "psum_invariant"):
            return [] if node.params.get("axis_index_groups") or len(node.inputs) > 1 else [node]
        widens = node.name == "convert_element_type" and value.nbytes >= node.inputs[0].nbytes
        if not widens and not (node.traits.adds or node.traits.reshapes or node.traits.reorders or node.name == "neg"):
            return []
        found = [find(term, depth - 1) for term in node.inputs]
        sums = [total for each in found for total in each]
        return sums if all(found) and len({frozenset(total.params["axes"]) for total in sums}) == 1 else []

    return [find(value, _DEEPEST) for value in outputs]


_SUMMABLE = tuple(map(jnp.dtype, ("bfloat16", "float32", "float64")))
_DEEPEST = 32


def as_vmap(
    body: Callable[..., Sequence[Any]], axes: Mapping[str, int], inputs: Sequence[Spec], outputs: Sequence[Spec]
) -> Callable[..., list[Any]]:
    """A function of whole arrays that runs `body` on all their tiles, with a leading dimension for each axis."""
    for axis in reversed(list(axes)):
        body = jax.vmap(body, axis_name=axis, axis_size=axes[axis])

    def labels(spec: Spec) -> list[Any]:
        return [label for dim, names in enumerate(spec) for label in (*names, dim)]

    def cut(array: Any, spec: Spec) -> Any:
        tile = [size // math.prod(map(axes.__getitem__, names)) for size, names in zip(array.shape, spec, strict=True)]
        sizes: dict[Any, int] = dict([*axes.items(), *enumerate(tile)])
        have = [axis for axis in axes if axis not in labels(spec)] + labels(spec)
        shape = [sizes[label] for label in have]
        array = jnp.broadcast_to(array.reshape(shape[len(have) - len(labels(spec)) :]), shape)
        return array.transpose([have.index(label) for label in sizes])

    def join(tiles: Any, spec: Spec) -> Any:
        wanted = labels(spec)
        tiles = tiles[tuple(slice(None) if axis in wanted else 0 for axis in axes)]
        have = [*(axis for axis in axes if axis in wanted), *range(len(spec))]
        shape = [tiles.shape[have.index(dim)] * math.prod(axes[a] for a in names) for dim, names in enumerate(spec)]
        return tiles.transpose([have.index(label) for label in wanted]).reshape(shape)

    return lambda *arrays: list(map(join, body(*map(cut, arrays, inputs)), outputs))
