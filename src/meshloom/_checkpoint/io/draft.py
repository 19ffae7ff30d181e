"""What a save and a snapshot begin with: the arrays that all processes agree to write, cut into chunks."""

import secrets
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from meshloom import _cluster
from meshloom._checkpoint.format import grid, manifest
from meshloom._checkpoint.format.manifest import Entry, Manifest
from meshloom._checkpoint.io.parallel import together
from meshloom._checkpoint.io.sources import Source


def draft(sources: Callable[[], Sequence[Source]], header: Manifest) -> tuple[str, list[Source], Manifest]:
    """The name of a new generation, this process's sources, and `header` with entries that have no digests yet."""
    found: list[Source] = []

    def begin() -> str:
        found.extend(sources())
        return manifest.GENERATION_PREFIX + secrets.token_hex(8)

    generation = together("the start of a save", begin)[0]
    header = replace(header, arrays=[source.entry(f"{generation}/{index}") for index, source in enumerate(found)])
    facts = {
        f"the leaf {path!r}": f"{entry.folder}: {entry.stored_dtype}{entry.shape} by {entry.chunk_shape}"
        for path, entry in header.by_path().items()
    }
    _cluster.agree("the contents of a save", {"the step": header.step, **facts})
    return generation, found, header


def chunks(source: Source, entry: Entry) -> Iterator[tuple[grid.Position, np.ndarray]]:
    """Those that this process answers for."""
    for box, values in source.tiles():
        for position in entry.positions(box):
            yield position, values[grid.within(entry.box(position), box)]
