"""What a loop did with the state, and what its compiled step sends and holds."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import jax

from meshloom._base.axes import axes_text
from meshloom._base.text import size_text, table_text
from meshloom._compiler.hlo import Collective
from meshloom._loop.storage import Storage


@dataclass(frozen=True)
class Leaf:
    path: str
    shape: tuple[int, ...]
    dtype: str
    layout: tuple[tuple[str, ...], ...]
    """The mesh axes that split each dimension."""
    bytes: int
    device_bytes: int
    reason: str | None
    """Why it is not split over the replicas, or None if it is."""


def describe_leaf(path: str, storage: Storage) -> Leaf:
    format = storage.format
    return Leaf(
        path,
        format.shape,
        str(format.dtype),
        format.spec,
        format.total_bytes,
        format.device_bytes,
        storage.reason,
    )


@dataclass(frozen=True, repr=False)
class Report:
    """Prints as a table. Until there is a batch to compile for, `collectives` is empty and `peak_bytes` None."""

    mesh: dict[str, int]
    update: str
    leaves: list[Leaf]
    collectives: list[Collective] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    compiled: jax.stages.Compiled | None = None
    _platform: str = ""

    @property
    def state_bytes(self) -> int:
        return sum(leaf.bytes for leaf in self.leaves)

    @property
    def device_bytes(self) -> int:
        return sum(leaf.device_bytes for leaf in self.leaves)

    @property
    def peak_bytes(self) -> int | None:
        """For one device: arguments, outputs and temporaries, less what is aliased. On TPU, the compiler's peak."""
        memory = self.compiled.memory_analysis() if self.compiled else None
        if memory is None:
            return None
        if self._platform == "tpu":
            return memory.peak_memory_in_bytes
        held = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
        return held - memory.alias_size_in_bytes

    def to_dict(self) -> dict[str, Any]:
        return {
            "mesh": self.mesh,
            "update": self.update,
            "state_bytes": self.state_bytes,
            "device_bytes": self.device_bytes,
            "peak_bytes": self.peak_bytes,
            "leaves": [asdict(leaf) for leaf in self.leaves],
            "collectives": [asdict(collective) for collective in self.collectives],
            "notes": self.notes,
        }

    def __repr__(self) -> str:
        leaves = [
            (
                x.path,
                f"{x.dtype}{list(x.shape)}",
                _layout_text(x.layout),
                size_text(x.device_bytes),
                x.reason or "",
            )
            for x in self.leaves
        ]
        parts = [
            f"Mesh {axes_text(self.mesh)}, update {self.update}",
            table_text(("leaf", "shape", "layout", "a device", "not sharded because"), *leaves),
            f"State: {size_text(self.device_bytes)} a device, of {size_text(self.state_bytes)}",
        ]
        if self.compiled is None:
            parts.append(
                "Nothing is compiled yet. Run a step, or call explain(batch), for collectives and peak memory."
            )
        else:
            rows = [
                (
                    c.kind,
                    c.dtype,
                    size_text(c.bytes),
                    str(c.devices),
                    str(c.count),
                    "yes" if c.in_loop else "",
                )
                for c in self.collectives
            ]
            header = ("collective", "dtype", "size", "devices", "a step", "in a loop")
            parts.append(table_text(header, *rows) if rows else "No collectives.")
        if (peak := self.peak_bytes) is not None:
            parts.append(f"Peak memory: {size_text(peak)} a device")
        return "\n\n".join([*parts, *self.notes])


def _layout_text(layout: Sequence[Sequence[str]]) -> str:
    return f"({', '.join('+'.join(axes) or '-' for axes in layout)})" if any(layout) else "replicated"
