"""Run a step on one device, and again with other rounding errors, to see how far rounding alone moves each result."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from meshloom._compiler.backends import backend_of
from meshloom._graph.binding import with_params
from meshloom._graph.graph import Graph, Node, Value, prune
from meshloom._graph.replay import replay

# A long sum in 32 or 64 bits is off by many times the last place.
_WIDE_PLACES = 32
# XLA's CPU backend rounds a 16-bit sum at every term, in runs of this many.
_NARROW_RUN = 32
_CALLBACKS = ("pure_callback", "io_callback")


class Reference:
    """`run` is the step on one device. It keeps the answers of its callbacks, which `samples` do not call again."""

    def __init__(self, graph: Graph, platform: str) -> None:
        self._graph, self._platform = graph, platform
        self._answers: dict[int, list[Any]] = defaultdict(list)
        recording = graph.copy()
        for i, node in enumerate(x for x in recording.walk() if x.name in _CALLBACKS):
            node.run = with_params(node, callback=partial(self._record, i, node.params["callback"])).run
        errors = (self._error(node, x, False) for node in graph.walk() if _rounds(node) for x in node.inputs)
        self.is_coarse = max(errors, default=0) > rounding_error(np.float32)
        """Whether it computes anything with less than float32's precision."""
        self.run = jax.jit(lambda *arrays: replay(recording, arrays))

    def samples(self, inputs: Sequence[Any], count: int) -> Iterator[list[Any]]:
        """The results with each operand moved by about a rounding error of its own type."""
        graph, seed, inputs_only = self._graph.copy(), Value((), np.dtype(np.uint32)), set(self._graph.inputs)
        for i, node in enumerate(x for x in graph.walk() if x.name in _CALLBACKS):
            again = itertools.cycle(self._answers[i] or [[np.zeros(x.shape, x.dtype) for x in node.outputs]])
            node.run = with_params(node, callback=lambda *_, again=again: next(again)).run
        for node in graph.walk():
            node.has_effects &= bool(node.outputs)
            if node.run and _rounds(node):
                errors = [self._error(node, value, value in inputs_only) for value in node.inputs]
                node.run, node.inputs = (
                    partial(_run_shaken, node.traits.elementwise, node.run, errors),
                    [seed, *node.inputs],
                )
        graph.inputs.append(seed)
        prune(graph)
        shaken = jax.jit(lambda *arrays: replay(graph, arrays))
        return (shaken(*inputs, np.uint32(number)) for number in range(count))

    def _record(self, number: int, callback: Callable[..., Any], *arguments: Any) -> Any:
        self._answers[number].append(answer := callback(*arguments))
        return answer

    def _error(self, node: Node, operand: Value, is_input: bool) -> float:
        if not operand.is_float or operand.constant is not None or (is_input and node.traits.elementwise):
            return 0
        if operand.dtype == np.float32 and _is_narrowed(node):
            return backend_of(self._platform).product_error or rounding_error(operand.dtype)
        if node.traits.reduces == "sum" and operand.dtype.itemsize < 4:
            terms = operand.size // max(node.outputs[0].size, 1)
            return rounding_error(operand.dtype) * min(terms, _NARROW_RUN) ** 0.5
        return rounding_error(operand.dtype)


def rounding_error(dtype: Any) -> float:
    """As a share of a value. No program rounds to 8 bits other than where the step says, so those add nothing."""
    limits = jnp.finfo(dtype)
    return 0 if limits.bits <= 8 else float(limits.eps) * (_WIDE_PLACES if limits.bits >= 32 else 0.5)


def _rounds(node: Node) -> bool:
    """A step may count on the bits of the others, as the gradient of a maximum does."""
    is_exact = node.traits.exact or node.traits.only_moves or node.traits.barrier
    return not is_exact and any(value.is_float for value in node.outputs)


def _is_narrowed(node: Node) -> bool:
    precision = node.params["kernel"].precision if node.traits.kernel else node.params.get("precision")
    is_full = str(precision).upper().count("HIGHEST") or str(precision) in ("float32", "F32_F32_F32")
    return node.traits.multiplies and not is_full


def _run_shaken(
    is_elementwise: bool, run: Callable[..., Any], errors: Sequence[float], seed: Any, *operands: Any
) -> list[Any]:
    results = run(*(_shaken(x, error, seed) for x, error in zip(operands, errors, strict=True)))
    if is_elementwise:
        return list(results)
    # Each device may round its own part of a sum.
    return [_shaken(x, rounding_error(x.dtype), ~seed) if jnp.issubdtype(x.dtype, jnp.inexact) else x for x in results]


def _shaken(array: Any, error: float, seed: Any) -> Any:
    """Equal values move alike, as rounding moves them. Whole numbers stay, since a step may count with them."""
    if not error:
        return array
    real = jnp.real(array).astype(np.float32)
    bits = lax.bitcast_convert_type(real, np.uint32) + (seed + 1) * np.uint32(0x9E3779B9)
    for multiplier in (0x85EBCA6B, 0xC2B2AE35):
        bits = (bits ^ (bits >> 15)) * np.uint32(multiplier)
    share = lax.bitcast_convert_type(bits, np.int32).astype(np.float32) * np.float32(error / 2**31)
    is_narrow = array.dtype.itemsize < 4
    wide = real if is_narrow else array
    stays = ~jnp.isfinite(real) | ((real == jnp.round(real)) & (abs(real) <= (16 if is_narrow else np.inf)))
    return jnp.where(stays, array, (wide + wide * share.astype(wide.dtype)).astype(array.dtype))
