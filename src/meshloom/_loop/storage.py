"""Choose the format in which a loop keeps each leaf."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from meshloom._compiler.collectives import Replicas
from meshloom._compiler.specs import split_dim, with_axis
from meshloom._layout.formats import Format, is_key

UPDATES = ("sharded", "replicated", "layerwise")

# Leaves up to this size stay whole, smallest first, while together they add this share to a device's state.
_TINY_BYTES = 2**14
_TINY_SHARE = 0.02
# A state of this many leaves, none above a page, stays whole: splitting takes time for each, and saves next to nothing.
_MANY_LEAVES = 128
_PAGE_BYTES = 2**12


@dataclass(frozen=True)
class Storage:
    format: Format
    reason: str | None = None
    """Why the leaf is not split over the replicas, if it is not."""


def choose_storage(asked: Sequence[Format], replicas: Replicas, update: str) -> list[Storage]:
    """Add the batch axis to the formats that the user's layouts ask for."""
    tiny = _tiny_limit(asked, replicas.count)
    return [_choose(format, replicas, update, tiny) for format in asked]


def _choose(format: Format, replicas: Replicas, update: str, tiny: int) -> Storage:
    if replicas.count == 1:
        return Storage(format, "there is one replica")
    if split_dim(format.spec, replicas.axis) is not None:
        return Storage(format)
    if update == "replicated":
        return Storage(format, 'update="replicated"')
    if is_key(format.dtype):
        return Storage(format, "a PRNG key")
    if format.total_bytes <= format.dtype.itemsize:
        return Storage(format, "a scalar" if format.total_bytes else "empty")
    if format.total_bytes <= tiny:
        return Storage(format, "too small to be worth splitting")
    # A scan takes a layer at a time from the first dimension, so each replica needs a piece of every layer.
    skip = int(update == "layerwise" and len(format.shape) > 1)
    spec = with_axis(format.shape, format.spec, replicas.mesh.shape, replicas.axis, skip)
    return Storage(replace(format, spec=spec))


def _tiny_limit(formats: Sequence[Format], count: int) -> int:
    """A limit by size, so that a weight and its optimizer slots fall on the same side."""
    if len(formats) >= _MANY_LEAVES and all(format.total_bytes <= _PAGE_BYTES for format in formats):
        return _PAGE_BYTES
    allowance = _TINY_SHARE * sum(format.total_bytes for format in formats) / formats[0].mesh.size if formats else 0
    limit = 0
    for size in sorted({format.total_bytes for format in formats if format.total_bytes <= _TINY_BYTES}):
        allowance -= sum(f.device_bytes for f in formats if f.total_bytes == size) * (1 - 1 / count)
        if allowance < 0:
            break
        limit = size
    return limit
