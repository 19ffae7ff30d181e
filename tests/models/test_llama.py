"""What Llama and its relatives compute on one device."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from llama_references import EXPECTED, IDS, IS_PROMPT, MASK, PROMPTS, TINY, TYPES
from oracle import assert_trees_close

import meshloom as ml
from meshloom._base.paths import flatten_with_paths
from meshloom._graph import jaxprs
from meshloom._layout.patterns import matches
from meshloom._ops.head import chunk_count, cross_entropy

Llama, slow = ml.models.Llama, pytest.mark.slow


@pytest.fixture
def strict():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield


def shapes_of(model):
    return jax.eval_shape(model.init, jax.random.key(0))


def with_adapters(params, rank=2):
    """The tree with an adapter on every projection, and the plain tree that computes the same."""
    random = np.random.default_rng(0)

    def adapt(holder):
        *lead, outputs, inputs = holder["weight"].shape
        a, b = (random.normal(0, 0.2, (*lead, *shape)).astype("f") for shape in ((rank, inputs), (outputs, rank)))
        return holder | {"lora_A": {"weight": a}, "lora_B": {"weight": b}}

    def each(change):
        def visit(keys, holder):
            name = keys[-1].key
            return holder if "norm" in name or name == "embed_tokens" else change(holder)

        return partial(jax.tree.map_with_path, visit, is_leaf=lambda x: isinstance(x, dict) and "weight" in x)

    def merge(holder):
        rest = {key: value for key, value in holder.items() if "lora" not in key}
        return rest | {"weight": holder["weight"] + holder["lora_B"]["weight"] @ holder["lora_A"]["weight"]}

    return each(adapt)(params), each(merge)


@pytest.mark.parametrize("kind", TYPES)
def test_logits_and_loss_equal_transformers(strict, kind):
    model, params = ml.models.load(TINY / kind, stacked=True)
    logits, loss = jax.jit(lambda params: (model.logits(params, IDS), model.loss(params, IDS, mask=MASK)))(params)
    np.testing.assert_allclose(logits, EXPECTED[f"{kind}.logits"], rtol=0, atol=1e-4)
    np.testing.assert_allclose(loss, EXPECTED[f"{kind}.masked_loss"], rtol=0, atol=1e-5)


@slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_narrow_types_are_close_and_gradients_have_the_weights_dtype(strict, dtype):
    model, params = ml.models.load(TINY / "qwen2", compute_dtype=dtype, stacked=True)
    params["model"]["embed_tokens"]["weight"] = params["model"]["embed_tokens"]["weight"].astype(jnp.bfloat16)
    loss, grads = jax.jit(jax.value_and_grad(model.loss))(params, IDS)
    assert loss.dtype == np.float32
    assert 0 < abs(loss - EXPECTED["qwen2.losses"][0]) < 0.03
    assert jax.tree.map(lambda x: x.dtype, grads) == jax.tree.map(lambda x: x.dtype, params)


def test_packed_rows_equal_separate_ones(strict):
    model, params = ml.models.load(TINY / "llama", stacked=True)
    # Beginnings of the recorded rows, in an even row. A segment's number comes again.
    lengths = (7, 1, 12)
    row = np.concatenate([ids[:length] for ids, length in zip(IDS, lengths, strict=True)])
    segments = np.repeat([5, 2, 5], lengths)
    logits, loss = jax.jit(lambda p: [fn(p, row, segments=segments) for fn in (model.logits, model.loss)])(params)
    separate = np.concatenate([x[:length] for x, length in zip(EXPECTED["llama.logits"], lengths, strict=True)])
    np.testing.assert_allclose(logits, separate, rtol=0, atol=1e-4)
    losses = np.log(np.exp(separate).sum(-1))[:-1] - separate[np.arange(19), row[1:]]
    np.testing.assert_allclose(loss, losses[np.diff(segments) == 0].mean(), rtol=1e-5)


@pytest.mark.parametrize("kind", ["qwen2", pytest.param("mixtral", marks=slow)])
def test_adapters_equal_merged_weights(kind):
    model, params = ml.models.load(TINY / kind, stacked=True)
    adapted, merge = with_adapters(params)
    paths, leaves, _ = flatten_with_paths(adapted)
    for pattern, layout in model.layouts.items():
        matched = [(path, leaf.ndim) for path, leaf in zip(paths, leaves, strict=True) if matches(pattern, path)]
        assert [("lora" in path, rank) for path, rank in matched] == [(False, len(layout))]
    both = (lambda tree: model.loss(tree, IDS), lambda tree: model.loss(merge(tree), IDS))
    found, expected = (jax.jit(jax.value_and_grad(fn) if model.experts else fn)(adapted) for fn in both)
    assert_trees_close(found, expected)
    assert abs(jax.tree.leaves(found)[0] - EXPECTED[f"{kind}.losses"][0]) > 0.01


def test_the_chunked_loss_and_its_gradients_equal_those_of_whole_logits():
    random = np.random.default_rng(0)
    x, head = random.normal(size=(2, 35, 4)).astype("f"), random.normal(size=(41, 4)).astype("f")
    targets = random.integers(-9, 41, (2, 35))
    assert chunk_count(*x.shape, len(head)) == 4

    def plain(x, head, targets):
        return optax.softmax_cross_entropy_with_integer_labels(x @ head.T, targets % 41).mean(where=targets >= 0)

    found, expected = (
        jax.jit(jax.value_and_grad(lambda *args, fn=fn: 3 * fn(*args), (0, 1))) for fn in (cross_entropy, plain)
    )
    assert_trees_close(found(x, head, targets), expected(x, head, targets))
    assert not any(np.any(leaf) for leaf in jax.tree.leaves(found(x, head, np.full_like(targets, -1))))


@pytest.mark.parametrize(("trained", "products"), [(["model", "lm_head"], 3), (["model"], 2)])
def test_the_loss_never_holds_all_logits_or_makes_them_twice(trained, products):
    model, ids = Llama(1001, 128, 8, 1, 2, stacked=True), np.zeros((2, 129), np.int32)

    def gradient(params):
        return jax.grad(lambda part: model.loss(params | part, ids))({name: params[name] for name in trained})

    nodes = list(jaxprs.Reader().read(jax.make_jaxpr(gradient)(shapes_of(model))).walk())
    assert max(value.size for node in nodes for value in node.outputs) == 2 * 128 * 1001 // 16
    dots = [node for node in nodes if node.name == "dot_general"]
    assert sum(any(1001 in value.shape for value in node.inputs) for node in dots) == products


@pytest.mark.parametrize(
    ("remat", "features"),
    [
        (True, 12),
        ("attention", 12 + 16),
        (("k", "up"), 12 + 8 + 20),
        ("qkv", 12 + 16 + 16 + 8 + 8),
        ("products", 12 + 16 + 16 + 8 + 8 + 12 + 20 + 20),
        (False, None),
    ],
)
def test_what_each_level_of_remat_keeps(remat, features):
    options = {"hidden": 20, "kv_heads": 1, "head_size": 8, "compute_dtype": "bfloat16", "stacked": True}
    model, ids = Llama(9, 10, 12, 5, 2, remat=remat, **options), np.zeros((3, 10), np.int32)
    kept = jax.eval_shape(lambda params: jax.vjp(lambda p: model.loss(p, ids), params)[1], shapes_of(model))
    activations = [x for x in jax.tree.leaves(kept) if x.shape[:3] == (5, 3, 10) and x.size > 150]
    assert {x.dtype.name for x in activations} == {"bfloat16"}
    assert features in (None, sum(x.size for x in activations) // 150)


@pytest.mark.parametrize("kind", [kind if kind == "mistral" else pytest.param(kind, marks=slow) for kind in TYPES])
def test_greedy_tokens_equal_transformers(strict, kind):
    model, params = ml.models.load(TINY / kind, stacked=kind != "llama")
    np.testing.assert_array_equal(model.generate(params, PROMPTS, 10, mask=IS_PROMPT), EXPECTED[f"{kind}.greedy"])


def test_a_row_that_ends_repeats_its_end_token():
    expected = EXPECTED["llama.greedy"].copy()
    model, params = ml.models.load(TINY / "llama", end_tokens=[expected[0, 2], expected[1, 0], expected[2, 4]])
    for row in expected:
        end = np.isin(row, model.end_tokens).argmax()
        row[end:] = row[end]
    on_the_left = [
        np.array([np.roll(row, n) for row, n in zip(x, (0, 4, 1), strict=True)]) for x in (PROMPTS, IS_PROMPT)
    ]
    np.testing.assert_array_equal(model.generate(params, on_the_left[0], 10, mask=on_the_left[1]), expected)


@slow
def test_samples_follow_the_temperature_and_top_k():
    model, params = ml.models.load(TINY / "qwen3", stacked=True)
    prompts = np.tile(IDS[0, :2], (2000, 1))
    tokens = np.asarray(model.generate(params, prompts, 2, key=jax.random.key(0), temperature=0.5, top_k=4))
    logits = EXPECTED["qwen3.logits"][0, 1]
    chances = np.where(logits >= np.sort(logits)[-4], np.exp(logits / 0.5), 0)
    np.testing.assert_allclose(np.bincount(tokens[:, 0], minlength=53) / 2000, chances / chances.sum(), atol=0.04)
    assert len(set(tokens[:, 0])) == 4
    assert 1 < len(set(tokens[tokens[:, 0] == logits.argmax(), 1])) <= 4


@pytest.mark.parametrize(
    ("name", "weights"),
    [
        ("llama-2-7b", 6_738_415_616),
        ("llama-3-8b", 8_030_261_248),
        ("llama-3-70b", 70_553_706_496),
        ("mixtral-8x7b", 46_702_792_704),
    ],
)
def test_named_sizes(name, weights):
    assert sum(leaf.size for leaf in jax.tree.leaves(shapes_of(Llama.named(name, stacked=True)))) == weights


@slow
def test_stacked_weights_start_the_same():
    plain, stacked = (Llama(5, 4, 4, 2, 2, hidden=4, stacked=flag).init(jax.random.key(1)) for flag in (False, True))
    plain["model"]["layers"] = jax.tree.map(lambda *layers: np.stack(layers), *plain["model"]["layers"])
    jax.tree.map(np.testing.assert_array_equal, plain, stacked)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kv_heads": 3}, "4 heads do not divide into groups for 3"),
        ({"head_size": 3}, "even size"),
        ({"window": 0}, "window must be a positive integer"),
        ({"window": 2, "model_type": "llama"}, "use 'mistral'"),
        ({"experts": 2, "model_type": "qwen3"}, "'mixtral' has experts"),
        ({"experts": 1}, "there are 1 experts"),
        ({"experts_per_token": 1}, "needs experts="),
        ({"experts": 2, "remat": ("up",)}, "results to keep"),
        ({"remat": "most"}, "a level from"),
        ({"rope_scaling": (8, 4, 1, 16)}, "rope_scaling is"),
        ({"end_tokens": 9}, "from 0 to 8"),
        ({"compute_dtype": "int8"}, "must be a float type"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        Llama(9, 4, 8, 1, 4, **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, p: m.loss(p, np.ones((1, 26), int)), "2 to 25 tokens"),
        (lambda m, p: m.loss(p, IDS, mask=MASK[0]), "mask has shape"),
        (lambda m, p: m.logits(p, IDS, segments=IDS / 2), "segments must be integers"),
        (lambda m, p: dataclasses.replace(m, stacked=True).loss(p, IDS), "the same stacked="),
        (lambda m, p: dataclasses.replace(m, tied=True).loss(p, IDS), "at lm_head/weight, where the model has nothing"),
        (lambda m, p: m.generate(p, IDS, 7), "at most 6"),
        (lambda m, p: m.generate(p, IDS, 0), "tokens must be a whole number"),
        (lambda m, p: m.generate(p, IDS, 1, top_k=3), "needs key="),
        (lambda m, p: m.generate(p, IDS, 1, temperature=0), "give no key"),
        (lambda m, p: m.generate(p, IDS, 1, mask=IDS < 0), "a prompt with no token"),
        (lambda m, p: m.named("llama-5"), "choose from llama-2-7b"),
    ],
)
def test_bad_calls_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call(*ml.models.load(TINY / "llama"))


@slow
def test_experts_work_under_vmap():
    model, params = ml.models.load(TINY / "mixtral", stacked=True)
    logits = jax.jit(jax.vmap(model.logits, (None, 0)))(params, IDS)
    np.testing.assert_allclose(logits, EXPECTED["mixtral.logits"], rtol=0, atol=1e-4)
