"""Where a value is stored already. The record hangs on the value, and ends when that is written or freed."""

import weakref
from dataclasses import dataclass, field
from typing import Any

import jax

from meshloom._checkpoint.format.manifest import Entry
from meshloom._checkpoint.holders import ArrayHolder, MutableArray, mutable_array
from meshloom._checkpoint.io.store import Folder
from meshloom._layout.formats import Placed

# A smaller array costs about as much to check as to write.
_LEAST_BYTES = 64 << 10


@dataclass(frozen=True)
class Origin:
    """The array that a value was last saved as, or restored from."""

    folder: Folder
    entry: Entry
    checked: dict[str, bytes] = field(default_factory=dict)
    """In an object store, the revision at which this process found each chunk to be whole."""


Origins = dict[str, Origin]
"""By the location of the run."""

# Arrays cannot be hashed, so a WeakKeyDictionary will not do.
_by_identity: dict[int, Origins] = {}


def of(leaf: Any) -> Origins | None:
    """None for a leaf that can change unseen, as a NumPy array can."""
    if isinstance(leaf, ArrayHolder):
        leaf = mutable_array(leaf)
    if isinstance(leaf, MutableArray):
        return leaf.origins
    if not isinstance(leaf, jax.Array | Placed):
        return None
    if id(leaf) not in _by_identity:
        weakref.finalize(leaf, _by_identity.pop, id(leaf), None)
    return _by_identity.setdefault(id(leaf), {})


def note(origins: Origins | None, origin: Origin) -> None:
    if origins is not None and origin.entry.stored_bytes >= _LEAST_BYTES:
        origins[origin.folder.parent_location] = origin
