"""Llama and its relatives, split over devices, against what Transformers computed on one."""

import json

import jax
import numpy as np
import optax
import pytest
from llama_references import EXPECTED, IDS, IS_PROMPT, PROMPTS, TINY

import meshloom as ml

slow = pytest.mark.slow
BY_SEQUENCE = {"batch_layouts": {"*": ("data", "seq")}}


def training_loop(model, params, mesh, rate, observe=lambda params, ids: (), **options):
    optimizer = optax.adamw(rate, weight_decay=0.01)

    def step(state, ids):
        params, slots = state
        loss, grads = jax.value_and_grad(model.loss)(params, ids)
        updates, slots = optimizer.update(grads, slots, params)
        return (optax.apply_updates(params, updates), slots), (loss, observe(params, ids))

    return ml.Loop(step, lambda: (params, optimizer.init(params)), mesh=ml.Mesh(mesh), layouts=model.layouts, **options)


# There are 3 rows of 19 tokens, 6 heads in 3 groups, 3 experts, a hidden width of 11 and a vocabulary of 53.
@pytest.mark.parametrize(
    ("kind", "mesh", "options", "splits"),
    [
        ("llama", "data:1,seq:2,model:2", {"stacked": True, "lazy": True}, BY_SEQUENCE),
        ("mixtral", "data:2,expert:2", {"stacked": True, "remat": "qkv"}, {"update": "layerwise"}),
        pytest.param("mistral", "data:2,seq:4", {"stacked": True, "remat": "attention"}, BY_SEQUENCE, marks=slow),
        pytest.param("mixtral", "data:1,seq:2,expert:2,model:2", {"stacked": True}, BY_SEQUENCE, marks=slow),
        pytest.param("qwen2", "data:1,model:4", {"remat": True}, {}, marks=slow),
        pytest.param("qwen3", "data:1", {"stacked": True, "remat": "products"}, {}, marks=slow),
    ],
)
def test_logits_and_three_updates_equal_transformers(kind, mesh, options, splits):
    model, params = ml.models.load(TINY / kind, **options)
    losses, logits = training_loop(model, params, mesh, 1e-2, model.logits, **splits).run([IDS] * 4)
    np.testing.assert_allclose(logits[0], EXPECTED[f"{kind}.logits"], rtol=0, atol=1e-4)
    np.testing.assert_allclose(losses, EXPECTED[f"{kind}.losses"], rtol=0, atol=1e-4)


@slow
@pytest.mark.parametrize(
    ("mesh", "options"), [("data:2,seq:2,model:2", {"tied": True}), ("data:2,seq:2,expert:2", {"experts": 4})]
)
def test_no_device_receives_the_tokens_of_others(mesh, options):
    model = ml.models.Llama(400, 256, 16, 1, 4, hidden=8, stacked=True, **options)

    def step(params, ids):
        return jax.tree.map(lambda x, dx: x - dx, params, jax.grad(model.loss)(params, ids)), ()

    loop = ml.Loop(
        step, lambda: model.init(jax.random.key(0)), mesh=ml.Mesh(mesh), layouts=model.layouts, **BY_SEQUENCE
    )
    for collective in loop.explain(np.zeros((4, 256), np.int32)).collectives:
        if collective.kind != "collective-permute" and "weight" not in collective.cause:
            is_sum = collective.kind == "all-reduce" and not {"data", "seq"} & set(collective.axes)
            assert is_sum or collective.bytes <= 4 * 256 * 4, collective


@slow
def test_generation_in_evaluate_gathers_each_weight_once():
    model, params = ml.models.load(TINY / "qwen2", stacked=True)
    loop = ml.Loop(lambda params, batch: (params, ()), params, mesh=ml.Mesh("data:2"), layouts=model.layouts)
    found = loop.evaluate(lambda p, batch, _: model.generate(p, batch[0], 10, mask=batch[1]), [(PROMPTS, IS_PROMPT)])
    np.testing.assert_array_equal(found, EXPECTED["qwen2.greedy"])
    (graph,) = (call.steps.program.step.graph for call in loop._programs.calls)
    (decoding,) = (node for node in graph.nodes if node.name == "while")
    before, inside = (
        [x.shape for node in nodes if node.traits.collective == "all_gather" for x in node.outputs if x.is_float]
        for nodes in (graph.nodes, decoding.bodies[1].walk())
    )
    assert (before.count((53, 12)), inside) == (1, [])


@pytest.fixture(scope="module")
def smollm2():
    pytest.importorskip("huggingface_hub")
    reference = json.loads((TINY / "smollm2.json").read_text())
    return reference, np.array([reference["input_ids"]], np.int32)


@pytest.mark.exhaustive
@pytest.mark.download
def test_smollm2_computes_as_in_transformers(smollm2):
    reference, ids = smollm2
    model, params = ml.models.load(reference["model"])
    np.testing.assert_allclose(model.logits(params, ids)[0, :, ::4099], reference["logits"], rtol=0, atol=1e-3)
    loss, grads = jax.value_and_grad(model.loss)(params, ids)
    np.testing.assert_allclose(loss, reference["losses"][0], rtol=0, atol=1e-3)
    assert {leaf.dtype.name for leaf in jax.tree.leaves((params, grads))} == {"float32"}


@pytest.mark.download
def test_smollm2_generates_and_trains_as_in_transformers_with_nine_heads_over_two_devices(smollm2):
    reference, ids = smollm2
    model, params = ml.models.load(reference["model"], stacked=True, lazy=True)
    loop = training_loop(model, params, "data:1,model:2", 2e-5)
    tokens = loop.evaluate(lambda state, ids, _: model.generate(state[0], ids, 8), [ids])
    assert tokens[0, : len(reference["greedy"])].tolist() == reference["greedy"]
    np.testing.assert_allclose(loop.run([ids] * 4)[0], reference["losses"], rtol=0, atol=1e-3)
