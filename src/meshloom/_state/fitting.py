"""Move a program to the finer mesh, if it tiles a replica's cores along several dimensions."""

from collections.abc import Sequence
from dataclasses import replace

import jax

from meshloom._compiler.place.partition import Roles
from meshloom._compiler.step import Port
from meshloom._layout.cores import axes_on, finer_mesh, format_on
from meshloom._state.scope import Traced


def axes_of_batch(arguments: Sequence[Port]) -> list[str]:
    """The axes that split any leaf of the batch."""
    return [axis for port in arguments if port.is_batch for axes in port.format.spec for axis in axes]


def fitted(
    traced: Traced, mesh: jax.sharding.Mesh, roles: Roles, state: Sequence[Port], arguments: Sequence[Port]
) -> tuple[Traced, jax.sharding.Mesh, Roles, Sequence[Port], Sequence[Port]]:
    """The arguments of `Program`, all on one mesh. Every tile stays on its device."""
    if not traced.remarks.finer and all(port.format.mesh == mesh for port in (*state, *arguments)):
        return traced, mesh, roles, state, arguments
    finer = finer_mesh(mesh)

    def refined(port: Port) -> Port:
        return replace(port, format=format_on(finer, port.format), stored=frozenset(axes_on(finer, port.stored)))

    state, arguments = list(map(refined, state)), list(map(refined, arguments))
    new = Roles.of(finer.shape, axes_on(finer, roles.batch), [*axes_on(finer, roles.spread), *axes_of_batch(arguments)])
    return traced, finer, replace(roles, sizes=new.sizes, batch=new.batch, spread=new.spread), state, arguments
