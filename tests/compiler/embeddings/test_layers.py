"""The embedding layers of other libraries, and the example."""

import runpy
from itertools import islice
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jobs import draw, training
from oracle import on_one_device
from recommenders import ROWS, WIDTH, assert_sparse_and_equal, skewed, updated_by_rows

BATCHES = [skewed(seed, (8, 3)) for seed in range(2)]
ADAGRAD = optax.adagrad(0.3)


def assert_stays_sparse(step, state, table, **options):
    report = assert_sparse_and_equal(step, state, BATCHES, "data:4", [table], **options)
    assert report.sent_bytes < ROWS * WIDTH / 10


def test_flax_linen_in_bfloat16():
    layer = pytest.importorskip("flax.linen").Embed(ROWS, WIDTH, dtype=jnp.bfloat16)

    def loss(params, ids):
        return jnp.sin(layer.apply({"params": params}, ids).astype(np.float32)).mean()

    step, state = training(loss, {"embedding": draw(0, ROWS, WIDTH)}, ADAGRAD)
    assert_stays_sparse(step, state, "params/embedding", rtol=0.02, atol=1e-3)


def test_flax_nnx():
    nnx = pytest.importorskip("flax.nnx", exc_type=(ImportError, AttributeError))
    definition, params = nnx.split(nnx.Embed(ROWS, WIDTH, rngs=nnx.Rngs(0)))
    step, state = training(lambda params, ids: jnp.sin(nnx.merge(definition, params)(ids)).mean(), params, ADAGRAD)
    assert_stays_sparse(step, state, "params/embedding/value")


def test_equinox():
    layer = pytest.importorskip("equinox").nn.Embedding(weight=jnp.asarray(draw(0, ROWS, WIDTH)))
    step, state = training(lambda layer, ids: jnp.sin(jax.vmap(jax.vmap(layer))(ids)).mean(), layer, ADAGRAD)
    assert_stays_sparse(step, state, "params/weight")


@pytest.mark.frameworks
@pytest.mark.parametrize("optimizer", ["SGD", "Adagrad"])
def test_keras_with_its_own_optimizers(optimizer):
    keras = pytest.importorskip("keras")
    layer = keras.layers.Embedding(ROWS, WIDTH, mask_zero=True)
    layer.build()
    optimizer = getattr(keras.optimizers, optimizer)(0.3, global_clipnorm=0.05)
    optimizer.build(layer.trainable_variables)

    def step(state, ids):
        loss, gradients = jax.value_and_grad(lambda w: jnp.sin(layer.stateless_call(w, [], ids)[0]).mean())(state[0])
        return optimizer.stateless_apply(state[1], gradients, state[0]), loss

    state = [x.value for x in layer.trainable_variables], [x.value for x in optimizer.variables]
    assert_stays_sparse(step, state, "0/0")


@pytest.mark.slow
def test_the_example_learns_as_on_one_device():
    example = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "dlrm.py"))
    loop, losses, area = example["main"]()
    assert area > 0.7 and len(updated_by_rows(loop.explain())) == 2
    _, alone = on_one_device(example["step"], example["make_state"](), islice(example["clicks"](0), 3))
    np.testing.assert_allclose(losses[:3], alone["loss"], rtol=1e-4)
