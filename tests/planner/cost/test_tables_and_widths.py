"""Prices that follow what the compiler does: tables that are updated by rows, and numbers of under 32 bits."""

from functools import partial
from importlib.util import find_spec

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import recommenders
import tables
from oracle import assert_same_changes, on_one_device

import meshloom as ml
from meshloom._compiler.axes import MeshAxes
from meshloom._compiler.strategy import Strategy
from meshloom._planner.search.problem import Problem
from meshloom._planner.targets.chips import Chip, Rates
from meshloom._planner.targets.find import find_target

ONLY_MEMORY = Rates(Chip(0, np.inf, 1.0, np.inf, 0.0, ""), {}, 0.0)
ONLY_LINKS = Rates(Chip(0, np.inf, np.inf, 1.0, 0.0, ""), {}, 0.0)


def traced(step, state, batch):
    return Problem(step, state, batch, [Strategy(ml.Mesh("data:1"))])


@pytest.mark.parametrize("microbatches", [1, 2])
def test_a_table_costs_the_rows_that_are_touched(microbatches):
    step, strategy = partial(tables.step, microbatches=microbatches), Strategy(ml.Mesh("data:4"))
    problems = [traced(step, partial(tables.make_state, rows), tables.make_batch(9, 0)) for rows in (10**6, 10**8)]
    small, large = (problem.price(strategy, ONLY_MEMORY) for problem in problems)
    assert large.seconds == pytest.approx(small.seconds, rel=1e-3) and large.working_bytes == small.working_bytes
    # A row and its slot are read and written. Looking up, summing and sorting take a few times as much again.
    touched = len(tables.NAMES) * tables.EXAMPLES * tables.IDS * tables.WIDTH * 4
    assert 4 * touched < small.seconds < 40 * touched
    if microbatches == 1:
        assert small.working_bytes == pytest.approx(
            problems[0].compile(strategy)[0].peak_bytes - small.state_bytes, 0.5
        )


@pytest.mark.slow
def test_a_plan_splits_tables_by_columns_or_else_by_rows_and_equals_one_device(links):
    step, state = recommenders.job(recommenders.OPTIMIZERS["adagrad"])
    batches = recommenders.clicks(2)
    by_rows = ml.plan(step, state, batches[0], mesh="data:3", update="sharded", compiles=1).best
    assert by_rows.layouts == dict.fromkeys(recommenders.TABLES, ("data", None))
    plan = ml.plan(step, state, batches[0], mesh="data:4", compiles=1)
    assert all(x.layouts == dict.fromkeys(recommenders.TABLES, (None, "data")) for x in plan.candidates)
    loop = ml.Loop(step, state, plan=plan)
    loop.run(batches)
    assert_same_changes(loop.state, on_one_device(step, state, batches)[0], state, 1e-3)
    report = loop.explain()
    assert recommenders.updated_by_rows(report) == recommenders.TABLES
    assert report.device_bytes < 0.26 * report.state_bytes


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
@pytest.mark.parametrize("machine", ["one process", "processes", "h100:2"])
def test_sums_are_priced_at_the_width_that_they_travel_in(machine, dtype, monkeypatch):
    if machine == "h100:2" and find_spec("jax_cuda13_plugin") is None:
        pytest.skip("needs the gpu-compiler extra")
    if machine == "processes":
        monkeypatch.setattr(MeshAxes, "across_hosts", True)
    devices = find_target(machine).devices if machine == "h100:2" else None
    # A look-up in a split table is summed over a model axis, and a product of the batch over a data axis.
    axis, layouts, step = ("model", ("model",), lambda w, ids: (w, w[ids]))
    if machine == "processes":
        axis, layouts, step = ("data", None, lambda w, ids: (w + w[ids].T @ w[ids], None))
    problem = traced(step, jax.ShapeDtypeStruct((128, 128), dtype), np.zeros(64, np.int32))
    strategy = Strategy(ml.Mesh({axis: 2}, devices=devices), layouts=layouts)
    sent = problem.compile(strategy)[0].sent_bytes
    assert problem.price(strategy, ONLY_LINKS).communication == sent > 0
    if machine == "h100:2":
        assert sent == 64 * 128 * (2 if dtype == jnp.bfloat16 else 4)


@pytest.mark.parametrize("devices", [2, 3])
def test_bfloat16_sums_between_processes_travel_in_16_bits_and_are_right(devices, monkeypatch):
    monkeypatch.setattr(MeshAxes, "across_hosts", True)
    x = np.random.default_rng(0).integers(-2, 3, (12, 120)).astype(jnp.bfloat16)
    loop = ml.Loop(lambda w, x: (x.T @ x, None), jnp.zeros((120, 120), x.dtype), mesh=ml.Mesh({"data": devices}))
    loop.step(x)
    np.testing.assert_array_equal(np.float32(loop.state), np.float32(x).T @ np.float32(x))
    assert {each.dtype for each in loop.explain().collectives} == {"u16"}
