"""The mesh that `--mesh` names, worked out before JAX loads."""

import math

from meshloom._base.axes import parse_axes
from meshloom._cluster.environment import core_count, process_count
from meshloom._cluster.recovery.attempt import current_attempt

AXES = ("data", "seq", "model", "expert", "stage")
_MOST_DEVICES_A_PROCESS = 64


def is_auto(mesh: object) -> bool:
    return isinstance(mesh, str) and mesh.strip().lower() == "auto"


def plan_devices(mesh: str | None) -> tuple[dict[str, int], int]:
    """The mesh's axes, and the number of CPU devices that each process needs if it has no accelerator."""
    axes = parse_axes("data:-1" if mesh is None or is_auto(mesh) else mesh)
    if unknown := axes.keys() - set(AXES):
        raise ValueError(f"training uses the mesh axes {', '.join(map(repr, AXES))}, not {min(unknown)!r}")
    axes = axes if "data" in axes else {"data": 1} | axes
    attempt = current_attempt()
    processes, size = attempt.full_count if attempt else process_count(), abs(math.prod(axes.values()))
    if -1 in axes.values():
        unit = math.lcm(size, processes)
        size = unit * max(1, min(max(core_count(), 2), 4) // unit)
    if size % processes:
        raise ValueError(
            f"the mesh {mesh} has {size} devices, which {processes} processes cannot share equally; "
            f"make its size a multiple of {processes}"
        )
    if size // processes > _MOST_DEVICES_A_PROCESS:
        raise ValueError(
            f"the mesh {mesh} needs {size // processes} devices in one process, and the limit is "
            f"{_MOST_DEVICES_A_PROCESS}; use a smaller mesh, or more processes with `meshloom launch`"
        )
    return axes, size // processes


def mesh_left(axes: dict[str, int], devices: int) -> dict[str, int]:
    """For a job that has lost hosts. Each other axis keeps as much as divides the devices, and `data` has the rest."""
    attempt = current_attempt()
    if attempt is None or attempt.full_count == process_count():
        return axes
    open_axis = next((name for name, size in axes.items() if size == -1), None)
    left = devices if open_axis else min(devices, math.prod(axes.values()))  # A mesh need not use every device.
    rest, sizes = open_axis or "data", dict(axes)
    for name in ("model", "expert", "stage", "seq", "data"):
        if name in axes and name != rest:
            sizes[name] = math.gcd(axes[name], left)
            left //= sizes[name]
    return sizes | {rest: left}
