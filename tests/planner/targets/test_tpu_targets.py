import json
import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest
from planner import gpt

import meshloom as ml
from meshloom._planner.targets.find import find_target

pytest.importorskip("libtpu")
pytestmark = pytest.mark.tpu_compiler


@pytest.mark.parametrize(
    ("target", "mesh"),
    [
        ("v5e:2x4", {"data": 8}),
        ("v5e:2x4", {"data": 4, "model": 2}),
        ("v4:2x2x4", {"data": 16}),
        ("v4:2x2x4", {"data": 8, "model": 2}),
    ],
)
def test_the_reference_job_compiles_with_its_share_of_the_state(target, mesh):
    model = ml.models.GPT2(8191, 64, 384, 4, 6, stacked=True)
    chips = mesh["data"] * mesh.get("model", 1)
    step, state, batch = gpt(model, 2 * chips)
    best = ml.plan(step, state, batch, target=target, layouts=model.layouts, mesh=mesh, update="sharded").best
    whole = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(jax.eval_shape(state)))
    assert best.state_bytes <= 1.05 * whole / chips
    assert best.state_bytes < best.peak_bytes < whole
    # Each weight is gathered once, in at most 32 bits.
    gathers = [c for c in best.collectives if (c.kind, c.devices) == ("all-gather", mesh["data"])]
    weights = whole / 3 / mesh.get("model", 1)
    assert 0.45 * weights < sum(c.bytes * c.count for c in gathers) < 1.05 * weights


def test_collectives_in_a_scan_are_counted_once_a_layer():
    def step(state, x):
        y, _ = jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, state["layers"])
        return state | {"steps": state["steps"] + 1}, y.sum()

    state = {"layers": jax.ShapeDtypeStruct((5, 512, 512), "bfloat16"), "steps": 0}
    plan = ml.plan(
        step,
        state,
        jax.ShapeDtypeStruct((64, 512), "bfloat16"),
        target="v5e:2x2",
        mesh="data:4",
        update="layerwise",
    )
    (sharded,) = (candidate for candidate in plan.candidates if candidate.frozen == "sharded")
    gathers = [(c.bytes, c.count, c.in_loop) for c in sharded.collectives if c.kind == "all-gather"]
    assert gathers == [(512 * 512 * 2, 5, True)]
    assert "docs.cloud.google.com/tpu/docs/v5e" in str(plan)


SCRIPT = """
import jax

def step(tables, x):
    return [table + x.sum() for table in tables], None

def make_job():
    tables = [jax.ShapeDtypeStruct((2**15, 2**13), "float32")] * 20
    return step, tables, jax.ShapeDtypeStruct((8,), "float32")
"""


@pytest.mark.processes
def test_the_command_reports_a_refusal_quietly_with_no_network(tmp_path):
    (tmp_path / "job.py").write_text(SCRIPT)
    can_isolate = shutil.which("unshare") and subprocess.run(["unshare", "-n", "true"]).returncode == 0
    arguments = "-m meshloom plan job.py:make_job --target v5e:2x4 --compiles 1 --json"
    command = [*["unshare", "-n"] * bool(can_isolate), sys.executable, *arguments.split()]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert all(line.startswith(("Tracing", "Estimating", "Compiling")) for line in done.stderr.splitlines())
    sharded, plain = json.loads(done.stdout)["candidates"]
    assert sharded["fits"] and sharded["peak_bytes"] == pytest.approx(20 * 2**30 / 8, rel=0.05)
    assert (plain["update"], plain["fits"], plain["collectives"]) == ("replicated", False, None)
    assert plain["peak_bytes"] == pytest.approx(20 * 2**30, rel=0.05)
    assert plain["excess_bytes"] == pytest.approx(4.25 * 2**30, rel=0.1)


@pytest.mark.parametrize("name", ["v5e:2x2", "v3:2x2"])
def test_a_second_slice_takes_nothing_from_the_chips_of_the_first(name):
    one = find_target(name)
    two = find_target(f"2x{name}")
    assert (len(two.devices), two.chip) == (2 * len(one.devices), one.chip)


@pytest.mark.parametrize(
    ("name", "devices", "gib"),
    [("v3:2x2", 8, 16), ("v4:2x2x1", 4, 32), ("v5e:1x1", 1, 16), ("v5p:2x2x2", 8, 95), ("v6e:4x4", 16, 32)],
)
def test_a_device_is_a_chip_except_on_v3(name, devices, gib):
    target = find_target(name)
    assert (len(target.devices), target.chip.memory_bytes) == (devices, gib * 2**30)
