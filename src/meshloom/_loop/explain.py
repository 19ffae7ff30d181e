"""What a loop did with the state, and what its compiled step sends and holds."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import jax

from meshloom._base.axes import axes_text
from meshloom._base.page import Chart, Table, charts_svg, page_html, page_text
from meshloom._base.repeats import fold_paths
from meshloom._base.text import size_text
from meshloom._compiler.backends import backend_of
from meshloom._compiler.report.hlo import Collective, find_collectives
from meshloom._compiler.storage import Storage
from meshloom._loop.builder import Builder
from meshloom._loop.layout_notes import notes_on_layouts
from meshloom._loop.steps import Steps

_WORTH_A_NOTE = 2**20
_MOST_BARS = 8


@dataclass(frozen=True)
class Leaf:
    """How a loop holds one array of its state.

    Example:
        ```python
        import numpy as np
        import meshloom as ml

        state = {"w": np.zeros((64, 128), np.float32)}
        loop = ml.Loop(lambda state, x: (state, (x @ state["w"]).sum()), state, mesh=ml.Mesh("data:2"))
        (leaf,) = loop.explain().leaves
        assert leaf.path == "w" and leaf.device_bytes == leaf.bytes // 2
        ```
    """

    path: str
    """Its keys in the state, joined by `/`."""
    shape: tuple[int, ...]
    """The shape of the whole array."""
    dtype: str
    """The name of its elements' type."""
    layout: tuple[tuple[str, ...], ...]
    """The mesh axes that split each dimension."""
    bytes: int
    """The size of the whole array."""
    device_bytes: int
    """The size of one device's tile, with any padding."""
    reason: str | None
    """Why it is not sharded, or None if it is."""
    on_host: bool = False
    """Whether its tiles are kept in the host's memory between steps."""


def _describe_leaf(path: str, storage: Storage) -> Leaf:
    format = storage.format
    return Leaf(
        path,
        format.shape,
        str(format.dtype),
        format.spec,
        format.total_bytes,
        format.device_bytes,
        storage.reason,
        format.memory is not None,
    )


@dataclass(frozen=True, repr=False)
class Report:
    """What `loop.explain` returns: how the state is held, and what a step sends and holds. It prints as tables.

    Repeated layers share a row there, and a notebook adds a picture of where memory and traffic go. Until there is a
    batch to compile for, `collectives` is empty and `peak_bytes` is None.

    Example:
        ```python
        import numpy as np
        import meshloom as ml

        state = {"w": np.zeros((64, 128), np.float32)}
        loop = ml.Loop(lambda state, x: (state, (x @ state["w"]).sum()), state, mesh=ml.Mesh("data:2"))
        report = loop.explain(np.ones((4, 64), np.float32))
        assert report.device_bytes == report.state_bytes // 2 and report.sent_bytes > 0
        ```
    """

    mesh: dict[str, int]
    """The size of each axis, by name."""
    update: str
    """The loop's `update=`."""
    leaves: list[Leaf]
    """Each array of the state."""
    collectives: list[Collective] = field(default_factory=list)
    """The communication in the compiled step."""
    notes: list[str] = field(default_factory=list)
    """Whatever is held whole, gathered or left without effect, and why."""
    compiled: jax.stages.Compiled | None = None
    """JAX's compiled program, once there is one."""
    _platform: str = ""
    bubble: float | None = None
    """For a pipeline, the share of the time that a stage waits."""

    @property
    def state_bytes(self) -> int:
        """The size of the whole state."""
        return sum(leaf.bytes for leaf in self.leaves)

    @property
    def device_bytes(self) -> int:
        """How much of the state each device holds in its own memory."""
        return sum(leaf.device_bytes for leaf in self.leaves if not leaf.on_host)

    @property
    def sent_bytes(self) -> int:
        """What a device sends in a step."""
        return sum(collective.sent_bytes * collective.count for collective in self.collectives)

    @property
    def peak_bytes(self) -> int | None:
        """For one device: arguments, outputs and temporaries, less what is aliased. On TPU, the compiler's peak."""
        memory = self.compiled.memory_analysis() if self.compiled else None
        return backend_of(self._platform).peak_bytes(memory) if memory else None

    def to_dict(self) -> dict[str, Any]:
        """The report as plain data, without `compiled`.

        Returns:
            A dict that `json.dumps` takes.

        Example:
            ```python
            import numpy as np
            import meshloom as ml

            state = {"w": np.zeros((64, 128), np.float32)}
            loop = ml.Loop(lambda state, x: (state, (x @ state["w"]).sum()), state, mesh=ml.Mesh("data:2"))
            assert loop.explain().to_dict()["mesh"] == {"data": 2}
            ```
        """
        return {
            "mesh": self.mesh,
            "update": self.update,
            "state_bytes": self.state_bytes,
            "device_bytes": self.device_bytes,
            "peak_bytes": self.peak_bytes,
            "sent_bytes": self.sent_bytes,
            "bubble": self.bubble,
            "leaves": [asdict(leaf) for leaf in self.leaves],
            "collectives": [asdict(each) | {"sent_bytes": each.sent_bytes} for each in self.collectives],
            "notes": self.notes,
        }

    def __repr__(self) -> str:
        return page_text(self._parts())

    def _repr_html_(self) -> str:
        held = [(path, (0, size) if x.reason else (size, 0)) for path, x, _, size in self._folded() if not x.on_host]
        memory = [(name, (*sizes, 0)) for name, sizes in _largest(held)]
        if (peak := self.peak_bytes) is not None:
            memory.append(("(the batch and temporaries)", (0, 0, max(0, peak - self.device_bytes))))
        sent = Counter[str]()
        for each in self.collectives:
            sent[f"{each.kind} along {'+'.join(each.axes) or each.devices}"] += each.sent_bytes * each.count
        picture = charts_svg(
            Chart("A device's memory", ("sharded", "not sharded", "during a step"), memory, size_text),
            Chart(
                "What a device sends in a step", ("sent",), _largest([(n, (x,)) for n, x in sent.items()]), size_text
            ),
        )
        return page_html(self._parts(), picture)

    def _folded(self) -> list[tuple[str, Leaf, int, int]]:
        """For each row: its path, its first leaf, how many it stands for, and their bytes on a device."""
        rows = fold_paths([x.path for x in self.leaves], [replace(x, path="") for x in self.leaves])
        return [(path, x := self.leaves[own[0]], len(own), len(own) * x.device_bytes) for path, own in rows]

    def _parts(self) -> list[str | Table]:
        leaves = [
            (
                path,
                f"{count} x " * (count > 1) + f"{x.dtype}{list(x.shape)}",
                _layout_text(x.layout),
                size_text(size) + " on the host" * x.on_host,
                x.reason or "",
            )
            for path, x, count, size in self._folded()
        ]
        parts: list[str | Table] = [
            f"Mesh {axes_text(self.mesh)}, update {self.update}",
            [("leaf", "shape", "layout", "a device", "not sharded because"), *leaves],
            f"State: {size_text(self.device_bytes)} a device, of {size_text(self.state_bytes)}",
        ]
        if self.compiled is None:
            parts.append(
                "Nothing is compiled yet. Run a step, or call explain(batch), for collectives and peak memory."
            )
        else:
            overlaps = not backend_of(self._platform).is_host
            rows = [
                (
                    c.kind,
                    c.dtype,
                    size_text(c.bytes),
                    size_text(c.sent_bytes),
                    "+".join(c.axes) or str(c.devices),
                    str(c.count),
                    "yes" if c.in_loop else "",
                    *["hidden" if c.hidden else "exposed"] * overlaps,
                    c.cause,
                )
                for c in self.collectives
            ]
            header = (
                "collective",
                "dtype",
                "size",
                "sent",
                "axes",
                "a step",
                "in a loop",
                *["schedule"] * overlaps,
                "cause",
            )
            parts.append([header, *rows] if rows else "No collectives.")
            hidden = sum(c.sent_bytes * c.count for c in self.collectives if c.hidden)
            share = f", {hidden / max(self.sent_bytes, 1):.0%} of it beside a product"
            parts += [f"Sent: {size_text(self.sent_bytes)} a device, each step{share * overlaps}"] * bool(rows)
        if (peak := self.peak_bytes) is not None:
            parts.append(f"Peak memory: {size_text(peak)} a device")
        return [*parts, *self.notes]


def explain(builder: Builder, steps: Steps | None) -> Report:
    """Compiles `steps`, if that has not been done."""
    mesh, update = builder.strategy.mesh, builder.strategy.update
    leaves = [_describe_leaf(path, storage) for path, storage in builder.held.listed()]
    on_layouts = notes_on_layouts(builder.strategy, {leaf.path: leaf.shape for leaf in leaves})
    if steps is None:
        return Report(dict(mesh.shape), update, leaves, notes=on_layouts)
    (compiled, is_chunk), step = steps.compiled(), steps.program.step
    collectives = find_collectives(
        compiled.as_text() or "", step.axes.mesh.shape, step.collectives, outer_loops=int(is_chunk)
    )
    notes = [*step.notes, *dict.fromkeys(steps.program.traced.remarks.notes), *on_layouts]
    gathered = {cause for each in step.collectives if each.kind == "all_gather" for cause in each.causes}
    kept = (steps.program.ports[i] for i in steps.program.kept)
    frozen = [port.format.total_bytes for port in kept if port.stored and port.leaf in gathered]
    if sum(frozen) >= _WORTH_A_NOTE and builder.strategy.frozen == "sharded":
        notes.append(
            f"The step gathers {size_text(sum(frozen))} of leaves that it never changes. If a device has room for "
            'them, frozen="gathered" keeps them gathered between steps.'
        )
    if builder.strategy.frozen == "gathered" and not steps.program.kept:
        notes.append(
            'frozen="gathered" does nothing, since the step may change every leaf. Return the frozen ones as they '
            "were given, or put Optax's freeze last in the chain."
        )
    if step.calls_host:
        notes.append("The step calls back into Python, so its state is not donated and is held twice.")
    platform = mesh.devices.flat[0].platform
    return Report(dict(mesh.shape), update, leaves, collectives, notes, compiled, platform, step.bubble)


def _largest(bars: Sequence[tuple[str, Sequence[int]]]) -> list[tuple[str, Sequence[int]]]:
    """The longest few, and one for all the others."""
    ordered = sorted(bars, key=lambda bar: -sum(bar[1]))
    if len(ordered) <= _MOST_BARS:
        return ordered
    rest = [sizes for _, sizes in ordered[_MOST_BARS - 1 :]]
    return [*ordered[: _MOST_BARS - 1], (f"({len(rest)} others)", list(map(sum, zip(*rest, strict=True))))]


def _layout_text(layout: Sequence[Sequence[str]]) -> str:
    return f"({', '.join('+'.join(axes) or '-' for axes in layout)})" if any(layout) else "replicated"
