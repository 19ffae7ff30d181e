"""How fast the devices are, and how much of that a Llama's step gets."""

import statistics
import time
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from typing import Any

import jax
import numpy as np
import optax

import meshloom as ml
from meshloom._base.text import size_text
from meshloom._cli.doctoring.check import Check
from meshloom._compiler.backends import backend_of
from meshloom._planner.targets.chips import Chip
from meshloom._planner.targets.gpus import GPUS
from meshloom._planner.targets.measure import measure, slowest
from meshloom._planner.targets.tpus import TPUS, generation_of, share_of_chip

_STEPS = 5
_ROWS_A_DEVICE = 4
# The larger model's state and activations, on one device, with room to spare.
_LARGE_BYTES = 20 * 2**30


def checks(figures: dict[str, Any]) -> Iterator[Check]:
    """They add what they measure to `figures`."""
    yield Check("products, memory and links", partial(_rates, figures))
    yield Check("a Llama's step", partial(_llama, figures))


def _chip() -> Chip:
    return measure(tuple(jax.devices())).chip


def _rates(figures: dict[str, Any]) -> str:
    chip, dtype = _chip(), "float32" if backend_of().is_host else "bfloat16"
    found = {name: value for name, value in asdict(chip).items() if name != "source"}
    if jax.local_device_count() == 1 and (jax.device_count() == 1 or chip.network_bandwidth):
        found |= {"link_bandwidth": None, "hop_seconds": None}
    figures["device"] = found
    rates = {"memory": "memory_bandwidth", "a link": "link_bandwidth", "the network": "network_bandwidth"}
    said = "".join(f", {name} {found[key] / 1e9:.3g} GB/s" for name, key in rates.items() if found[key])
    return f"a device: {size_text(chip.memory_bytes)}, {chip.flops / 1e12:.3g} TFLOP/s in {dtype}{said}"


def _llama(figures: dict[str, Any]) -> str:
    model, optimizer = _model(), optax.adamw(1e-4)

    def step(state: Any, ids: jax.Array) -> tuple[Any, jax.Array]:
        loss, gradients = jax.value_and_grad(model.loss)(state[0], ids)
        updates, slots = optimizer.update(gradients, state[1], state[0])
        return (optax.apply_updates(state[0], updates), slots), loss

    def first_state() -> Any:
        params = model.init(jax.random.key(0))
        return params, optimizer.init(params)

    loop, devices = ml.Loop(step, first_state, mesh=ml.Mesh("data:-1")), jax.device_count()
    ids = np.random.default_rng(0).integers(model.vocabulary, size=(_ROWS_A_DEVICE * devices, model.context), dtype="i")
    times, losses = [], []
    for _ in range(2 + _STEPS):
        started = time.perf_counter()
        losses.append(float(loop.step(ids)))
        times.append(time.perf_counter() - started)
    if not losses[-1] < losses[0]:
        raise ArithmeticError(f"on one batch, the loss went from {losses[0]:.3f} to {losses[-1]:.3f}")
    speed = ids.size / slowest(statistics.median(times[-_STEPS:]))
    weights = sum(leaf.size for leaf in jax.tree.leaves(jax.eval_shape(first_state)[0]))
    # Six for each weight but the embedding's, and for causal attention, six for each layer, position and feature.
    flops = 6 * (weights - model.vocabulary * model.width + model.layers * model.context * model.width)
    peak, source = _peak()
    share = speed * flops / devices / peak
    figures["llama"] = {"weights": weights, "tokens_per_second": speed, "share_of_peak": share, "peak": source}
    return f"{weights / 1e6:.0f}M weights, {speed:,.0f} tokens/s, {share:.0%} of {source}"


def _model() -> ml.models.Llama:
    if backend_of().is_host:
        return ml.models.Llama(vocabulary=2048, context=128, width=256, layers=2, heads=4, stacked=True)
    width, context, layers = (2048, 2048, 4) if _chip().memory_bytes >= _LARGE_BYTES else (1024, 1024, 2)
    return ml.models.Llama(32_000, context, width, layers, width // 128, stacked=True, compute_dtype="bfloat16")


def _peak() -> tuple[float, str]:
    device = jax.local_devices()[0]
    known = [gpu.flops for gpu in GPUS.values() if gpu.kind == device.device_kind]
    if generation_of(device) in TPUS:
        known = [share_of_chip(jax.devices()).flops]
    return (known[0], "the chip's published peak") if known else (_chip().flops, "the measured rate of products")
