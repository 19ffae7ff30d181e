"""`meshloom topology`: show which replica runs on which chip."""

import json
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from meshloom._layout.assignment import DeviceAssignment
    from meshloom._topology.topology import Topology


def register(app: typer.Typer) -> None:
    app.command("topology")(show_topology)


def show_topology(
    name: Annotated[
        str, typer.Argument(help="v4:2x2x4, v5e:4x4, gpu:2x8, a serialized TopologyProto file, or local.")
    ] = "local",
    cores_per_replica: Annotated[int | None, typer.Option(help="Pick a compact block this large.")] = None,
    shape: Annotated[str | None, typer.Option(help="The block of a replica, as x,y,z,core.")] = None,
    stride: Annotated[str | None, typer.Option(help="The spacing of its cores, as x,y,z,core.")] = None,
    replicas: Annotated[int | None, typer.Option(help="By default, as many as fit.")] = None,
    order: Annotated[str, typer.Option(help="auto, ring or mesh.")] = "auto",
    svg: Annotated[Path | None, typer.Option(help="Write the drawing to this SVG file.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the assignment as JSON.")] = False,
) -> None:
    """Assign replicas to the chips of a topology, and draw them with hop counts."""
    from meshloom._layout.assignment import assign_devices
    from meshloom._topology.drawing import draw_svg, draw_text, summary

    assignment = assign_devices(
        _load(name),
        computation_shape=_sizes(shape, "--shape"),
        computation_stride=_sizes(stride, "--stride"),
        cores_per_replica=cores_per_replica,
        num_replicas=replicas,
        order=order,
    )
    if svg is not None:
        svg.write_text(draw_svg(assignment, name), encoding="utf-8")
    if as_json:
        print(json.dumps(_report(assignment, name)))
    else:
        print(*summary(assignment, name), sep="\n")
        print(f"Wrote {svg}" if svg else f"\n{draw_text(assignment)}")


def _load(name: str) -> "Topology":
    from meshloom._topology.topology import Topology

    if name == "local":
        return Topology.local()
    if Path(name).is_file():
        return Topology.from_proto(Path(name).read_bytes())
    if re.search(r"[./]", name):
        raise FileNotFoundError(f"There is no topology file {name!r}.")
    return Topology.named(name)


def _sizes(text: str | None, option: str) -> list[int] | None:
    if text is None:
        return None
    if not re.fullmatch(r"\s*[0-9]+([\s,x]+[0-9]+)*\s*", text):
        raise ValueError(f"{option} takes sizes for x, y, z and core, such as 2,2,1,1, not {text!r}.")
    return [int(size) for size in re.findall(r"[0-9]+", text)]


def _report(assignment: "DeviceAssignment", name: str) -> dict[str, Any]:
    from meshloom._topology.assignment import tasks_and_ordinals

    topology, (tasks, ordinals) = assignment.topology, tasks_and_ordinals(assignment)
    return {
        "topology": name,
        "mesh_shape": topology.mesh_shape.tolist(),
        "wraparound": topology.wraparound,
        "num_tasks": topology.num_tasks,
        "num_devices": topology.num_devices,
        "num_replicas": assignment.num_replicas,
        "cores_per_replica": assignment.cores_per_replica,
        "hops": assignment.hops,
        "core_assignment": assignment.core_assignment.tolist(),
        "task": tasks.tolist(),
        "ordinal": ordinals.tolist(),
    }
