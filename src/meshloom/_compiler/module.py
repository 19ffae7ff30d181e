"""What a pass takes and changes: a program, with its ports, its mesh and what earlier passes have found."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

from meshloom._base.paths import quoted
from meshloom._compiler.axes import MeshAxes
from meshloom._compiler.backends import Backend, backend_of
from meshloom._compiler.lower.collectives import Group
from meshloom._compiler.place.partition import Partition
from meshloom._compiler.report.hlo import LABEL, Labelled
from meshloom._compiler.strategy import Options
from meshloom._graph.graph import Graph, Node, Value
from meshloom._layout.formats import Format


@dataclass(frozen=True)
class Port:
    """An argument or a result of a step."""

    format: Format
    leaf: str | None = None
    """Its path, if it is part of the state or the batch."""
    stored: frozenset[str] = frozenset()
    """The axes that split it only to save memory."""
    is_batch: bool = False

    def describe(self) -> str:
        return quoted(self.leaf, "the input") if self.leaf else "an input"


class Pipeline(NamedTuple):
    """A stack of layers that microbatches flow through."""

    axes: tuple[str, ...]
    layers: int
    rounds: int
    microbatches: int


@dataclass(eq=False)
class Module:
    graph: Graph
    """For one device until it is lowered, and then for each device of the mesh."""
    axes: MeshAxes
    inputs: Sequence[Port]
    wanted: Sequence[Port | None]
    """For the results. One with no port stays where it is computed, as far as a plain array can."""
    options: Options = field(default_factory=Options)
    holds_errors: bool = True
    notes: list[str] = field(default_factory=list)

    found: Partition = field(init=False)
    is_placed: bool = False
    """Whether `found` is of the graph as it is now."""
    outputs: Sequence[Port] = ()
    origins: dict[Value, tuple[Value, Node | None]] = field(default_factory=dict)
    """For a tile: the value that it is a tile of, and the operation that made or needed it."""
    unchanged: frozenset[int] = frozenset()
    """The results that are simply the argument in the same position."""
    calls_host: bool = False
    errors: Any = None
    bubble: float | None = None
    """If there are stages, the share of their time that they wait, at worst."""
    pipelines: list[Pipeline] = field(default_factory=list)
    collectives: list[Labelled] = field(default_factory=list)
    """By the number in their label."""
    seconds: dict[str, float] = field(default_factory=dict)
    """What each pass took."""

    @cached_property
    def backend(self) -> Backend:
        return backend_of(self.axes.mesh.devices.flat[0])

    @cached_property
    def group(self) -> Callable[[tuple[str, ...]], Group]:
        """From some axes to the devices that differ only along those."""
        return partial(self.backend.group, self.axes)

    def label(self, kind: str, axes: tuple[str, ...], *causes: str) -> str:
        """The name by which a collective is found in the compiled program."""
        self.collectives.append(Labelled(kind, axes, causes))
        return f"{LABEL}{len(self.collectives) - 1}"

    @property
    def is_layerwise(self) -> bool:
        return self.options.update == "layerwise"
