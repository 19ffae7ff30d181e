"""Move a program to the finer mesh, if it tiles a replica's cores along several dimensions."""

from collections.abc import Sequence
from dataclasses import replace

from meshloom._compiler.axes import MeshAxes
from meshloom._compiler.module import Port
from meshloom._layout.cores import axes_on, finer_mesh, format_on
from meshloom._state.scope import Traced


def axes_of_batch(arguments: Sequence[Port]) -> list[str]:
    """The axes that split any leaf of the batch."""
    return [axis for port in arguments if port.is_batch for axes in port.format.spec for axis in axes]


def fitted(
    traced: Traced, axes: MeshAxes, state: Sequence[Port], arguments: Sequence[Port]
) -> tuple[Traced, MeshAxes, Sequence[Port], Sequence[Port]]:
    """The arguments of `Program`, all on one mesh. Every tile stays on its device."""
    if not traced.remarks.finer and all(port.format.mesh == axes.mesh for port in (*state, *arguments)):
        return traced, axes, state, arguments
    finer = finer_mesh(axes.mesh)

    def refined(port: Port) -> Port:
        return replace(port, format=format_on(finer, port.format), stored=frozenset(axes_on(finer, port.stored)))

    state, arguments = list(map(refined, state)), list(map(refined, arguments))
    return traced, MeshAxes.of(finer, axes.batch, [*axes.spread, *axes_of_batch(arguments)]), state, arguments
