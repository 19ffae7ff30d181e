"""The optimizers by name, and their schedule."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import optax

from meshloom._base.paths import path_text
from meshloom._train.settings import LEARNING_RATES, Settings
from meshloom.models._transformers.model import STACK

ELEMENTWISE = ("adamw", "adam", "lion", "sgd")
"""The others measure whole matrices, and would take a stack of layers for one."""

_RULES: dict[str, Callable[..., optax.GradientTransformation]] = {
    "adamw": partial(optax.adamw, b2=0.95),
    "adam": partial(optax.adam, b2=0.95),
    "adafactor": optax.adafactor,
    "lamb": optax.lamb,
    "lion": optax.lion,
    "muon": optax.contrib.muon,
    "sgd": partial(optax.sgd, momentum=0.9),
}
_DECAYING = ("adamw", "lamb", "lion", "muon")


def with_optimizer_defaults(settings: Settings, objective_rate: float) -> Settings:
    """Published weights take a fiftieth of a new model's rate, and their adapters a third."""
    if not isinstance(name := settings.optimizer or "adamw", str):
        return settings
    if settings.weight_decay and name not in _DECAYING:
        raise ValueError(f"--optimizer {name} has no weight decay; drop --weight-decay, or use {', '.join(_DECAYING)}")
    rate = LEARNING_RATES[name] * objective_rate / (1 if settings.model is None else 3 if settings.lora else 50)
    decay = 0.01 if name in _DECAYING else 0.0
    return settings.with_defaults(
        optimizer=name, learning_rate=rate, warmup=0.1, schedule="cosine", weight_decay=decay, clip=1.0
    )


def make_optimizer(settings: Settings, rate: Any, *, decays_all: bool = False) -> optax.GradientTransformation:
    if not isinstance(name := settings.optimizer, str):
        return name
    options: dict[str, Any] = {"weight_decay": settings.weight_decay} if name in _DECAYING else {}
    if options and name != "muon" and not decays_all:  # Muon decays only matrices by itself.
        options["mask"] = partial(jax.tree.map_with_path, _is_decayed)
    clip = optax.clip_by_global_norm(settings.clip) if settings.clip else optax.identity()
    return optax.chain(clip, _RULES[name](rate, **options))


def _is_decayed(keys: tuple[Any, ...], weight: jax.Array) -> bool:
    """Norms and biases are not. In a stack they have two dimensions, so their names decide too."""
    path = path_text(keys)
    return weight.ndim > 1 + bool(STACK.search(path)) and not (
        path.endswith("bias") or "norm/" in path or "/ln_" in path
    )


def rate_at(settings: Settings, step: int, steps: int) -> float:
    """Steps count from 1. After a linear warm-up, a cosine ends at a tenth of the peak, and a line just above 0."""
    peak, warmup = settings.learning_rate or 0.0, settings.warmup or 0
    warmup = max(1, int(steps * warmup + 1e-9)) if 0 < warmup < 1 else int(warmup)
    if step <= warmup:
        return peak * step / warmup
    span = max(steps - warmup, 1)
    if settings.schedule == "linear":
        return peak * (steps - step + 1) / span
    return (
        peak if settings.schedule == "constant" else peak * (0.55 + 0.45 * math.cos(math.pi * (step - warmup) / span))
    )
