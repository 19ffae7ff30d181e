"""Published weights, split over devices, against what Transformers computed on one."""

import json
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import meshloom as ml
from meshloom._train.base import Base
from meshloom._train.settings import Settings

pytestmark = pytest.mark.download
pytest.importorskip("huggingface_hub")

REFERENCE = json.loads((Path(__file__).parents[1] / "data" / "transformers.json").read_text())


@pytest.mark.parametrize(
    "mesh", [*(pytest.param(f"data:{n}", marks=pytest.mark.exhaustive) for n in (1, 3)), "data:2,model:2"]
)
def test_distilgpt2_trains_as_in_transformers(mesh):
    reference = REFERENCE["gpt2"]
    model, params = ml.models.load(reference["model"])
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(2e-5, weight_decay=0.01))

    def step(state, ids):
        params, slots = state
        loss, grads = jax.value_and_grad(model.loss)(params, ids)
        updates, slots = optimizer.update(grads, slots, params)
        return (optax.apply_updates(params, updates), slots), loss

    mesh = ml.Mesh(mesh)
    loop = ml.Loop(step, (params, optimizer.init(params)), mesh=mesh, layouts=model.layouts)
    losses = loop.run([np.array([reference["input_ids"]], np.int32)] * 5)
    np.testing.assert_allclose(losses, reference["losses"], rtol=0, atol=1e-3)
    report = loop.explain()
    assert report.device_bytes < 1.02 * report.state_bytes / mesh.size


@pytest.mark.parametrize("devices", [2, 5])
def test_bert_pools_as_in_transformers_with_its_heads_split(devices):
    reference = REFERENCE["bert"]
    model, params = ml.models.load(reference["model"])

    def step(params, ids):
        return params, model.pooled(params, ids)

    loop = ml.Loop(step, params, mesh=ml.Mesh({"data": 1, "model": devices}), layouts=model.layouts)
    pooled = loop.step(np.array([reference["input_ids"]], np.int32))
    np.testing.assert_allclose(pooled[0], reference["pooled"], rtol=0, atol=1e-4)
    report = loop.explain()
    assert report.device_bytes < 1.1 * report.state_bytes / devices


def test_the_tokenizer_is_the_models_own():
    tokenizer = Base(Settings(model=REFERENCE["gpt2"]["model"])).tokenizer
    assert tokenizer.encode([REFERENCE["text"]]) == [REFERENCE["gpt2"]["input_ids"]]
    assert tokenizer.decode(REFERENCE["gpt2"]["input_ids"]) == REFERENCE["text"]
    assert tokenizer.end_token == 50256
