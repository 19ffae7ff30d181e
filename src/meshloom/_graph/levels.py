"""Which of JAX's transformations the caller is running under."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core


def trace_level() -> object:
    """A token that is equal for two callers only if the same transformation runs both directly."""
    return core.get_opaque_trace_state()


def is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def is_staging() -> bool:
    """Whether operations are being recorded for a compiled program, as under `jit` or `scan`."""
    return is_traced(jax.device_put(False))


def as_function(jaxpr: Any) -> Callable[..., list[Any]]:
    return core.jaxpr_as_fun(jaxpr)
