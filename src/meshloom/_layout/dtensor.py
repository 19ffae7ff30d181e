"""Read DTensor's layout strings."""

import re

import jax
import numpy as np

from meshloom._base.axes import axes_text, parse_axes
from meshloom._layout.mesh import Mesh

_LAYOUT = re.compile(r"\s*sharding_specs:(?P<specs>\S*)\s+mesh:[^|]*\|(?P<axes>[^|]*)(?P<devices>.*)", re.DOTALL)


def parse_layout(text: str, mesh: Mesh | None) -> tuple[Mesh, tuple[str | None, ...]]:
    """The mesh, unless one is given, and the axis of each dimension."""
    match = _LAYOUT.fullmatch(text)
    if not match:
        raise ValueError(
            f"{text[:80]!r} is not a DTensor layout, which looks like "
            "'sharding_specs:x,unsharded, mesh:|x=2|0,1|0,1|/device:CPU:0,/device:CPU:1'."
        )
    axes = parse_axes(match["axes"])
    spec = tuple(None if axis == "unsharded" else axis for axis in match["specs"].split(",") if axis)
    if mesh is None:
        mesh = _live_mesh(axes, [int(number) for number in re.findall(r"device:\w+:(\d+)", match["devices"])])
    elif mesh.shape != axes:
        raise ValueError(f"The DTensor layout is for the mesh {axes_text(axes)}, not {mesh}.")
    return mesh, spec


def _live_mesh(axes: dict[str, int], numbers: list[int]) -> Mesh:
    mesh = Mesh(axes)
    if len(set(numbers)) != mesh.size or len(numbers) != mesh.size:
        return mesh  # A string from a job of several clients lists only its writer's devices.
    if max(numbers) >= jax.device_count():
        raise ValueError(
            f"The DTensor layout names device {max(numbers)}, but the job has {jax.device_count()} devices. "
            "Pass mesh= to choose others."
        )
    return Mesh(axes, devices=np.array(jax.devices())[numbers].reshape(mesh.devices.shape))
