"""Activations, dropout, the scale of new weights, and the names of the models' dimensions."""

import dataclasses
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from oracle import assert_equal_to_one_device, assert_trees_close

import meshloom as ml
from meshloom._base.paths import flatten_with_paths
from meshloom._layout.patterns import resolve_layouts
from meshloom.models import BERT, GPT2, Llama, _layers

TINY = Path(__file__).parents[1] / "data" / "tiny_models"
IDS = np.array(json.loads((TINY / "expected.json").read_text())["input_ids"], np.int32)
KEY = jax.random.key(1)


def described(model):
    paths, leaves, _ = flatten_with_paths(jax.eval_shape(model.init, KEY))
    return paths, [leaf.shape for leaf in leaves]


@pytest.mark.parametrize("case", json.loads((TINY / "settings.json").read_text()), ids=lambda case: str(case["config"]))
def test_activations_and_the_places_of_dropout_are_those_of_transformers(case, monkeypatch):
    loaded, params = ml.models.load(TINY / case["model"])
    model = type(loaded).from_config(json.loads((TINY / case["model"] / "config.json").read_text()) | case["config"])
    monkeypatch.setattr(jax.random, "bernoulli", lambda key, p, shape: jnp.ones(shape, bool))
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        logits = jax.jit(model.logits)(params, IDS, key=KEY)
    np.testing.assert_allclose(logits[:, -1], case["logits"], atol=1e-5)


def test_dropout_drops_its_share():
    dropped = _layers.dropout(jnp.ones(20_000, jnp.bfloat16), 0.75, KEY)
    assert dropped.dtype == jnp.bfloat16 and set(np.unique(dropped).tolist()) == {0, 4}
    assert abs(np.mean(dropped == 0) - 0.75) < 0.01


@pytest.mark.parametrize("name", ["bert", "gpt2"])
def test_each_use_of_dropout_has_its_own_key_and_none_has_none(name, monkeypatch):
    model, params = ml.models.load(TINY / name)
    without = ml.models.load(TINY / name, dropout=0)[0]
    assert (model.dropout, model.attention_dropout, without.attention_dropout) == (0.1, 0.1, 0)
    assert str(jax.make_jaxpr(model.loss)(params, IDS)) == str(jax.make_jaxpr(without.loss)(params, IDS))

    def keys_used(key):
        keys = []
        monkeypatch.setattr(jax.random, "bernoulli", lambda key, p, shape: keys.append(key) or jnp.ones(shape, bool))
        model.loss(params, IDS, key=key)
        return jax.random.key_data(jnp.stack(keys))

    assert len(np.unique(jax.jit(keys_used)(KEY), axis=0)) == 1 + 3 * model.layers


def test_stacking_and_recomputing_drop_the_same_values():
    (plain, params), (stacked, stack) = (
        ml.models.load(TINY / "gpt2", stacked=flag, remat=flag) for flag in (False, True)
    )
    loss, grads = jax.jit(jax.value_and_grad(plain.loss))(params, IDS, key=KEY)
    grads["transformer"]["h"] = jax.tree.map(lambda *layers: np.stack(layers), *grads["transformer"]["h"])
    assert_trees_close(jax.jit(jax.value_and_grad(stacked.loss))(stack, IDS, key=KEY), (loss, grads))
    assert abs(loss - jax.jit(plain.loss)(params, IDS)) > 0.01


@pytest.mark.parametrize(
    ("model", "mesh", "layouts"),
    [
        (BERT(11, 6, 8, 1, 2, activation="relu", dropout=0.3, remat=True), "data:3,all:2", "num_heads:all,vocab:all"),
        (GPT2(11, 6, 8, 2, 2, dropout=0.3, stacked=True, remat=True), "data:2,all:2", "num_heads:all,intermediate:all"),
        pytest.param(
            GPT2(11, 6, 8, 2, 2, dropout=0.3, stacked=True), "stage:2", "layers:stage", marks=pytest.mark.slow
        ),
    ],
    ids=["bert", "gpt2", "pipeline"],
)
@pytest.mark.slow
def test_dropout_in_microbatches_on_a_mesh_equals_one_device(model, mesh, layouts):
    def step(state, ids):
        params, key = state
        key, used = jax.random.split(key)
        loss, grads = ml.accumulate(
            lambda params, batch: model.loss(params, batch[0], key=batch[1]), params, (ids, used), microbatches=2
        )
        return (optax.apply_updates(params, jax.tree.map(jnp.negative, grads)), key), loss

    state, batches = (jax.jit(model.init)(KEY), KEY), np.random.default_rng(0).integers(11, size=(2, 8, 6))
    report = assert_equal_to_one_device(step, state, list(batches), mesh, layouts=layouts, dims=model.dims)
    assert report.device_bytes < 0.7 * report.state_bytes


@pytest.mark.parametrize("model", [BERT(9, 4, 4, 1, 2), GPT2(9, 4, 4, 1, 2), Llama(9, 4, 4, 1, 2, experts=2)])
def test_initializer_range_scales_what_is_drawn(model):
    usual, wide = (jax.jit(dataclasses.replace(model, initializer_range=x).init)(KEY) for x in (0.02, 0.08))
    assert_trees_close(wide, jax.tree.map(lambda x: 4 * x if x.ndim > 1 else x, usual), atol=0)
    assert type(model).from_config({"model_type": "llama", "initializer_range": 0.08}).initializer_range == 0.08


@pytest.mark.parametrize(
    "model",
    [
        BERT(11, 7, 6, 1, 2, hidden=13),
        BERT(11, 7, 6, 1, 2, hidden=13, pooler=False, language_head=False),
        GPT2(11, 7, 6, 5, 2, hidden=13, stacked=True),
        Llama(11, 7, 6, 1, 2, hidden=13, head_size=4, kv_heads=1, model_type="qwen2", tied=True),
        Llama(11, 7, 6, 5, 2, hidden=13, head_size=4, model_type="qwen3", stacked=True),
        Llama(11, 7, 6, 5, 2, hidden=13, head_size=4, experts=3, stacked=True),
    ],
)
def test_each_name_splits_the_dimensions_of_its_size(model):
    paths, shapes = described(model)
    heads = {4, 8} if isinstance(model, Llama) else {6, 18}
    sizes = {"vocab": {11}, "embed": {6}, "intermediate": {13}, "num_heads": heads, "layers": {5}, "experts": {3}}
    for name in {name for names in model.dims.values() for name in names if name}:
        found = resolve_layouts(paths, shapes, ml.Mesh("all:2"), f"{name}:all", model.dims)
        split = [shape[list(x.spec).index("all")] for x, shape in zip(found, shapes, strict=True) if x and any(x.spec)]
        assert split and set(split) <= sizes[name], name
        if name in ("vocab", "intermediate", "layers"):
            assert len(split) == sum(not sizes[name].isdisjoint(shape) for shape in shapes), name


@pytest.mark.parametrize(("mesh", "says"), [("data:2", True), ("data:2,model:1", True), ("data:1,model:2", False)])
def test_explain_says_when_a_models_layouts_split_nothing(mesh, says):
    model, params = ml.models.load(TINY / "bert")
    notes = ml.Loop(lambda state, _: (state, None), params, mesh=ml.Mesh(mesh), layouts=model.layouts).explain().notes
    assert ["splits nothing over 'model'" in note for note in notes] == [True] * says


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: BERT.from_config({"hidden_act": "mish"}), "hidden_act.*'mish'; choose from gelu"),
        (lambda: BERT.from_config({"pruned_heads": {"0": [1]}}), "pruned_heads"),
        (lambda: BERT.from_config({"initializer_range": 0}), "initializer_range must be a positive number"),
        (lambda: GPT2.from_config({"attn_pdrop": 1}), "attention_dropout is the share"),
        (lambda: GPT2.from_config({"is_causal": False}), "is_causal"),
        (lambda: GPT2.from_config({"num_attention_heads": 5}), "5 heads"),
        (lambda: GPT2(9, 4, 4, 1, 2, dropout=None), "dropout is the share"),
        (lambda: BERT.loss(*ml.models.load(TINY / "bert"), IDS, key=0), r"such as jax.random.key\(0\)"),
    ],
)
def test_mistakes_are_explained(mistake, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mistake()


@pytest.mark.parametrize("model", [BERT(9, 4, 4, 1, 1), GPT2(9, 4, 4, 1, 1), Llama(9, 4, 4, 1, 1, experts=2)])
def test_true_is_no_size_and_no_token(model):
    names = [name for name, value in vars(model).items() if type(value) is int or name.endswith(("hidden", "_token"))]
    assert len(names) >= 6
    for name in names:
        with pytest.raises(ValueError, match=f"{name} .*True"):
            dataclasses.replace(model, **{name: True})


def test_a_segment_of_gpt2_is_a_run_as_in_llama():
    model, params = ml.models.load(TINY / "gpt2")
    logits = jax.jit(model.logits)
    packed = logits(params, np.int32([3, 4, 5, 6, 7, 8]), segments=np.int32([5, 5, 2, 2, 5, 5]))
    np.testing.assert_allclose(packed, logits(params, np.arange(3, 9).reshape(3, 2)).reshape(6, -1), atol=1e-5)


def test_one_mask_or_row_of_labels_serves_every_row():
    ids, row = np.arange(12).reshape(3, 4), np.array([1, 1, -1, 1])
    gpt, bert = ml.models.GPT2(16, 4, 8, 1, 2), ml.models.BERT(16, 4, 8, 1, 2)
    for model, name, given in ((gpt, "mask", row > 0), (bert, "labels", row)):
        params, loss = jax.jit(model.init)(jax.random.key(0)), jax.jit(model.loss)
        whole = loss(params, ids, **{name: np.tile(given, (3, 1))})
        np.testing.assert_allclose(loss(params, ids, **{name: given}), whole, rtol=1e-6)
