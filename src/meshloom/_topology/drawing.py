"""Draw a device assignment, as text or as SVG."""

from xml.etree.ElementTree import Element, SubElement, tostring

import numpy as np

from meshloom._base.page import SVG
from meshloom._topology.assignment import Assignment, tasks_and_ordinals
from meshloom._topology.picture import draw_grid
from meshloom._topology.topology import sites_in

_MOST_AS_TEXT = 2048
_LEGEND = "A box is a chip: h is its host, then replica.core for each of its cores (- unused, x missing)."
_MARGIN, _HEADER, _CHIP_WIDTH, _CORE_HEIGHT, _GAP = 20, 100, 64, 18, 22


def summary(assignment: Assignment, title: str) -> list[str]:
    topology, hops = assignment.topology, assignment.hops
    wraps = ", ".join(axis for axis, wrap in zip("xyz", topology.wraparound, strict=True) if wrap)
    crossing = np.count_nonzero(np.diff(tasks_and_ordinals(assignment)[0], axis=1).any(axis=1))
    return [
        f"{title}: mesh {topology.mesh_shape.tolist()}, devices {topology.num_devices}, "
        f"hosts {topology.num_tasks}, wraparound {wraps or 'none'}",
        f"replicas {assignment.num_replicas}, cores a replica {assignment.cores_per_replica}, "
        f"replicas that cross hosts {crossing}",
        f"hops {hops['total']}: {hops['between_replicas']} between replicas, "
        f"{hops['within_replicas']} within them, longest step {hops['longest']}",
    ]


def draw_text(assignment: Assignment) -> str:
    """A grid of chips for each z, with x across and y down."""
    if assignment.topology.mesh_shape.prod() > _MOST_AS_TEXT:
        return f"More than {_MOST_AS_TEXT} devices do not fit a terminal. Use --svg or --json."
    labels, hosts = _labels(assignment)
    width, height, depth = hosts.shape
    lines = [_LEGEND]
    for z in range(depth):
        cells = [[" ".join([hosts[x, y, z], *labels[x, y, z]]) for x in range(width)] for y in range(height)]
        if height == depth == 1:  # A list of hosts reads better downwards.
            lines += ["", "x down", draw_grid([[cell] for cell in cells[0]])]
        else:
            lines += ["", f"z = {z}, x across, y down", draw_grid(cells)]
    return "\n".join(lines)


def draw_svg(assignment: Assignment, title: str) -> str:
    """The planes side by side, a colour a replica, with the ring of replicas through logical core 0."""
    labels, hosts = _labels(assignment)
    width, height, depth, cores = labels.shape
    step_x, step_y = _CHIP_WIDTH + _GAP, (cores + 1) * _CORE_HEIGHT + _GAP

    def corner(x: int, y: int, z: int, core: int) -> tuple[int, int]:
        return _MARGIN + (z * (width + 1) + x) * step_x, _HEADER + _GAP + y * step_y + core * _CORE_HEIGHT

    def add(tag: str, words: str | None = None, **fields: object) -> None:
        SubElement(page, tag, {key.replace("_", "-"): str(value) for key, value in fields.items()}).text = words

    heading, (right, bottom) = [*summary(assignment, title), _LEGEND], corner(width, height, depth - 1, 0)
    size = {"width": str(max(right, 2 * _MARGIN + 8 * max(map(len, heading)))), "height": str(bottom)}
    page = Element("svg", {"xmlns": SVG, "font-family": "monospace", "font-size": "12"} | size)
    add("rect", fill="white", **size)
    for row, line in enumerate(heading):
        add("text", line, x=_MARGIN, y=_MARGIN + 16 * row)
    for z in range(depth):
        add("text", f"z = {z}", x=corner(0, 0, z, 0)[0], y=_HEADER)
    ring = (corner(*point) for point in assignment.core_assignment[:, 0].tolist())
    points = " ".join(f"{x + _CHIP_WIDTH // 2},{y + _CORE_HEIGHT // 2}" for x, y in ring)
    add("polygon", points=points, fill="none", stroke="#999", stroke_width=2)
    for x, y, z in np.ndindex(hosts.shape):
        left, top = corner(x, y, z, 0)
        add("text", str(hosts[x, y, z]), x=left, y=top - 4)
        for core, label in enumerate(labels[x, y, z]):
            left, top = corner(x, y, z, core)
            # Steps of the golden angle keep the colours of neighbours apart.
            fill = f"hsl({int(label.split('.')[0]) * 137 % 360},70%,82%)" if "." in label else "#eee"
            add("rect", x=left, y=top, width=_CHIP_WIDTH, height=_CORE_HEIGHT, fill=fill, stroke="#555")
            add("text", label, x=left + 5, y=top + 13)
    return tostring(page, "unicode") + "\n"


def _labels(assignment: Assignment) -> tuple[np.ndarray, np.ndarray]:
    """What to write on each core, and on each chip."""
    sites = sites_in(assignment.topology)
    labels = np.where(sites.grid < 0, "x", "-").astype(object)
    for replica, core in np.ndindex(assignment.core_assignment.shape[:2]):
        labels[tuple(assignment.core_assignment[replica, core])] = f"{replica}.{core}"
    hosts = np.full(sites.shape[:3], "", object)
    hosts[tuple(sites.points.T[:3])] = [f"h{host}" for host in sites.hosts]
    return labels, hosts
