"""Primitives that are read as a few simpler ones, so that they need no rule of their own."""

import itertools
import math
from collections.abc import Callable
from typing import Any

from jax import lax
from jax.extend import core

Params = dict[str, Any]

# `vmap` over a named axis, as in `replicate`, leaves these behind with plain dimensions for axes.
_POSITIONAL = {"psum": lax.reduce_sum, "pmax": lax.reduce_max, "pmin": lax.reduce_min}


def expansion(name: str, params: Params) -> Callable[..., Any] | None:
    """A function of the parameters and the operands that gives the same results, if the primitive has one."""
    if name in _POSITIONAL and all(isinstance(axis, int) for axis in params["axes"]):
        return lambda params, *xs: [_POSITIONAL[name](x, params["axes"]) for x in xs]
    if name == "reshape" and params["dimensions"] is not None:
        return lambda params, x: lax.reshape(lax.transpose(x, params["dimensions"]), params["new_sizes"])
    if name == "while" and params["cond_jaxpr"].out_avals[0].shape:
        return _batched_while
    return EXPANDED.get(name)


def _split(params: Params, x: Any) -> list[Any]:
    bounds = itertools.pairwise(itertools.accumulate(map(int, params["sizes"]), initial=0))
    return [lax.slice_in_dim(x, start, stop, axis=params["axis"]) for start, stop in bounds]


def _unstack(params: Params, x: Any) -> list[Any]:
    return [lax.index_in_dim(x, i, params["axis"], keepdims=False) for i in range(x.shape[params["axis"]])]


def _stack(params: Params, *xs: Any) -> Any:
    return lax.concatenate([lax.expand_dims(x, [params["axis"]]) for x in xs], params["axis"])


def _tile(params: Params, x: Any) -> Any:
    pairs = list(zip(params["reps"], x.shape, strict=True))
    spread = lax.broadcast_in_dim(x, [size for pair in pairs for size in pair], range(1, 2 * x.ndim, 2))
    return lax.reshape(spread, list(map(math.prod, pairs)))


def _batched_while(params: Params, *operands: Any) -> list[Any]:
    """Each row stops changing when its own test fails."""
    tests, steps = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

    def going(carries: list[Any]) -> Any:
        return core.jaxpr_as_fun(params["cond_jaxpr"])(*operands[:tests], *carries)[0]

    def step(carries: list[Any]) -> list[Any]:
        rows, results = going(carries), core.jaxpr_as_fun(params["body_jaxpr"])(*operands[tests:steps], *carries)
        return [
            lax.select(lax.broadcast_in_dim(rows, old.shape, range(rows.ndim)), new, old)
            for new, old in zip(results, carries, strict=True)
        ]

    return lax.while_loop(lambda carries: going(carries).any(), step, list(operands[steps:]))


def _linear_solve(params: Params, *operands: Any) -> Any:
    """The step has been differentiated already, so only the solver is left to run."""
    lengths = params["const_lengths"]
    first = lengths.matvec + lengths.vecmat
    return core.jaxpr_as_fun(params["jaxprs"].solve)(
        *operands[first : first + lengths.solve], *operands[sum(lengths) :]
    )


EXPANDED: dict[str, Callable[..., Any]] = {
    "custom_linear_solve": _linear_solve,
    "split": _split,
    "stack": _stack,
    "tile": _tile,
    "unstack": _unstack,
}
