"""A training step under each kind of parallelism, against plain `jit` on one device."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import meshloom as ml
from meshloom._cli.doctoring.check import Check, Skipped, largest_error
from meshloom._compiler.backends import backend_of
from meshloom._train.network import Network

_LLAMA = ml.models.Llama(vocabulary=67, context=32, width=32, layers=2, heads=4, kv_heads=2, stacked=True)
_MIXTRAL = ml.models.Llama(vocabulary=67, context=32, width=32, layers=1, heads=4, experts=4)
# Relative to a leaf's change, with float32 multiplied at the highest precision.
_TOLERANCE, _BFLOAT16_TOLERANCE = 1e-3, 5e-2
_RATE = 4.0


class _Job(NamedTuple):
    step: Callable[..., Any]
    state: Any
    batch: Any
    tolerance: float = _TOLERANCE
    oracle: "Callable[[], _Job] | None" = None
    """The job that one device runs in its place. Sharing one saves its compilation."""


def checks() -> Iterator[Check]:
    by_model, by_token = _LLAMA.layouts, {"*": ("data", "seq")}
    yield Check("a step against the CPU's", _against_cpu)
    yield Check("data parallelism", partial(_on_mesh, _llama, update="replicated"))
    yield Check("sharded state", partial(_on_mesh, _llama, update="sharded"))
    yield Check("sharded state, a layer at a time", partial(_on_mesh, _llama, update="layerwise"))
    yield Check("tensor parallelism", partial(_on_mesh, _llama, "model", layouts=by_model))
    yield Check("sequence parallelism", partial(_on_mesh, _llama, "seq", batch_layouts=by_token))
    yield Check("expert parallelism", partial(_on_mesh, _mixtral, "expert", layouts=_MIXTRAL.layouts))
    yield Check("pipeline parallelism", partial(_on_mesh, _llama_in_parts, "stage"))
    yield Check("embedding tables", partial(_on_mesh, _recommender, layouts={"table": ("data", None)}))
    yield Check("tensor parallelism in bfloat16", partial(_on_mesh, _llama_in_bfloat16, "model", layouts=by_model))


def _on_mesh(make: Callable[[], _Job], axis: str | None = None, **options: Any) -> str:
    devices = np.array(jax.devices())
    if len(devices) == 1:
        raise Skipped("there is one device")
    if axis is None:
        mesh = ml.Mesh("data:-1")
    else:
        # The new axis joins the devices that are farthest apart, so that it crosses any network.
        size = next(size for size in range(2, len(devices) + 1) if len(devices) % size == 0)
        mesh = ml.Mesh({"data": len(devices) // size, axis: size}, devices=devices.reshape(size, -1).T)
    if axis == "stage":
        options = {"layouts": Network(_LLAMA).layouts(mesh)}
    return f"{mesh}, within {_compare(make, mesh, jax.local_devices()[0], options):.1e} of one device"


def _against_cpu() -> str:
    if backend_of().is_host:
        raise Skipped("there is no accelerator")
    try:
        cpu = jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        raise Skipped("JAX_PLATFORMS leaves out the CPU") from None
    return f"within {_compare(_llama, ml.Mesh('data:-1'), cpu, {}):.1e} of the CPU"


def _compare(make: Callable[[], _Job], mesh: ml.Mesh, device: jax.Device, options: dict[str, Any]) -> float:
    job = make()
    with jax.default_matmul_precision("highest"):
        loop = ml.Loop(job.step, job.state, mesh=mesh, **options)
        loss = loop.step(job.batch)
        return largest_error(_outcome(job, loop.state, loss), _alone(job.oracle or make, device), job.tolerance)


@cache
def _alone(make: Callable[[], _Job], device: jax.Device) -> dict[str, Any]:
    job = make()
    with jax.default_device(device):
        return _outcome(job, *jax.jit(job.step)(job.state, job.batch))


def _outcome(job: _Job, state: Any, loss: Any) -> dict[str, Any]:
    return {"loss": loss, "change": jax.tree.map(np.subtract, jax.device_get(state), job.state)}


def _llama() -> _Job:
    return _language(_LLAMA)


def _llama_in_parts() -> _Job:
    return _language(_LLAMA, microbatches=2)._replace(oracle=_llama)


def _llama_in_bfloat16() -> _Job:
    return _language(replace(_LLAMA, compute_dtype="bfloat16"))._replace(oracle=_llama, tolerance=_BFLOAT16_TOLERANCE)


def _mixtral() -> _Job:
    return _language(_MIXTRAL)


def _language(model: ml.models.Llama, microbatches: int = 1) -> _Job:
    def step(params: Any, ids: jax.Array) -> tuple[Any, jax.Array]:
        loss, gradients = ml.accumulate(model.loss, params, ids, microbatches=microbatches)
        # The norm is a sum over every tile of every weight.
        scale = _RATE / optax.tree.norm(gradients)
        return jax.tree.map(lambda weight, gradient: weight - scale * gradient, params, gradients), loss

    random = np.random.default_rng(0)
    shapes = jax.eval_shape(model.init, jax.random.key(0))
    params = jax.tree.map(lambda like: random.normal(0, 0.2, like.shape).astype(np.float32), shapes)
    return _Job(step, params, random.integers(model.vocabulary, size=(4 * jax.device_count(), 32), dtype=np.int32))


def _recommender() -> _Job:
    def step(state: Any, ids: jax.Array) -> tuple[Any, jax.Array]:
        params, slots = state
        loss, gradients = jax.value_and_grad(lambda x: jnp.tanh(x["table"][ids].sum(1) @ x["head"]).mean())(params)
        updates, slots = optimizer.update(gradients, slots)
        return (optax.apply_updates(params, updates), slots), loss

    random, optimizer = np.random.default_rng(0), ml.sparse(optax.sgd(_RATE, momentum=0.9), tables="table")
    params = {"table": random.normal(0.1, 0.2, (10_007, 8)).astype("f"), "head": random.normal(0.3, 0.2, 8).astype("f")}
    ids = random.integers(10_007, size=(8 * jax.device_count(), 3), dtype=np.int32)
    return _Job(step, (params, jax.device_get(optimizer.init(params))), ids)
