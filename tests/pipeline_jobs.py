"""Steps whose layers are stacked, for stages."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jobs import draw
from oracle import assert_equal_to_one_device

import meshloom as ml

STAGED = {"layers": ("stage",)}


def stack(layers, width=8, hidden=12, seed=0):
    return {"up": draw(seed, layers, width, hidden) / 3, "down": draw(seed + 1, layers, hidden, width) / 3}


def layer(x, w):
    return x + jnp.tanh(x @ w["up"]) @ w["down"], None


def regression_loss(params, x):
    return jnp.mean(jnp.sin(lax.scan(layer, x, params["layers"])[0]))


def accumulating(loss, params, microbatches, optimizer=None, **options):
    optimizer = optimizer or optax.sgd(0.1, momentum=0.9)

    def step(state, batch):
        value, grads = ml.accumulate(loss, state["params"], batch, microbatches=microbatches, **options)
        updates, slots = optimizer.update(grads, state["slots"], state["params"])
        return {"params": optax.apply_updates(state["params"], updates), "slots": slots}, value

    return step, {"params": params, "slots": optimizer.init(params)}


def language_job(layers, microbatches, *, dropout=True, remat=False):
    """A tied table, dropout, a loss for each layer, a weight that all layers share, and weighted microbatches."""
    params = {"table": draw(2, 37, 8) / 3, "layers": stack(layers), "gain": 1 + draw(3, 8) / 9}

    def loss(params, batch):
        ids, mask = batch["ids"], batch["ids"] % 5 > 0

        def block(x, own):
            w, key = own
            y = layer(x * params["gain"], w)[0] * mask[..., None]
            return (y * jax.random.bernoulli(key, 0.8, y.shape) if dropout else y), jnp.mean(y**2)

        keys = jax.random.split(batch["key"], layers)
        x, extras = lax.scan(jax.checkpoint(block) if remat else block, params["table"][ids], (params["layers"], keys))
        losses = optax.softmax_cross_entropy_with_integer_labels(x @ params["table"].T, jnp.roll(ids, 1, 1))
        count = (mask & (losses < 1e9)).sum()
        return (losses * mask).sum() / count + 0.1 * extras.mean(), count, {"by_layer": extras}

    optimizer = optax.chain(optax.clip_by_global_norm(0.5), optax.sgd(0.3, momentum=0.9))
    return accumulating(loss, params, microbatches, optimizer, weighted=True, has_aux=True, independent=True)


def language_batches(rows):
    ids = np.random.default_rng(0).integers(0, 37, (2, rows, 6), np.int32)
    return [{"ids": each, "key": jax.random.key(i)} for i, each in enumerate(ids)]


def sent_between_stages(report):
    return [c for c in report.collectives if "stage" in c.axes]


def assert_equal_and_no_weights_sent(job, mesh, options):
    report = assert_equal_to_one_device(*job, language_batches(12), mesh, **{"layouts": STAGED} | options)
    assert not [c for c in sent_between_stages(report) if "layers/" in c.cause]
    return report
