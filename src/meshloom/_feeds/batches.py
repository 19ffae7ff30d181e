"""Check a batch, and put it, or a stack of batches, on the devices."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from meshloom._base.paths import flatten_with_paths
from meshloom._feeds.foreign import as_plain
from meshloom._feeds.texts import Texts, take_texts
from meshloom._layout.cores import is_placed_on
from meshloom._layout.dispatch import jit_to
from meshloom._layout.formats import Format, Placed, format_of, is_key, narrowed
from meshloom._layout.mesh import Mesh
from meshloom._layout.patterns import resolve_layouts
from meshloom._layout.transfer import place
from meshloom._state.examples import Arrangement

PyTree: TypeAlias = Any
"""Arrays and other leaves, in any nest of containers that JAX knows."""


@dataclass(frozen=True)
class Batch:
    """A batch's leaves as arrays. Batches with equal signatures run through one program."""

    structure: Any
    leaves: list[Any]
    signature: Hashable
    texts: Texts = field(default_factory=dict)
    """The leaves of strings, which stay on the host. `structure` has a placeholder for each."""

    @classmethod
    def of(cls, tree: Any) -> "Batch":
        """Host arrays are copied, since a loader may fill the same memory again before the step runs."""
        given, structure = jax.tree.flatten(tree)
        texts: Texts = {}
        if not all(map(_is_plain, given)):
            tree, texts = take_texts(as_plain(tree))
            given, structure = jax.tree.flatten(tree)
        leaves = []
        for leaf in given:
            try:
                leaves.append(leaf if isinstance(leaf, _READY) else narrowed(leaf))
            except (TypeError, ValueError) as error:
                path = flatten_with_paths(tree)[0][len(leaves)]
                raise ValueError(f"Batch leaf {path or '(the batch)'!r} {error}") from None
        kinds = tuple(
            format_of(leaf) if isinstance(leaf, Placed) else (leaf.shape, leaf.dtype, _is_weak(old))
            for old, leaf in zip(given, leaves, strict=True)
        )
        return cls(structure, leaves, (structure, kinds), texts)

    def refuse_texts(self) -> None:
        for path in self.texts:
            raise ValueError(
                f"Batch leaf {path or '(the batch)'!r} is not an array of numbers, and only evaluate takes strings. "
                "Convert it or leave it out."
            )

    @property
    def paths(self) -> list[str]:
        return _paths(self.signature)

    def by_path(self) -> dict[str, Any]:
        return dict(zip(self.paths, self.leaves, strict=True)) | self.texts

    def arrangement(self, formats: Sequence[Format], axes: tuple[str, ...]) -> Arrangement:
        return Arrangement(self.by_path(), dict(zip(self.paths, formats, strict=True)), axes)

    def abstract(self) -> Any:
        return _abstract(self.signature)

    def describe(self) -> str:
        """The same text on processes whose batches have the same paths, shapes and types."""
        return _describe(self.signature)

    def formats(self, mesh: Mesh, axes: tuple[str, ...], layouts: Any, *, by_example: bool = False) -> list[Format]:
        """How each leaf is split: as `layouts` says, or else on its first dimension.

        A batch that is padded or joined `by_example` must have as many rows in each.
        """
        paths = self.paths
        shapes = [tuple(leaf.shape) for leaf in self.leaves]
        asked = resolve_layouts(paths, shapes, mesh, layouts, argument="batch_layouts", rows=axes)
        formats, rows = [], {}
        for path, leaf, shape, sharding in zip(paths, self.leaves, shapes, asked, strict=True):
            if is_placed_on(leaf, mesh.jax_mesh):
                formats.append(format_of(leaf))
            elif sharding is not None:
                formats.append(Format.of(shape, leaf.dtype, sharding))
            else:
                split = bool(shape) and not is_key(leaf.dtype)
                spec = tuple(axes if split and not dim else () for dim in range(len(shape)))
                formats.append(Format(shape, leaf.dtype, mesh.jax_mesh, spec))
                if split:
                    rows[path] = shape[0]
        if by_example and len(set(rows.values())) > 1:
            lengths = ", ".join(f"{path!r} has {count}" for path, count in rows.items())
            raise ValueError(
                f"Batch leaves differ in their number of rows: {lengths}. To be evaluated, or joined from shards, they "
                "must have a row for each example. Give them the same first dimension, or replicate "
                "a leaf that is not per example with batch_layouts={'its/path': None}."
            )
        if rows and not any(rows.values()):
            raise ValueError("The batch has no rows. Leave empty batches out.")
        return formats


_READY = (Placed, jax.Array, jax.ShapeDtypeStruct)
_NUMBERS = (*_READY, int, float, np.number, np.bool_)


def _is_plain(leaf: Any) -> bool:
    return leaf.dtype.kind not in "OSTU" if isinstance(leaf, np.ndarray) else isinstance(leaf, _NUMBERS)


def _is_weak(leaf: Any) -> bool:
    """Whether it is a scalar that takes the dtype of what it meets, as a Python number does."""
    return type(leaf) in (int, float, complex) or (getattr(leaf, "weak_type", False) and not leaf.shape)


def _abstract(signature: Any) -> Any:
    structure, kinds = signature
    triples = ((kind.shape, kind.dtype, False) if isinstance(kind, Format) else kind for kind in kinds)
    return structure.unflatten(jax.ShapeDtypeStruct(shape, dtype, weak_type=weak) for shape, dtype, weak in triples)


@lru_cache(maxsize=64)
def _paths(signature: Hashable) -> list[str]:
    return flatten_with_paths(_abstract(signature))[0]


@lru_cache(maxsize=64)
def _describe(signature: Hashable) -> str:
    # Paths stand for the structure, whose own text may hold an address in this process.
    paths, leaves, _ = flatten_with_paths(_abstract(signature))
    kinds = (f"Python {leaf.dtype}" if leaf.weak_type else f"{leaf.dtype}{list(leaf.shape)}" for leaf in leaves)
    return ", ".join(f"{path}: {kind}" if path else kind for path, kind in zip(paths, kinds, strict=True)) or "no batch"


def stacked_format(format: Format, capacity: int) -> Format:
    """The format of `capacity` buffers, one after another."""
    spec = ((), *format.spec, *[()] * (format.stored.ndim - len(format.spec)))
    return Format((capacity, *format.stored.shape), format.stored.dtype, format.mesh, spec)


def stack(leaves: Sequence[Any], format: Format, stacked: Format) -> jax.Array:
    """One leaf of several batches as a buffer in `stacked`. The rows beyond them are never read."""
    if all(isinstance(leaf, np.ndarray) for leaf in leaves):
        host = np.zeros(stacked.shape, stacked.dtype)
        host[tuple(slice(size) for size in (len(leaves), *format.shape))] = leaves
        return stacked.put(host)
    buffers = [place(leaf, format, copy=False) for leaf in leaves]
    return _stacker(stacked)(buffers + buffers[-1:] * (stacked.shape[0] - len(buffers)))


@lru_cache(maxsize=64)
def _stacker(stacked: Format) -> Any:
    return jit_to(stacked, lambda buffers: jnp.stack(buffers))
