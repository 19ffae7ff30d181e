import json
import sys
from pathlib import Path
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec
from oracle import assert_trees_close, on_one_device
from pictures import bar_widths

import meshloom as ml
from meshloom._state.variable import backing_of

pytestmark = pytest.mark.usefixtures("links")

OPTIMIZER = optax.sgd(0.1, momentum=0.9)


def loss(params, x):
    return jnp.mean((jnp.tanh(x @ params["up"]) @ params["down"] - x) ** 2)


def step(state, x):
    value, grads = ml.accumulate(loss, state["params"], x, microbatches=2)
    updates, slots = OPTIMIZER.update(grads, state["slots"])
    return {"params": optax.apply_updates(state["params"], updates), "slots": slots}, value


def make_state(width=16, hidden=64):
    generator = np.random.default_rng(0)
    shapes = {"up": (width, hidden), "down": (hidden, width)}
    params = {name: generator.normal(0, 0.2, shape).astype(np.float32) for name, shape in shapes.items()}
    return {"params": params, "slots": OPTIMIZER.init(params)}


def shaped(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


def state_shapes(width, hidden):
    params = {"up": shaped(width, hidden), "down": shaped(hidden, width)}
    return {"params": params, "slots": jax.eval_shape(OPTIMIZER.init, params)}


BATCH = np.random.default_rng(1).normal(size=(32, 16)).astype(np.float32)


@pytest.fixture(scope="module")
def plan():
    return ml.plan(step, make_state(), BATCH, compiles=2)


@pytest.mark.parametrize("rate", [lambda: 0.5, lambda: jnp.asarray(0.5)], ids=["number", "array"])
def test_weak_scalars_stay_weak(rate):
    def decay(state, scale):
        return {"w": state["w"] * state["rate"] * scale, "rate": state["rate"] / 2}, None

    assert ml.plan(decay, {"w": jnp.ones(8, jnp.bfloat16), "rate": rate()}, 2.0, mesh="data:1").best.fits


def test_a_path_is_not_a_plan():
    with pytest.raises(TypeError, match=r"Plan\.load"):
        ml.Loop(step, make_state, plan="plan.json")


def test_candidates_are_ranked_and_include_plain_data_parallelism(plan):
    seconds = [candidate.estimated_step_seconds for candidate in plan.candidates]
    assert seconds == sorted(seconds) and seconds[0] > 0
    assert all(candidate.fits for candidate in plan.candidates)
    assert ({"data": 8}, "replicated", 2) in [(c.mesh, c.update, c.microbatches) for c in plan.candidates]
    assert plan.considered > len(plan.candidates)
    for x in plan.candidates:
        parts = x.arithmetic_seconds, x.communication_seconds, x.bubble_seconds
        assert sum(parts) == pytest.approx(x.estimated_step_seconds) and min(parts) >= 0
        assert x.state_bytes + x.gathered_bytes + x.activation_bytes == x.peak_bytes
    assert "estimate" in str(plan)


def test_a_saved_plan_runs_as_planned_and_equals_one_device(plan, tmp_path):
    plan.save(tmp_path / "plan.json")
    loaded = ml.Plan.load(tmp_path / "plan.json")
    assert loaded == plan
    expected = on_one_device(step, make_state(), [BATCH])
    for choice, candidate in ((loaded, plan.best), (loaded.candidates[-1], plan.candidates[-1])):
        loop = ml.Loop(step, make_state(), plan=choice)
        value = loop.step(BATCH)
        assert_trees_close((loop.state, value[None]), expected)
        report = loop.explain()
        assert (report.mesh, report.update) == (candidate.mesh, candidate.update)
        assert (report.peak_bytes, report.collectives) == (candidate.peak_bytes, candidate.collectives)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_plan_of_each_version_loads_prints_and_runs(version):
    old = ml.Plan.load(Path(__file__).parent.parent / "data" / "plans" / f"version-{version}.json")
    assert old.best.interleave == (1 if version < 3 else None)
    assert (
        (old.best.arithmetic_seconds is None) == (version == 1)
        and "data:4,model:2" in str(old)
        and "<svg" in old._repr_html_()
    )
    loop = ml.Loop(step, make_state(), plan=old)
    value = loop.step(BATCH)
    assert_trees_close((loop.state, value[None]), on_one_device(step, make_state(), [BATCH]))
    assert loop.explain().device_bytes == old.best.state_bytes


def test_the_picture_has_a_bar_for_each_part_in_proportion(plan):
    picture = ElementTree.fromstring(plan.to_svg())
    widths = bar_widths(picture, "communication")
    seconds = [candidate.communication_seconds for candidate in plan.candidates]
    assert np.allclose(widths, np.multiply(seconds, max(widths) / max(seconds)), atol=0.2)
    assert len(bar_widths(picture, "activations")) == len(plan.candidates)


def test_names_stay_text_on_a_page_and_in_a_terminal():
    name = "<script>\x1b[2J&"
    job = lambda state, x: ({name: state[name] + x.sum()}, None), {name: shaped(4096)}, shaped(8)
    plan = ml.plan(*job, mesh="data:2", memory_bytes=100)
    page = ElementTree.fromstring(plan._repr_html_())
    assert not page.findall(".//{*}script") and "<script>\\x1b[2J&" in "".join(page.itertext())
    assert "\x1b" not in str(plan)


def test_timing_ranks_by_real_steps_and_leaves_the_state_alone():
    count = ml.Variable(0.0, mesh=ml.Mesh("data:2"))

    def counting_step(state, x):
        count.assign_add(1.0)
        return step(state, x)

    plan = ml.plan(counting_step, state_shapes(16, 64), BATCH, mesh="data:2", compiles=2, timed=True)
    seconds = [candidate.measured_step_seconds for candidate in plan.candidates]
    assert seconds == sorted(seconds) and seconds[0] > 0 and "step (measured)" in str(plan)
    assert float(count.value) == 0


def test_a_time_limit_leaves_one_candidate_and_a_note():
    said = []
    plan = ml.plan(step, make_state(), BATCH, time_limit=1e-6, progress=said.append)
    assert len(plan.candidates) == plan.considered == 1 and "raise time_limit" in plan.notes[-1]
    assert "ms a step" in said[-2] and said[-1].startswith("Compiling")


def test_printed_rules_can_be_pasted(plan):
    namespace = {}
    exec(str(plan)[str(plan).index("layouts = {") :].split("\n\n")[0], namespace)
    assert namespace["layouts"] == {"params/up": (None, "model"), "params/down": ("model", None)}


@pytest.mark.parametrize("text", ["", "[]", '{"version": 2}', '{"version": 1}', '{"version": 1, "candidates": []}'])
def test_a_file_that_is_no_plan_is_named(text, tmp_path):
    (tmp_path / "other.json").write_text(text)
    with pytest.raises(ValueError, match=r"other\.json is not a saved plan"):
        ml.Plan.load(tmp_path / "other.json")


@pytest.mark.parametrize(
    ("depth", "size", "message"),
    [(10**5, 2 * 10**5, "recursion"), (1, 20 << 30, "64.0 MiB")],
)
def test_a_deep_or_huge_file_is_refused_at_a_stated_limit(depth, size, message, tmp_path):
    with (tmp_path / "plan.json").open("w") as file:
        file.write("[" * depth + "]" * depth)
        file.truncate(size)
    with pytest.raises(ValueError, match=f"not a saved plan: .*{message}"):
        ml.Plan.load(tmp_path / "plan.json")


def test_terabytes_of_state_are_not_allocated_and_do_not_fit(tmp_path):
    plan = ml.plan(step, state_shapes(2**19, 2**20), shaped(8, 2**19), mesh="data:8", update="sharded")
    nearest = plan.candidates[0]
    assert nearest.state_bytes == 4 * 2**41 // 8 and not nearest.fits
    assert nearest.excess_bytes == nearest.peak_bytes - plan.chip.memory_bytes
    assert plan.largest_arrays[0].device_bytes == 2**41 // 8
    plan.save(tmp_path / "plan.json")
    with pytest.raises(ValueError, match=r"(?s)Nothing fits local.*GiB too much.*params/up.*256.0 GiB"):
        ml.Loop(step, make_state(), plan=ml.Plan.load(tmp_path / "plan.json"))


def test_microbatches_are_added_until_the_activations_fit():
    job = step, state_shapes(16, 512), shaped(2**15, 16)
    whole = ml.plan(*job, mesh="data:8", update="sharded", compiles=1).best
    tight = ml.plan(*job, mesh="data:8", update="sharded", compiles=1, memory_bytes=whole.peak_bytes // 3).best
    assert whole.microbatches == 1 and 2 < tight.microbatches <= 16
    assert tight.peak_bytes <= whole.peak_bytes // 3


def test_layerwise_is_chosen_when_gathered_weights_would_not_fit():
    def deep_loss(layers, x):
        return jax.lax.scan(jax.checkpoint(lambda x, w: (jnp.tanh(x @ w), None)), x, layers)[0].mean()

    def deep_step(layers, x):
        return layers - jax.grad(deep_loss)(layers, x), None

    layers = shaped(24, 256, 256)
    plan = ml.plan(deep_step, layers, shaped(8, 256), mesh="data:8", memory_bytes=4 * layers.size, compiles=1)
    assert [(c.update, c.fits) for c in plan.candidates] == [("layerwise", True), ("replicated", False)]


@pytest.mark.parametrize(
    "rules",
    [
        {"layouts": {"up": PartitionSpec(None, "tensor"), "down": ["tensor", None]}},
        {"layouts": "hidden:tensor", "dims": {"up": ("embed", "hidden"), "down": ("hidden", "embed")}},
    ],
)
def test_the_users_own_axes_and_rules_survive_json(rules, tmp_path):
    plan = ml.plan(
        step,
        state_shapes(256, 4096),
        shaped(8, 256),
        update="replicated",
        microbatches=1,
        compiles=1,
        **rules,
    )
    assert plan.proposed_layouts is None and plan.best.mesh["tensor"] > 1
    plan.save(tmp_path / "plan.json")
    report = ml.Loop(step, make_state(), plan=ml.Plan.load(tmp_path / "plan.json")).explain()
    assert {leaf.path: leaf.layout for leaf in report.leaves}["params/up"] == ((), ("tensor",))


def test_keys_numbers_static_leaves_and_variables():
    def ones():
        return jnp.ones((32, 16))

    def counting_step(state, x):
        key, noise = jax.random.split(state["key"])
        state["table"].assign_add(state["rate"] * x + jax.random.normal(noise))
        return state | {"key": key, "count": state["count"] + 1}, x.mean()

    table = ml.Variable(ones, mesh=ml.Mesh("data:2"))
    state = {"table": table, "key": jax.random.key(0), "count": 0, "rate": 0.5, "name": "run"}
    state["copy"] = jax.eval_shape(lambda: ml.Variable(jnp.zeros(8)))
    before = backing_of(table).cell.format
    plan = ml.plan(counting_step, state, BATCH, mesh="data:8", update="sharded")
    assert backing_of(table).cell.pending and backing_of(table).cell.format == before
    assert plan.best.microbatches is None and plan.best.state_bytes == 32 * 16 * 4 // 8 + 8 + 4 + 4
    assert json.loads(json.dumps(plan.to_dict()))["candidates"][0]["mesh"] == {"data": 8}
    with pytest.raises(ValueError, match=r"does not call meshloom\.accumulate"):
        ml.plan(counting_step, state, BATCH, microbatches=2)


def test_a_step_that_is_tied_to_a_mesh_is_planned_for_that_mesh():
    layout = ml.Layout(ml.Mesh("data:2,model:2"), ("data", "model"))
    job = lambda state, x: step(state, ml.shard(x, layout)), make_state(), BATCH
    assert ml.plan(*job, mesh="data:2,model:2", compiles=1).best.mesh == {"data": 2, "model": 2}
    with pytest.raises(ValueError, match="on other devices"):
        ml.plan(*job)


def test_an_on_read_variable_settles_the_replicas():
    total = ml.Variable(0.0, mesh=ml.Mesh("data:2"), synchronization="on_read", aggregation="sum")

    def counting_step(state, x):
        return (step(state[0], x)[0], state[1]), None

    plan = ml.plan(counting_step, (make_state(), total), BATCH, compiles=1)
    assert [candidate.mesh for candidate in plan.candidates] == [{"data": 2, "model": 4}]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "v5e-16"}, "a v5e-16 is 'v5e:4x4'"),
        ({"target": "v5e:3x3"}, "whole hosts"),
        ({"compiles": 0}, "compiles must be"),
        ({"update": "zero"}, "update is one of"),
        ({"recompute": "some"}, "recompute is one of"),
        ({"time_limit": -1}, "time_limit is a positive number"),
        ({"time_limit": "3"}, "time_limit is a positive number"),
        ({"target": "h100:2", "timed": True}, "are not here"),
        ({"mesh": "data:16"}, "needs 16 devices"),
        ({"layouts": {"upp": (None, "model")}}, "matches no leaf"),
        ({"microbatches": 5}, "5 microbatches do not divide"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(ValueError, match=message):
        ml.plan(step, make_state(), BATCH, **options)


def test_a_tpu_target_without_libtpu_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "libtpu", None)
    with pytest.raises(ImportError, match=r"pip install 'jax\[tpu\]'"):
        ml.plan(step, make_state(), BATCH, target="v5e:2x4")
