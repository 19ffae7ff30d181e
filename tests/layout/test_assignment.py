import importlib.util
import itertools
import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from commands import invoke
from hypothesis import given
from hypothesis import strategies as st

from meshloom import Topology, assign_devices

RECORDED = json.loads((Path(__file__).parents[1] / "data/placement/device_assignment.json").read_text())
TOPOLOGIES = {
    name: Topology(entry["mesh_shape"], entry["device_coordinates"]) for name, entry in RECORDED["topologies"].items()
}


def total_hops(cores):
    chips = np.array(cores)[..., :3]
    return sum(np.abs(chips - np.roll(chips, 1, axis)).sum() for axis in (0, 1))


def check_look_ups(assignment):
    cores, topology = assignment.core_assignment, assignment.topology
    assert len(np.unique(cores.reshape(-1, 4), axis=0)) == cores.size // 4
    for core in range(cores.shape[1]):
        tasks = [assignment.task(replica, core) for replica in range(len(cores))]
        ordinals = [assignment.ordinal(replica, core) for replica in range(len(cores))]
        assert topology.device_coordinates[tasks, ordinals].tolist() == cores[:, core].tolist()
        for task in set(tasks):
            assert assignment.lookup_replicas(task, core) == [r for r, at in enumerate(tasks) if at == task]


@pytest.mark.parametrize("name", TOPOLOGIES)
def test_topology_protos(name):
    entry, topology = RECORDED["topologies"][name], TOPOLOGIES[name]
    assert Topology.from_proto(bytes.fromhex(entry["serialized_hex"])) == topology
    assert topology.to_proto().hex() == entry["serialized_hex"]
    assert topology.missing_devices.tolist() == entry["missing_devices"]


@pytest.mark.parametrize("case", RECORDED["cases"])
def test_assignments_are_valid_and_no_longer_than_tensorflows(case):
    topology, replicas = TOPOLOGIES[case["topology"]], case["num_replicas"]
    given_sizes = {key: case[key] for key in ("computation_shape", "computation_stride")}
    sizes = (value or [1, 1, 1, 1] for value in given_sizes.values())
    shape, stride = (np.insert(value, 2, 1) if len(value) == 3 else np.array(value) for value in sizes)
    order, whole = case["device_order_mode"].lower(), not len(topology.missing_devices)
    possible = min(*shape, *stride) > 0 and replicas * shape.prod() <= topology.num_devices
    if not possible or (whole and replicas > (topology.mesh_shape // (shape * stride) * stride).prod()):
        assert "error" in case
        with pytest.raises(ValueError, match=r"positive|\d x \d+ = \d"):
            assign_devices(topology, **given_sizes, num_replicas=replicas, order=order)
        return

    assignment = assign_devices(topology, **given_sizes, num_replicas=replicas, order=order)
    cores = assignment.core_assignment
    assert cores.shape == (replicas, shape.prod(), 4)
    assert assignment.hops["total"] == total_hops(cores)
    check_look_ups(assignment)
    if whole:
        block = (np.indices(shape).reshape(4, -1).T * stride).tolist()
        for offsets in (cores - cores.min(axis=1, keepdims=True)).tolist():
            assert (offsets if order == "mesh" else sorted(offsets)) == block
    if "error" not in case and order != "mesh":
        assert total_hops(cores) <= total_hops(case["core_assignment"])


@given(st.tuples(*[st.integers(2, 6)] * 2, st.integers(1, 5)))
def test_a_ring_through_a_box_takes_one_hop_a_chip(box):
    topology = Topology([*box, 1], np.indices([*box, 1]).reshape(4, -1).T[None])
    chips = topology.num_devices
    assert assign_devices(topology, num_replicas=chips).hops["total"] == chips + chips % 2


@pytest.mark.many_programs
@given(st.sets(st.integers(0, 35), min_size=1), st.integers(1, 6))
def test_any_devices_that_are_left_can_be_assigned(present, cores):
    points = np.indices([3, 3, 2, 2]).reshape(4, -1).T[sorted(present)]
    cores = min(cores, len(points))
    assignment = assign_devices(Topology([3, 3, 2, 2], points[:, None]), cores_per_replica=cores, num_replicas=None)
    assert assignment.num_replicas == len(points) // cores
    check_look_ups(assignment)


def test_blocks_are_found_off_the_grid_when_devices_are_missing():
    topology = Topology([3, 3, 1, 1], np.indices([3, 3, 1, 1]).reshape(4, -1).T[None, 1:])
    cores = assign_devices(topology, computation_shape=[2, 2, 1, 1]).core_assignment[0]
    assert np.ptp(cores, axis=0).tolist() == [1, 1, 0, 0]


def test_replicas_round_a_missing_host_are_as_close_as_tensorflows():
    host = np.indices([2, 2, 1, 2]).reshape(4, -1).T
    topology = Topology([4, 4, 1, 2], [host + np.array([x, y, 0, 0]) for x, y in [(0, 0), (0, 2), (2, 2)]])
    assignment = assign_devices(topology, computation_shape=[4, 2, 1, 1], num_replicas=3)
    check_look_ups(assignment)
    cores = assignment.core_assignment
    assert total_hops(cores) <= 82
    for pair in itertools.combinations(range(24), 2):
        swapped = cores.reshape(24, 4).copy()
        swapped[list(pair)] = swapped[list(pair[::-1])]
        assert total_hops(swapped.reshape(cores.shape)) >= total_hops(cores)


def test_wraparound_links_are_used():
    line = [[[x, 0, 0, 0] for x in range(8)]]
    hops = [
        assign_devices(Topology([8, 1, 1, 1], line, wraparound=[wraps, False, False]), num_replicas=8).hops
        for wraps in (True, False)
    ]
    assert [(found["total"], found["longest"]) for found in hops] == [(8, 1), (14, 2)]
    wrapping = [
        name for name in ("v4:2x2x4", "v5p:4x4x4", "v5e:4x4", "v5e:16x16") if any(Topology.named(name).wraparound)
    ]
    assert wrapping == ["v5p:4x4x4", "v5e:16x16"]


@pytest.mark.parametrize(("name", "cores"), [("v4:2x2x4", 4), ("v5e:4x4", 4), ("v5p:16x16x32", 4), ("gpu:3x8", 8)])
def test_a_compact_block_stays_in_a_host(name, cores):
    topology = Topology.named(name)
    assignment = assign_devices(topology, cores_per_replica=cores, num_replicas=None)
    assert assignment.num_replicas * cores == topology.num_devices
    for replica in range(assignment.num_replicas):
        assert len({assignment.task(replica, core) for core in range(cores)}) == 1


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Topology.named("v9:4x4"), "names no topology"),
        (lambda: Topology.named("v5e:3x3"), "whole hosts"),
        (lambda: Topology.named("v5e:2x2x2"), "takes two"),
        (lambda: Topology.named("v5p:9999x9999x9999"), "limit"),
        (lambda: Topology.from_proto(b""), "empty"),
        (lambda: Topology([1, 1, 1, 1], [[[1, 0, 0, 0]]]), "outside"),
        (lambda: Topology([2, 1, 1, 1], [[[1, 0, 0, 0]] * 2]), "Two devices"),
        (lambda: Topology([2, 1, 1, 1], [[[1, 0, 0, 0]], []]), "in every task"),
        (lambda: assign_devices(Topology.named("2x2"), order="snake"), "order must"),
        (lambda: assign_devices(Topology.named("2x2"), num_replicas=0), "positive"),
        (
            lambda: assign_devices(Topology.named("2x2"), cores_per_replica=2, computation_shape=[1] * 4),
            "not both",
        ),
        (lambda: assign_devices(Topology.named("2x2")).lookup_replicas(1, 0), "No replica"),
        (lambda: assign_devices(Topology.named("2x2")).task(1, 0), "1 replicas of 1 cores"),
    ],
)
def test_mistakes_are_explained(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()


COMPILER = """
import json, sys
from jax.experimental import topologies
import meshloom as ml

found = {}
for name in sys.argv[1:]:
    devices = topologies.get_topology_desc(name, "tpu").devices
    assert ml.Topology.local(devices=devices) == ml.Topology.named(name), name
    mesh = ml.Mesh("data:-1,model:4", devices=devices)
    assert mesh.cross_host_axes == ("data",) and mesh.jax_mesh.size == len(devices), name
    found[name] = [[device.process_index, *device.coords, device.core_on_chip] for device in devices]
print(json.dumps(found))
"""


@pytest.mark.tpu_compiler
@pytest.mark.skipif(not importlib.util.find_spec("libtpu"), reason="libtpu is not installed")
def test_named_topologies_agree_with_the_tpu_compiler(monkeypatch):
    monkeypatch.setenv("TPU_SKIP_MDS_QUERY", "1")
    monkeypatch.setenv("ALLOW_MULTIPLE_LIBTPU_LOAD", "1")  # Other tests may be compiling too.
    names = ["v2:4x4", "v3:4x4", "v4:2x2x4", "v4:4x4x4", "v5e:2x4", "v5e:4x4", "v5p:4x4x4", "v6e:4x4"]
    run = subprocess.run([sys.executable, "-c", COMPILER, *names], capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stderr
    found = json.loads(run.stdout.splitlines()[-1])
    for name in names:
        tasks = Topology.named(name).device_coordinates.tolist()
        assert found[name] == [[task, *point] for task, points in enumerate(tasks) for point in points]


def command(*arguments):
    return invoke("topology", *arguments).stdout


def test_the_command_draws_and_reports(tmp_path):
    request = ("v4:2x2x4", "--cores-per-replica", 4)
    report = json.loads(command(*request, "--json", "--svg", tmp_path / "slice.svg"))
    assert report["hops"]["total"] == total_hops(report["core_assignment"])
    labels = {f"{replica}.{core}" for replica in range(8) for core in range(4)}
    text = command(*request)
    assert f"hops {report['hops']['total']}:" in text
    assert labels <= set(text.split())
    assert labels <= {element.text for element in ElementTree.parse(tmp_path / "slice.svg").iter()}


def test_the_command_reads_a_proto_and_the_live_devices(tmp_path):
    (tmp_path / "slice.pb").write_bytes(TOPOLOGIES["4x4x1x2_missing"].to_proto())
    assert "x x" in command(tmp_path / "slice.pb", "--shape", "2,2,1,2")
    assert json.loads(command("--json"))["num_replicas"] == 8
    with pytest.raises(FileNotFoundError, match="no topology file"):
        command(tmp_path / "absent.pb")
    with pytest.raises(ValueError, match="--shape takes"):
        command("v5e:4x4", "--shape", "big")
