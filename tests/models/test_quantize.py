"""Frozen weights in 8 and 4 bits, against the same weights widened beforehand."""

from collections import Counter

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from llama_references import IDS, TINY
from oracle import assert_equal_to_one_device, assert_trees_close, on_one_device

import meshloom as ml
from meshloom._layout.lazy import Lazy
from meshloom._ops.widen import NF4, values_of
from meshloom.models._quantized import quantized, widened

KINDS = pytest.mark.parametrize("kind", ["int8", "nf4"])
WEIGHT = np.random.default_rng(0).standard_normal((2, 5, 192), np.float32) * (np.arange(192) >= 64)


def adapting(model):
    lora = ml.models.LoRA(2)

    def step(state, ids):
        loss, grads = jax.value_and_grad(lambda x: model.loss(lora.apply(state["params"], x), ids))(state["adapters"])
        return state | {"adapters": jax.tree.map(lambda x, dx: x - 0.05 * dx, state["adapters"], grads)}, loss

    return step, lambda params: {"params": params, "adapters": lora.init(params)}


@KINDS
def test_each_number_becomes_the_nearest_that_its_block_has(kind):
    held, blocks = quantized(WEIGHT, kind), WEIGHT.reshape(-1, 64, 1)
    grid = np.abs(blocks).max(1, keepdims=True) * (NF4 if kind == "nf4" else np.arange(-127, 128) / 127)
    nearest = np.take_along_axis(grid, np.abs(blocks - grid).argmin(-1, keepdims=True), -1).reshape(WEIGHT.shape)
    for found in (values_of(held.codes, held.scales), jax.jit(lambda x: widened(x, "f4"))(held)):
        np.testing.assert_allclose(found, nearest, rtol=1e-6)
    assert held.codes.nbytes + held.scales.nbytes == WEIGHT.size * (1 / 16 + (0.5 if kind == "nf4" else 1))


@given(kind=st.sampled_from(["int8", "nf4"]), data=st.data())
def test_any_tile_that_is_read_from_disk_is_that_of_the_whole(kind, data):
    lazy = Lazy(WEIGHT.shape, WEIGHT.dtype, lambda index, out: np.copyto(out, WEIGHT[index]))
    for tiled, whole in zip(*(jax.tree.leaves(quantized(x, kind)) for x in (lazy, WEIGHT)), strict=True):
        ends = (sorted(data.draw(st.sets(st.integers(0, size), min_size=2, max_size=2))) for size in whole.shape)
        index = tuple(slice(*pair) for pair in ends)
        np.testing.assert_array_equal(tiled.read(index), whole[index])


@pytest.mark.parametrize(
    ("name", "kind", "mesh", "update"),
    [
        ("llama", "nf4", "data:2,model:3", "sharded"),
        ("mixtral", "int8", "data:2,expert:2", "layerwise"),
        ("gpt2", "nf4", "data:3,model:2", "layerwise"),
    ],
)
@pytest.mark.slow
def test_adapters_train_as_beside_the_widened_weights(name, kind, mesh, update):
    if name == "gpt2":
        model = ml.models.GPT2(53, 32, 16, 2, 2, stacked=True)
    else:
        model = ml.models.Llama(53, 32, 24, 2, 6, hidden=128, experts=3 if name == "mixtral" else None, stacked=True)
    step, state = adapting(model)
    params = ml.models.quantize(jax.tree.map(lambda x: 5 * x, model.init(jax.random.key(0))), kind)
    ended, losses = on_one_device(step, state(widened(params, "f4")), [IDS] * 3)
    expected = ended | {"params": params}, losses
    job = step, state(params), [IDS] * 3
    assert_equal_to_one_device(*job, mesh, expected=expected, layouts=model.layouts, update=update)


@KINDS
def test_they_are_gathered_as_they_are_held(kind):
    model = ml.models.Llama(8, 32, 256, 2, 2, hidden=256, stacked=True)
    step, state = adapting(model)
    loop = ml.Loop(step, lambda: state(ml.models.quantize(model.init(jax.random.key(0)), kind)), mesh=ml.Mesh("data:4"))
    gathered = Counter()
    for each in loop.explain(IDS[[0] * 64] % 8).collectives:
        gathered[each.dtype] += each.bytes * each.count * (each.kind == "all-gather")
    assert gathered["s8" if kind == "int8" else "u8"] > 0.8 * gathered.total()


def test_a_saved_model_has_the_widened_weights(tmp_path):
    model, params = ml.models.load(TINY / "qwen2", stacked=True)
    ml.models.save(model, held := ml.models.quantize(params, "int8"), tmp_path)
    assert_trees_close(ml.models.load(tmp_path, stacked=True)[1], widened(held, "f4"), 1e-6, 0)


def test_bad_input():
    params = ml.models.load(TINY / "qwen2")[1]
    for given_params, kind, message in [
        (params, "int4", "'int8', 'nf4', not 'int4'"),
        (params, "nf4", "rows of 11; use int8"),
        (ml.models.quantize(params, "int8"), "int8", "only once"),
    ]:
        with pytest.raises(ValueError, match=message):
            ml.models.quantize(given_params, kind)
