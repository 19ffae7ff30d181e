"""GPT-2 and BERT against tiny models that Transformers saved and ran."""

import json
import re
import shutil
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import assert_trees_close
from safetensors.numpy import load_file, save_file

import meshloom as ml
from meshloom._base.paths import flatten_with_paths
from meshloom._layout.patterns import matches

TINY = Path(__file__).parents[1] / "data" / "tiny_models"
EXPECTED = json.loads((TINY / "expected.json").read_text())
IDS, MASK, SEGMENTS, LABELS = (np.array(EXPECTED[k], np.int32) for k in ("input_ids", "mask", "segments", "labels"))


@pytest.fixture
def strict():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield


@pytest.fixture
def folder(tmp_path):
    return Path(shutil.copytree(TINY / "gpt2", tmp_path / "modèle 1"))


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def assert_results(compute, params, expected, tolerance=1e-5):
    results = jax.jit(compute)(params)
    for name, values in expected.items():
        assert results[name].dtype == np.float32
        np.testing.assert_allclose(results[name], values, atol=tolerance, err_msg=name)


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [({}, 1e-5), ({"stacked": True, "remat": True}, 1e-5), ({"compute_dtype": "bfloat16"}, 0.1)],
)
def test_gpt2_equals_transformers(strict, options, tolerance):
    model, params = ml.models.load(TINY / "gpt2", **options)

    def compute(params):
        return {
            "loss": model.loss(params, IDS),
            "masked_loss": model.loss(params, IDS, mask=MASK),
            "last_logits": model.logits(params, IDS)[:, -1],
        }

    assert all(type(leaf) is np.ndarray and leaf.dtype == np.float32 for leaf in jax.tree.leaves(params))
    assert_results(compute, params, EXPECTED["gpt2"], tolerance)


@pytest.mark.parametrize(("options", "tolerance"), [({}, 1e-5), ({"compute_dtype": "bfloat16", "remat": True}, 0.1)])
def test_bert_equals_transformers(strict, options, tolerance):
    model, params = ml.models.load(str(TINY / "bert"), **options)
    given = {"mask": MASK, "segments": SEGMENTS}

    def compute(params):
        return {
            "loss": model.loss(params, IDS),
            "masked_loss": model.loss(params, IDS, labels=LABELS, **given),
            "pooled": model.pooled(params, IDS, **given),
            "second_token": model.encode(params, IDS, **given)[:, 1],
        }

    assert_results(compute, params, EXPECTED["bert"], tolerance)


def test_paths_and_shapes_are_those_of_transformers():
    model, _ = ml.models.load(TINY / "gpt2")
    paths, leaves, _ = flatten_with_paths(jax.eval_shape(model.init, jax.random.key(0)))
    stored = load_file(TINY / "gpt2" / "model.safetensors")
    ours = {path.replace("/", "."): leaf.shape for path, leaf in zip(paths, leaves, strict=True)}
    assert ours == {name: tensor.shape for name, tensor in stored.items()}
    assert ml.models.GPT2.from_config(model.to_config()) == model


@pytest.mark.parametrize(
    ("name", "weights"),
    [
        ("gpt2", 124_439_808),
        ("gpt2-medium", 354_823_168),
        ("gpt2-large", 774_030_080),
        ("gpt2-xl", 1_557_611_200),
    ],
)
def test_named_sizes(name, weights):
    shapes = jax.eval_shape(ml.models.GPT2.named(name, stacked=True).init, jax.random.key(0))
    assert sum(leaf.size for leaf in jax.tree.leaves(shapes)) == weights


def test_stacked_weights_start_the_same():
    plain, stacked = (ml.models.GPT2(5, 4, 4, 2, 2, stacked=flag).init(jax.random.key(1)) for flag in (False, True))
    plain["transformer"]["h"] = jax.tree.map(lambda *layers: np.stack(layers), *plain["transformer"]["h"])
    jax.tree.map(np.testing.assert_array_equal, plain, stacked)


def test_each_weight_is_cast_once():
    model, params = ml.models.load(TINY / "gpt2", compute_dtype="bfloat16")
    jaxpr = jax.make_jaxpr(model.loss)(params, IDS).jaxpr
    for weight in jaxpr.invars[:-1]:
        uses = [eqn.primitive.name for eqn in jaxpr.eqns if any(weight is var for var in eqn.invars)]
        assert uses == ["convert_element_type"]


@pytest.mark.parametrize(
    "model",
    [
        ml.models.GPT2(9, 4, 4, 2, 2),
        ml.models.GPT2(9, 4, 4, 2, 2, stacked=True),
        ml.models.BERT(9, 4, 4, 2, 2),
        ml.models.BERT(9, 4, 4, 2, 2, pooler=False, language_head=False),
    ],
)
def test_every_layout_rule_matches_weights_of_its_rank(model):
    paths, leaves, _ = flatten_with_paths(jax.eval_shape(model.init, jax.random.key(0)))
    for pattern, layout in model.layouts.items():
        ranks = {leaf.ndim for path, leaf in zip(paths, leaves, strict=True) if matches(pattern, path)}
        assert ranks == {len(layout)}, pattern


def test_bert_gradients_with_three_heads_over_two_devices_equal_one_device():
    model, params = ml.models.load(TINY / "bert")
    del params["bert"]["encoder"]["layer"][1:]

    def step(params, ids):
        return params, jax.grad(model.loss)(params, ids)

    split = ml.Loop(step, params, mesh=ml.Mesh("model:2"), layouts=model.layouts).step(IDS)
    assert_trees_close(split, jax.jit(step)(params, IDS)[1])


def test_no_weight_is_gathered_over_the_model_axis():
    model = ml.models.GPT2(50, 4, 24, 1, 4)
    mesh = ml.Mesh("model:2").jax_mesh
    paths, leaves, structure = flatten_with_paths(jax.eval_shape(model.init, jax.random.key(0)))
    specs = [next((s for p, s in model.layouts.items() if matches(p, path)), ()) for path in paths]
    shardings = structure.unflatten([jax.NamedSharding(mesh, jax.P(*spec)) for spec in specs])
    gradient = jax.jit(jax.grad(model.loss), in_shardings=(shardings, None), out_shardings=shardings)
    text = gradient.lower(structure.unflatten(leaves), np.zeros((7, 5), np.int32)).compile().as_text()
    sent = re.findall(r"= (.*) (?:all-gather|all-reduce|all-to-all|collective-permute)\(", text)
    shapes = [shape.split(",") for result in sent for shape in re.findall(r"f32\[([\d,]+)\]", result)]
    # Only activations have the batch's 7 rows, or its 28 tokens.
    assert shapes
    assert all("7" in shape or "28" in shape for shape in shapes), shapes


def test_loads_shards_bfloat16_and_names_with_no_prefix(folder):
    _, expected = ml.models.load(folder)
    stored = load_file(folder / "model.safetensors")
    tensors = {name.removeprefix("transformer."): value.astype(jnp.bfloat16) for name, value in stored.items()}
    homes = {name: f"model-0000{index % 2 + 1}-of-00002.safetensors" for index, name in enumerate(tensors)}
    for file in set(homes.values()):
        save_file({name: tensors[name] for name in tensors if homes[name] == file}, folder / file)
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    rounded = jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16).astype(np.float32), expected)
    jax.tree.map(np.testing.assert_array_equal, ml.models.load(folder)[1], rounded)


def test_a_bert_without_its_heads_says_so(tmp_path):
    folder = Path(shutil.copytree(TINY / "bert", tmp_path / "bert"))
    stored = load_file(folder / "model.safetensors")
    kept = {name: value for name, value in stored.items() if "pooler" not in name and "cls" not in name}
    save_file(kept, folder / "model.safetensors")
    model, params = ml.models.load(folder)
    with pytest.raises(ValueError, match="no pooler"):
        model.pooled(params, IDS)
    with pytest.raises(ValueError, match="no masked-language head"):
        model.loss(params, IDS)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"activation_function": "relu"}, "activation_function to 'relu'"),
        ({"tie_word_embeddings": False}, "tie_word_embeddings"),
        ({"n_layer": 3}, r"lacks the tensor h\.2\."),
        ({"n_layer": 1}, "more than the 1 layers"),
        ({"vocab_size": 24}, r"wte.weight .* is \(23, 12\), but config.json calls for \(24, 12\)"),
        ({"n_head": 5}, "12 does not divide into 5 heads"),
        ({"n_embd": "wide"}, "width must be a positive integer"),
        ({"n_inner": -1}, "hidden must be a positive integer"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(folder, changes, message):
    edit_config(folder, **changes)
    with pytest.raises(ValueError, match=message):
        ml.models.load(folder)


def test_a_type_that_is_not_ours_names_what_it_needs(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    edit_config(folder, model_type="olmo")
    with pytest.raises(ImportError, match="'olmo' needs PyTorch: pip install torch"):
        ml.models.load(folder)


def test_missing_and_damaged_files_are_named(folder, monkeypatch):
    weights = folder / "model.safetensors"
    with pytest.raises(NotADirectoryError, match="name the folder"):
        ml.models.load(weights)
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"cannot read .*model\.safetensors"):
        ml.models.load(folder)
    weights.unlink()
    with pytest.raises(FileNotFoundError, match=r"has no model\.safetensors"):
        ml.models.load(folder)
    with pytest.raises(FileNotFoundError, match=r"has no config\.json"):
        ml.models.load(folder.parent)
    with pytest.raises(FileNotFoundError, match="there is no folder"):
        ml.models.load(str(folder / "absent"))
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(ImportError, match="pip install huggingface_hub"):
        ml.models.load("distilbert/distilgpt2")


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ([[1, 23]], "outside 0 to 22"),
        ([[1]], "2 to 9 tokens"),
        ([[1] * 10], "2 to 9"),
        ([[1.0, 2.0]], "integers"),
    ],
)
def test_bad_ids_are_refused(ids, message):
    model, params = ml.models.load(TINY / "gpt2")
    with pytest.raises(ValueError, match=message):
        model.loss(params, ids)
