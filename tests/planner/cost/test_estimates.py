"""Proposed layouts and the cost model, with no compilation unless a test says so."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jobs import mixture
from planner import convnet, gpt, training_job

import meshloom as ml
from meshloom._compiler.strategy import Strategy
from meshloom._layout.patterns import resolve_layouts
from meshloom._planner.cost import folding
from meshloom._planner.cost.network import Network
from meshloom._planner.search.problem import Problem
from meshloom._planner.search.proposal import Proposal
from meshloom._planner.search.workload import Workload
from meshloom._planner.targets.chips import Chip, Rates
from meshloom._planner.targets.measure import measure

COLUMNS, ROWS = (None, "model"), ("model", None)


ONLY_ARITHMETIC = Rates(Chip(0, 1.0, np.inf, np.inf, 0.0, ""), {}, 0.0)
ONLY_LINKS = Rates(Chip(0, np.inf, np.inf, 1.0, 0.0, ""), {}, 0.0)


def traced(step, state, batch):
    return Problem(step, state, batch, [Strategy(ml.Mesh("data:1"))])


def proposal(problem):
    return Proposal(Workload(problem.graph, problem.inputs, "data"), problem.leaves, problem.batch_leaves)


def propose_layouts(problem):
    return proposal(problem).layouts(["model"])


def zeros(shapes):
    return lambda key: {name: jnp.zeros(shape) for name, shape in shapes.items()}


@pytest.mark.parametrize("options", [{}, {"stacked": True, "remat": True, "compute_dtype": "bfloat16"}])
def test_the_proposal_for_gpt2_splits_every_leaf_as_its_own_rules_do(options):
    model = ml.models.GPT2(101, 16, 32, 2, 4, **options)
    problem = traced(*gpt(model, 8))
    leaves = problem.leaves
    described = list(leaves), [value.shape for value in leaves.values()], ml.Mesh("data:2,model:4")
    proposed = propose_layouts(problem)
    assert resolve_layouts(*described, proposed) == resolve_layouts(*described, model.layouts)
    assert len(proposed) <= len(model.layouts)


@pytest.mark.slow
def test_proposed_layouts_for_gpt2_compile_to_no_more_memory(links):
    model = ml.models.GPT2(101, 16, 32, 2, 4, stacked=True)
    proposed, written = (
        ml.plan(*gpt(model, 8), layouts=rules, mesh="data:2,model:4", update="replicated", recompute="none").best
        for rules in (None, model.layouts)
    )
    assert proposed.peak_bytes <= 1.1 * written.peak_bytes


def test_separate_projections_a_gate_and_an_untied_head():
    def loss(p, ids):
        x = p["embed"][ids]
        q, k, v = ((x @ p[name]).reshape(8, 5, 4, 8) for name in "qkv")
        x = x + jax.nn.dot_product_attention(q, k, v).reshape(x.shape) @ p["out"]
        x = x + (jax.nn.silu(x @ p["gate"]) * (x @ p["up"])) @ p["down"]
        return jnp.take_along_axis(jax.nn.log_softmax(x @ p["head"]), ids[..., None], -1).mean()

    shapes = dict.fromkeys(("q", "k", "v", "out"), (32, 32))
    shapes |= {"gate": (32, 96), "up": (32, 96), "down": (96, 32), "embed": (50, 32), "head": (32, 50)}
    rules = propose_layouts(traced(*training_job(zeros(shapes), loss, np.zeros((8, 5), np.int32))))
    assert rules == {f"params/{n}": ROWS if n in ("out", "down", "embed") else COLUMNS for n in shapes}


@pytest.mark.parametrize("attend", [jax.nn.dot_product_attention, ml.attention])
def test_a_few_heads_with_a_dimension_of_their_own_are_split_and_are_not_experts(attend):
    def loss(p, x):
        q, k, v = (jnp.einsum("btd,dhe->bthe", x, p["layers"][0][name]) for name in "qkv")
        return jnp.sin(jnp.einsum("bthe,hed->btd", attend(q, k, v), p["layers"][0]["out"])).mean()

    block = zeros(dict.fromkeys("qkv", (48, 3, 16)) | {"out": (3, 16, 48)})
    found = proposal(traced(*training_job(lambda key: {"layers": [block(key)]}, loss, np.zeros((8, 5, 48)))))
    expected = {f"layers/0/{name}": (None, "model", None) for name in "qkv"} | {"layers/0/out": ("model", None, None)}
    assert found.layouts(["model"]) == expected and "expert" not in found.limits


@pytest.mark.parametrize("dispatch", ["dense", "sorted"])
def test_experts_are_not_heads(dispatch):
    loss, params = mixture(dispatch)
    found = proposal(traced(*training_job(lambda key: params, loss, np.zeros((6, 10, 8), np.float32))))
    expected = {"params/up": ("expert", None, "model"), "params/down": ("expert", "model", None)}
    assert found.layouts(["expert", "model"]) == expected and found.limits["expert"] == 4


def test_convolutions_pair_their_channels():
    rules = propose_layouts(traced(*convnet(32, 8)))
    assert (rules["params/0"], rules["params/1"]) == ((None, None, *COLUMNS), (None, None, *ROWS))


def test_a_step_with_no_products_gets_no_rules():
    job = training_job(zeros({"scale": (32, 32)}), lambda p, x: (x * p["scale"][None]).mean(), np.zeros((8, 32, 32)))
    assert propose_layouts(traced(*job)) == {}


def test_the_proposal_for_a_mixtral_has_its_own_rules_stages_and_tokens():
    model = ml.models.Llama(64, 16, 32, 2, 4, hidden=48, experts=4, model_type="mixtral", stacked=True)
    problem = traced(*gpt(model, 8))
    found, shapes = proposal(problem), [value.shape for value in problem.leaves.values()]
    described = list(problem.leaves), shapes, ml.Mesh("expert:2,model:4")
    assert resolve_layouts(*described, found.layouts(["expert", "model"])) == resolve_layouts(*described, model.layouts)
    assert {rule[0] for rule in found.layouts(["stage"]).values()} == {"stage"}
    assert found.limits == {"stage": 2, "expert": 4, "model": 32, "seq": 17}


def test_features_are_not_tokens_and_kernels_of_convolutions_are_not_experts():
    assert proposal(traced(*scanned(3, 8))).limits.keys() == {"stage", "model"}
    assert proposal(traced(*convnet(32, 8))).limits.keys() == {"model"}


def scanned(layers, rows, width=16):
    def loss(p, x):
        return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w["up"]) @ w["down"], None), x, p)[0].mean()

    def step(params, x):
        value, grads = ml.accumulate(loss, params, x, microbatches=1)
        return jax.tree.map(jnp.subtract, params, grads), value

    shapes = {"up": (layers, width, 4 * width), "down": (layers, 4 * width, width)}
    return step, lambda: zeros(shapes)(None), np.zeros((rows, width), np.float32)


SPLIT = {"up": (None, None, "model"), "down": (None, "model")}


@settings(max_examples=8)
@given(
    st.integers(1, 4),
    st.sampled_from([(1, 1), (2, 4), (4, 2), (8, 1), (1, 2)]),
    st.sampled_from(["sharded", "replicated", "layerwise"]),
    st.sampled_from([1, 2]),
)
def test_all_axes_share_the_arithmetic_and_the_traffic_is_the_compiled_program_s(layers, sizes, update, microbatches):
    problem, mesh = traced(*scanned(layers, 16)), ml.Mesh(dict(zip(("data", "model"), sizes, strict=True)))
    strategy = Strategy(mesh, update=update, microbatches=microbatches, layouts=SPLIT)
    # Two products a layer, each with two more in the backward pass.
    assert problem.price(strategy, ONLY_ARITHMETIC).seconds == layers * 2 * 3 * (2 * 16 * 16 * 64) / mesh.size
    if layers > 1:  # XLA drops what the only round of a loop makes for the next.
        sent = problem.compile(strategy)[0].sent_bytes
        assert problem.price(strategy, ONLY_LINKS).communication == pytest.approx(sent, rel=0.01, abs=16)


def test_replicas_beyond_the_rows_save_nothing_and_recomputing_costs_its_products():
    problem = traced(*scanned(3, 4))

    def seconds(mesh, **options):
        return problem.price(Strategy(ml.Mesh(mesh), microbatches=1, **options), ONLY_ARITHMETIC).seconds

    assert seconds("data:8") == seconds("data:4") == seconds("data:4", recompute="cheap")
    # The second product's result is not needed again.
    assert seconds("data:4", recompute="all") == pytest.approx(seconds("data:4") * 7 / 6)


@pytest.mark.parametrize(("stages", "microbatches", "rounds"), [(2, 4, 1), (4, 8, 1), (2, 4, 2)])
def test_a_pipeline_pays_for_its_bubble(stages, microbatches, rounds):
    problem = traced(*scanned(4, 8))
    alone = problem.price(Strategy(ml.Mesh("data:1"), microbatches=1), ONLY_ARITHMETIC)
    staged = Strategy(
        ml.Mesh({"stage": stages}), microbatches=microbatches, layouts={"*": ("stage",)}, interleave=rounds
    )
    found = problem.price(staged, ONLY_ARITHMETIC)
    assert alone.bubble == 0 and found.arithmetic == pytest.approx(alone.arithmetic / stages)
    assert found.bubble / found.seconds == pytest.approx((stages - 1) / (rounds * microbatches + stages - 1))


@pytest.mark.parametrize(
    "options", [{"update": "replicated"}, {}, {"update": "layerwise", "recompute": "all"}, {"microbatches": 4}], ids=str
)
def test_the_memory_is_near_the_compiler_s(options):
    problem = traced(*scanned(8, 1024, width=128))
    strategy = Strategy(ml.Mesh("data:4"), **{"microbatches": 1} | options)
    found = problem.price(strategy, ONLY_ARITHMETIC)
    assert found.state_bytes + found.working_bytes == pytest.approx(problem.compile(strategy)[0].peak_bytes, rel=0.3)


@pytest.mark.parametrize("named", [list, lambda layers: {f"layer_{i}": x for i, x in enumerate(layers)}])
def test_a_few_written_out_layers_price_all(named, monkeypatch):
    def loss(params, x):
        for layer in params if isinstance(params, list) else (params[f"layer_{i}"] for i in range(16)):
            x = x + jnp.tanh(x @ layer["up"]) @ layer["down"]
        return x.mean()

    job = training_job(
        lambda key: named([zeros({"up": (16, 64), "down": (64, 16)})(key)] * 16), loss, np.zeros((8, 16))
    )
    strategy, rates = Strategy(ml.Mesh("data:2")), Rates(Chip(0, 1e3, 1e2, 1e1, 0.0, ""), {}, 0.0)
    folded = traced(*job)
    found = folded.price(strategy, rates)
    monkeypatch.setattr(folding, "_FEWEST_LAYERS", 100)
    whole = traced(*job)
    expected = whole.price(strategy, rates)
    assert folded.operations < 0.7 * whole.operations
    for part in ("arithmetic", "communication", "state_bytes", "working_bytes"):
        assert getattr(found, part) == pytest.approx(
            getattr(expected, part), rel=0.2 if part == "working_bytes" else 0.05
        ), part


def network(platform, shape):
    """Two islands of four devices, with links of 100 and a network of 10."""
    devices = [
        SimpleNamespace(platform=platform, process_index=i // 4, slice_index=i // 4, coords=(i % 2, i // 2 % 2, 0))
        for i in range(8)
    ]
    mesh = SimpleNamespace(devices=np.reshape(devices, tuple(shape.values())), axis_names=tuple(shape), shape=shape)
    return Network(mesh, Rates(Chip(0, 1.0, 1.0, 100.0, 0.0, "", 10.0), {}, 0.0))


def test_links_inside_a_host_and_between_hosts_have_their_own_rates():
    seconds = network("gpu", {"replica": 2, "data": 4}).seconds
    assert seconds("all_gather", ("data",), 800) == seconds("reduce_scatter", ("data",), 800) == 600 / 100
    assert seconds("all_reduce", ("data",), 800) == 2 * 600 / 100
    assert seconds("all_gather", ("replica",), 800) == 400 / 10
    # Four network cards share what leaves a host, but not in an all-to-all.
    assert seconds("all_gather", ("replica", "data"), 800) == 400 / 4 / 10
    assert seconds("all_to_all", ("replica", "data"), 800) == 400 / 10
    assert (seconds("exchange", ("data",), 800), seconds("exchange", ("replica",), 800)) == (8, 80)


def test_a_slice_sends_both_ways_on_each_side_and_slices_use_the_network():
    seconds = network("tpu", {"replica": 2, "data": 4}).seconds
    assert seconds("all_gather", ("data",), 800) == 600 / (4 * 100)
    assert seconds("all_gather", ("replica", "data"), 800) == 600 / (4 * 100) + 400 / 4 / 10
    assert seconds("reduce_scatter", ("data",), 800) == (400 + 200 + 200) / 100


def test_the_local_devices_are_measured_once():
    rates = measure(tuple(jax.devices()))
    chip = rates.chip
    assert chip.source == "measured" and chip.network_bandwidth is None and measure(tuple(jax.devices())) is rates
    assert 1e7 < chip.flops < 1e14 and 1e6 < chip.link_bandwidth < 1e13 and 0 < chip.hop_seconds < 1
