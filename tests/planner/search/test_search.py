"""What the search finds with no layouts, and that a loop runs it as one device would."""

import json
from importlib.util import find_spec
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jobs import draw
from oracle import assert_trees_close, on_one_device
from pipeline_jobs import accumulating, regression_loss, stack
from processes import launch, python, records

import meshloom as ml
from meshloom._planner.cost.estimate import Cost
from meshloom._planner.search import search
from meshloom._planner.targets import find as targets
from meshloom._planner.targets import tpus

pytestmark = pytest.mark.usefixtures("links")
needs_compiler = pytest.mark.skipif(find_spec("jax_cuda13_plugin") is None, reason="needs the gpu-compiler extra")
OPTIMIZER = optax.sgd(1.0, momentum=0.9)


def job(loss, shapes, *batch):
    """With shapes only, so that it may be large."""

    def state():
        keys = jax.random.split(jax.random.key(0), len(shapes))
        params = {n: jax.random.normal(k, s) / s[-2] ** 0.5 for k, (n, s) in zip(keys, shapes.items(), strict=True)}
        return {"params": params, "slots": OPTIMIZER.init(params)}

    def step(state, x):
        value, grads = ml.accumulate(loss, state["params"], x, microbatches=1)
        updates, slots = OPTIMIZER.update(grads, state["slots"])
        return {"params": optax.apply_updates(state["params"], updates), "slots": slots}, value

    return step, state, jax.ShapeDtypeStruct(batch, np.float32)


def deep(layers, width, *rows):
    def loss(params, x):
        y, _ = jax.lax.scan(lambda x, w: (x + jax.nn.gelu(x @ w["up"]) @ w["down"], None), x, params)
        return jnp.square(y - x).mean()

    return job(loss, {"up": (layers, width, 4 * width), "down": (layers, 4 * width, width)}, *rows, width)


def mixture(width, *rows):
    def loss(params, x):
        gates = jax.nn.softmax(x @ params["router"])
        hidden = jnp.tanh(jnp.einsum("bd,edh->ebh", x, params["up"]))
        return jnp.square(jnp.einsum("ebd,be->bd", jnp.einsum("ebh,ehd->ebd", hidden, params["down"]), gates)).mean()

    return job(loss, {"router": (width, 4), "up": (4, width, width), "down": (4, width, width)}, *rows, width)


@pytest.fixture
def two_devices(monkeypatch):
    monkeypatch.setattr(targets, "jax", SimpleNamespace(devices=lambda: jax.devices()[:2]))


@pytest.mark.parametrize(
    ("rate", "sizes", "axis"),
    [(1e11, (8, 128, 4096), "data"), (1e7, (8, 256, 1024), "stage"), (1e8, (1, 256, 8), "model")],
    ids=["a fast link", "a slow link", "few rows"],
)
def test_the_choice_follows_the_link_and_the_shapes(links, two_devices, rate, sizes, axis):
    links(rate)
    best = ml.plan(*deep(*sizes), compiles=1, update="sharded").best
    assert best.mesh[axis] == 2
    assert (best.microbatches >= 4 and best.bubble_seconds > 0) == (axis == "stage")


def test_one_long_row_is_split_by_tokens_and_recomputed_to_fit(two_devices):
    sizes = deep(16, 16, 1, 2**14)
    roomy = ml.plan(*sizes, compiles=1, update="sharded", recompute="none").best
    tight = ml.plan(*sizes, compiles=1, update="sharded", memory_bytes=roomy.peak_bytes // 8).best
    assert roomy.mesh == tight.mesh == {"data": 1, "seq": 2} and (roomy.recompute, tight.recompute) == (None, "all")
    assert tight.activation_bytes < roomy.activation_bytes / 8


@pytest.mark.parametrize(
    ("sizes", "mesh", "options", "layout"),
    [
        (deep(4, 16, 8, 6), "replica:2,data:2,seq:2", {"recompute": "all"}, (("data", "seq"), (), ())),
        (deep(4, 16, 8), "stage:2,data:2,model:2", {"microbatches": 4}, (("stage", "data"), (), ("model",))),
        (mixture(16, 8), "data:2,expert:4", {}, (("expert",), ("data",), ())),
    ],
    ids=["hybrid", "stages", "experts"],
)
def test_a_saved_plan_carries_every_choice_to_the_loop(sizes, mesh, options, layout, tmp_path):
    step, state, like = sizes
    plan = ml.plan(step, state, like, mesh=mesh, update="sharded", compiles=1, **options)
    plan.save(tmp_path / "plan.json")
    assert ml.Plan.load(tmp_path / "plan.json") == plan
    batch = np.random.default_rng(0).normal(size=like.shape).astype(np.float32)
    loop = ml.Loop(step, state, plan=ml.Plan.load(tmp_path / "plan.json"))
    value = loop.step(batch)
    # The momentum is the gradient, and so shows any change at its own scale.
    assert_trees_close((loop.state, value[None]), on_one_device(step, state(), [batch]))
    report = loop.explain()
    assert (report.peak_bytes, report.collectives) == (plan.best.peak_bytes, plan.best.collectives)
    axes = [set(sum(each, ())) for each in ({x.path: x.layout for x in report.leaves}["params/up"], layout)]
    assert axes[0] == axes[1] and bool(report.bubble) == ("stage" in mesh)


def test_a_plan_takes_calls_with_different_counts():
    def step(w, x):
        pairs = (x, 4), (x[:6], 6)
        one, other = (ml.accumulate(lambda w, x: (x @ w).mean(), w, rows, microbatches=n)[1] for rows, n in pairs)
        return w - one - other, None

    job = step, jnp.ones((8, 8)), jnp.ones((16, 8))
    plan = ml.plan(*job, mesh="data:1", compiles=1)
    assert [candidate.microbatches for candidate in plan.candidates] == [1, 2]


def test_a_step_that_xla_fails_on_ends_the_search_early_and_says_why(monkeypatch):
    def fail(problem, strategy):
        raise jax.errors.JaxRuntimeError("INTERNAL: no tiling\nand more")

    monkeypatch.setattr(search.Problem, "compile", fail)
    said = []
    with pytest.raises(ValueError, match=r"No candidate compiles.\nLeft out .*: INTERNAL: no tiling$"):
        ml.plan(*deep(2, 16, 8), progress=said.append)
    assert 4 <= sum(line.startswith("Left out") for line in said) <= 5


def test_a_loop_s_own_axes_come_before_a_plan_s():
    step, state, like = deep(2, 16, 8)
    plan = ml.plan(step, state, like, mesh="replica:2,data:4", update="sharded", compiles=1)
    assert (plan.best.batch_axis, plan.best.state_axis) == (("replica", "data"), ("data",))
    report = ml.Loop(step, state, plan=plan, state_axis="replica").explain()
    assert report.device_bytes == report.state_bytes / 2 == 2 * plan.best.state_bytes


@needs_compiler
def test_over_a_slow_network_the_state_is_sharded_inside_each_host(monkeypatch):
    slow = targets.GPUS["h100"]._replace(network=1e9)
    monkeypatch.setitem(targets.GPUS, "h100", slow)
    step, state, like = deep(4, 1024, 2**14)
    best = ml.plan(step, state, like, target="h100:2x2", layouts={}, update="layerwise", compiles=1).best
    assert (best.mesh, best.state_axis) == ({"replica": 2, "data": 2}, ("data",))


@needs_compiler
def test_slots_go_to_the_host_when_nothing_else_fits():
    def step(state, x):
        grads = jax.grad(lambda params: sum((x @ w).sum() for w in params) ** 2)(state["params"])
        updates, slots = optax.adam(1.0).update(grads, state["slots"])
        return {"params": optax.apply_updates(state["params"], updates), "slots": slots}, None

    params = [jax.ShapeDtypeStruct((1024, 1024), np.float32)] * 8
    state = {"params": params, "slots": jax.eval_shape(optax.adam(1.0).init, params)}
    options = {"target": "h100:1", "compiles": 1, "memory_bytes": 90 * 2**20}
    best = ml.plan(step, state, jax.ShapeDtypeStruct((8, 1024), np.float32), **options).best
    assert best.host_bytes == 64 * 2**20 and best.state_bytes < 33 * 2**20
    assert json.dumps(best.layouts).count("pinned_host") == 16


@needs_compiler
def test_a_plan_fits_only_in_the_pinned_memory_that_xla_grants(monkeypatch):
    def step(state, x):
        grads = jax.grad(lambda params: sum((x @ w).sum() for w in params) ** 2)(state["params"])
        updates, slots = optax.adam(1.0).update(grads, state["slots"])
        return {"params": optax.apply_updates(state["params"], updates), "slots": slots}, None

    params = [jax.ShapeDtypeStruct((2**15, 2**15), np.float32)] * 9
    job = step, {"params": params, "slots": jax.eval_shape(optax.adam(1.0).init, params)}, np.ones((8, 2**15), "f")
    plan = ml.plan(*job, target="h100:1", compiles=1, memory_bytes=100 << 30)
    assert not plan.candidates[0].fits and "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB" in str(plan)
    monkeypatch.setenv("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", "72")
    assert ml.plan(*job, target="h100:1", compiles=1, memory_bytes=100 << 30).best.host_bytes == 72 << 30


def test_a_tpu_s_cycles_are_counted_a_trip_and_replace_the_roofline():
    program = """
%body (p: (s32[])) -> (s32[]) {
  %a = bf16[8] fusion(%x), backend_config={"window_config":{"estimated_cycles":"1000"}}
  %k = bf16[8] custom-call(%a), custom_call_target="tpu_custom_call", backend_config={"estimated_cycles":"7"}
}
ENTRY %main (p: f32[]) -> f32[] {
  %loop = (s32[]) while(%tuple), body=%body, backend_config={"known_trip_count":{"n":"3"}}
  %b = f32[2] fusion(%y), backend_config={"estimated_cycles":"9223372036854775807"}
  %c = f32[2] fusion(%y), backend_config={"estimated_cycles":"500"}
}
"""
    assert tpus.count_cycles(program) == 3500
    estimate = Cost(4.0, 0.5, 0.0, 1.0, 0, 0, 0, 0, [])
    found, clock = search.by_cycles(estimate, 3 * 10**9, tpus.CLOCKS["v5e"])
    assert found.seconds == pytest.approx(3 / 1.5 + 1 + 0.5, rel=0.01)
    # With no known clock, cycles still rank the candidates after the first.
    first, clock = search.by_cycles(estimate, 6, None)
    assert first == estimate and search.by_cycles(estimate, 12, clock)[0].arithmetic == 7


def test_several_slices_are_asked_of_the_compiler(monkeypatch):
    def describe(name, platform, num_slices=1, **options):
        grid = [(s, x, y) for s in range(num_slices) for x in range(4) for y in range(4)]
        devices = [SimpleNamespace(device_kind="TPU v5 lite", slice_index=s, coords=(x, y, 0)) for s, x, y in grid]
        return SimpleNamespace(devices=devices)

    monkeypatch.setattr(tpus.importlib.util, "find_spec", lambda name: True)
    monkeypatch.setattr(tpus.topologies, "get_topology_desc", describe)
    one, three = map(targets.find_target, ("v5e:4x4", "3xv5e:4x4"))
    assert (len(one.devices), len(three.devices)) == (16, 48) and one.chip == three.chip


WORKER = """
import json, jax, jax.numpy as jnp, meshloom as ml
ml.initialize(cpu_devices=1)
def step(w, x):
    return w - jax.grad(lambda w: jnp.tanh(x @ w).mean())(w), None
w, x = jnp.ones((32, 32)), jnp.ones((8, 32))
plan = ml.plan(step, w, x, compiles=2, timed=True)
ml.Loop(step, w, plan=plan).step(x)
print(f"plan={json.dumps(plan.to_dict())}")
"""


@pytest.mark.processes
@pytest.mark.slow
def test_all_processes_measure_together_and_reach_one_plan():
    done = launch("-n", "2", "--", *python(WORKER))
    assert done.returncode == 0, done.stdout + done.stderr
    first, second = records(done.stdout, "plan")
    assert first == second and first["chip"]["network_bandwidth"] > 0 < first["candidates"][0]["measured_step_seconds"]


@pytest.mark.processes
@pytest.mark.slow
def test_a_process_may_plan_without_the_others():
    script = """
import jax, json, numpy as np, meshloom as ml
ml.initialize()
step, x = lambda w, x: (w + x.mean(), x.sum()), np.ones(4, np.float32)
if jax.process_index() == 1:
    print("notes=" + json.dumps(ml.plan(step, x, x, compiles=1).notes))
print(f"total={ml.Loop(step, x).step(x)}")
"""
    done = launch("-n", "2", "--", *python(script))
    assert records(done.stdout, "total") == [4, 4], done.stderr
    assert "the rates are assumed" in records(done.stdout, "notes")[0][-1]


def test_a_plan_chooses_and_keeps_its_rounds(tmp_path, links, two_devices):
    links(1e11)
    job, batch = accumulating(regression_loss, {"layers": stack(8, 64, 512)}, 2), draw(0, 512, 64)
    ml.plan(*job, batch, mesh="stage:2", microbatches=2, compiles=1).save(tmp_path / "plan.json")
    plan = ml.Plan.load(tmp_path / "plan.json")
    loop = ml.Loop(*job, plan=plan)
    loop.step(batch)
    assert plan.best.interleave == 4 and loop.explain().bubble == pytest.approx(1 / 9)
    assert_trees_close(loop.state, on_one_device(*job, [batch])[0])
