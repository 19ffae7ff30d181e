"""What a step with large tables holds and sends, read from compiled programs."""

import math
import re
from importlib.util import find_spec

import jax
import jax.numpy as jnp
import optax
import pytest
from oracle import assert_equal_to_one_device
from recommenders import (
    OPTIMIZERS,
    TABLES,
    clicks,
    explained,
    in_bfloat16,
    job,
    loss,
    temporaries,
    updated_by_rows,
    weights,
)

import meshloom as ml
from meshloom._planner.targets.find import find_target

ADAGRAD = optax.adagrad(0.1)
TABLE_BYTES = 400_000 * 32 * 4


def linear(params, batch):
    """The gradient owes nothing to the rows that are read, so only the compiler keeps the write after the read."""
    return ((params["items"][batch["item"]] + params["users"][batch["user"]]) @ params["dense"]).mean()


@pytest.mark.newest
@pytest.mark.parametrize(
    ("optimizer", "mesh", "options"),
    [
        (OPTIMIZERS["adagrad"], "data:1", {}),
        (OPTIMIZERS["lazy adam"], "data:3", {"loss": jax.checkpoint(in_bfloat16)}),
        (ADAGRAD, "data:4", {"microbatches": 2, "rows": 400_001}),
        (optax.adagrad(optax.linear_schedule(1, 0, 9)), "data:1", {"loss": linear}),
    ],
    ids=["clipped", "padded, cast and recomputed", "by columns, in microbatches", "linear"],
)
def test_a_step_passes_over_no_table(optimizer, mesh, options):
    report = explained(optimizer, mesh, **options)
    assert updated_by_rows(report) == TABLES and len(report.notes) == 2
    assert temporaries(report) < TABLE_BYTES / 100
    assert report.compiled.memory_analysis().alias_size_in_bytes >= report.device_bytes
    assert not passes_over_tiles(report)


def passes_over_tiles(report):
    """The operations that make an array of a tile's size, other than by writing rows into one."""
    tables = [leaf for leaf in report.leaves if len(leaf.shape) == 2]
    lengths = {-(-leaf.shape[0] // math.prod(report.mesh[axis] for axis in leaf.layout[0])) for leaf in tables}
    made = re.findall(r" = \w+\[(\d+),\S* ([\w-]+)\(", report.compiled.as_text())
    found = {operation for length, operation in made if int(length) in lengths}
    assert "parameter" in found
    return found - {"parameter", "get-tuple-element", "bitcast", "fusion", "scatter", "dynamic-update-slice"}


@pytest.mark.newest
def test_many_steps_to_a_dispatch_stay_in_place():
    loop = ml.Loop(*job(OPTIMIZERS["adagrad"], params=weights(100_000)), mesh=ml.Mesh("data:3"))
    loop.run(clicks(2))
    assert not passes_over_tiles(loop.explain())


@pytest.mark.newest
@pytest.mark.parametrize("optimizer", [ADAGRAD, optax.adam(0.1)], ids=["by rows", "dense"])
@pytest.mark.parametrize(
    ("options", "width"),
    [({"loss": in_bfloat16}, 2), ({"microbatches": 2}, 4), ({"size": 20_000}, 4)],
    ids=["bfloat16", "microbatches", "many ids"],
)
def test_traffic_is_that_of_the_rows(optimizer, options, width):
    there_and_back = 2 * options.get("size", 64) * 5 * 32 * width
    assert explained(optimizer, "data:4", **options).sent_bytes <= 2 * there_and_back


@pytest.mark.newest
def test_a_table_is_gathered_where_that_sends_less():
    step, state = job(optax.sgd(0.1))
    report = assert_equal_to_one_device(step, state, clicks(1, 4096), "data:4")
    moved = {c.cause for c in report.collectives if c.bytes >= state["params"]["items"].nbytes}
    assert any("params/items" in cause for cause in moved) and not any("params/users" in cause for cause in moved)


@pytest.mark.newest
def test_a_look_up_in_a_branch_is_noted():
    def sometimes(params, batch):
        return jax.lax.cond(batch["user"][0] > 0, loss, lambda *_: jnp.float32(0), params, batch)

    assert "is inside a branch" in explained(ADAGRAD, "data:1", sometimes).notes[0]


def assert_no_large_temporary(target):
    mesh = ml.Mesh("data:8", devices=find_target(target).devices)
    optimizers = {"clipped": OPTIMIZERS["adagrad"], "lazy": OPTIMIZERS["lazy adam"]}
    optimizer = optax.multi_transform(
        optimizers, lambda params: {x: "clipped" if x == "items" else "lazy" for x in params}
    )
    report = explained(optimizer, mesh, in_bfloat16, rows=16_000_000)
    assert updated_by_rows(report) == TABLES
    assert temporaries(report) < 16_000_000 * 32 * 4 / 8 / 10


@pytest.mark.slow
@pytest.mark.skipif(find_spec("jax_cuda13_plugin") is None, reason="needs the gpu-compiler extra")
def test_it_compiles_for_gpus_with_no_large_temporary():
    assert_no_large_temporary("h100:8")


@pytest.mark.newest
@pytest.mark.tpu_compiler
def test_it_compiles_for_a_tpu_slice_with_no_large_temporary():
    pytest.importorskip("libtpu")
    assert_no_large_temporary("v5e:2x4")
