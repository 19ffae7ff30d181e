"""Do the large products of any function in 8 bits."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core, source_info_util

from meshloom._base.counts import checked_count
from meshloom._state.cell import Cell
from meshloom._state.outline import is_live
from meshloom._state.replicas import ReplicaScope
from meshloom._state.scope import Nested, Scope, current_scope

Function = TypeVar("Function", bound=Callable[..., Any])

KINDS = {"int8": (np.dtype(np.int8), 127), "float8": (np.dtype(jnp.float8_e4m3fn), 448)}
"""The type of each, and its largest number."""
FULL = "full_precision"
"""The `jax.named_scope` whose products stay as they are."""

# A longer sum of int8 products could overflow 32 bits.
_MOST_TERMS = 2**31 // 127**2
_FLOATS = tuple(map(np.dtype, (jnp.bfloat16, np.float16, np.float32)))
# These run the programs in their parameters as they are written. A custom derivative or a kernel may not.
_NESTING = frozenset(["cond", "jit", "pjit", "remat", "remat2", "checkpoint", "scan", "while"])
_TRACED = object()
_is_narrowing = ContextVar("meshloom_is_narrowing", default=False)


def low_precision(fn: Function, kind: str, *, least: int = 128) -> Function:
    """Make a step, or any other JAX function, do its large matrix products in 8 bits.

    Each row of one factor and each column of the other is scaled by its own largest magnitude, so the scales are the
    same on any mesh. If `fn` takes a gradient, only the products of that pass change, forwards and backwards, and
    not an optimizer's. Those with a batch dimension or a `precision` of their own stay as they are, and so do those
    under `jax.named_scope("full_precision")`, as the output heads of `meshloom.models` are.

    Args:
        fn: The function. It may write variables, and must return any argument that it changes in place.
        kind: "float8", for GPUs from Ada and Hopper on, or "int8".
        least: A product is large if it has at least so many rows, columns and terms.

    Returns:
        The new function.

    Raises:
        ValueError: `kind` is unknown; or, in the first call, `fn` has no large product.

    Example:
        ```python
        import jax
        import numpy as np
        import meshloom as ml

        def step(w, x):
            loss, gradient = jax.value_and_grad(lambda w: ((x @ w - 1) ** 2).mean())(w)
            return w - 0.01 * gradient, loss

        loop = ml.Loop(ml.low_precision(step, "int8"), np.zeros((128, 128), np.float32))
        assert loop.step(np.ones((128, 128), np.float32)) == 1
        ```
    """
    if kind not in KINDS:
        raise ValueError(f"kind is one of {', '.join(map(repr, KINDS))}, not {kind!r}.")
    least = checked_count("least", least)

    @wraps(fn)
    def narrowed(*arguments: Any, **keywords: Any) -> Any:
        token = _is_narrowing.set(True)
        try:
            traced, finish = _trace(fn, arguments, keywords)
        finally:
            _is_narrowing.reset(token)
        rewrite = _Rewrite(kind, least, has_gradient=_Rewrite(kind, 1, True).changes(traced.jaxpr, False))
        if not rewrite.changes(traced.jaxpr, False):
            raise ValueError(
                f"There is no product to do in {kind}: none has {least} rows, columns and terms in one microbatch, "
                "with no batch dimension or precision of its own. Leave it out, or use a larger model or microbatch."
            )
        return finish(rewrite.run(traced, False))

    return narrowed  # type: ignore[return-value]


def is_narrowing() -> bool:
    """Whether a function of `low_precision` is being traced."""
    return _is_narrowing.get()


def _trace(fn: Callable[..., Any], arguments: Any, keywords: Any) -> tuple[Any, Callable[[list[Any]], Any]]:
    """A jaxpr with no inputs, and a function from its outputs to the results, which also writes the variables."""
    outer, cells, outline = current_scope(), list[Cell](), list[Any]()
    flatten: Any = partial(jax.tree.flatten, is_leaf=is_live if outer else None)
    given, structure = flatten((arguments, keywords))

    def arrays() -> tuple[list[jax.Array], list[jax.Array]]:
        own = structure.unflatten(given)  # Flax lets a module change only in the trace that made it.
        # A replica's writes are aggregated as they are made, so there they stay refused, as in any inner trace.
        scope = None if outer is None or isinstance(outer, ReplicaScope) else Nested(outer)
        with scope.entered() if scope else nullcontext():
            leaves, results = flatten(fn(*own[0], **own[1]))
        if not set(map(id, filter(_is_traced, flatten(own)[0]))) <= set(map(id, [*given, *leaves])):
            raise ValueError("A function in low_precision gets copies of its arguments, so return those it changes.")
        outline[:] = results, [_TRACED if _is_traced(leaf) else leaf for leaf in leaves]
        cells[:] = scope.written if scope else ()
        return list(filter(_is_traced, leaves)), [scope.written.pop(cell) for cell in cells if scope]

    def finish(outputs: list[Any]) -> Any:
        found = iter(outputs)
        results = outline[0].unflatten([next(found) if leaf is _TRACED else leaf for leaf in outline[1]])
        for cell, value in zip(cells, found, strict=True):
            cast(Scope, outer).write(cell, value)
        return results

    return jax.make_jaxpr(arrays)(), finish


def _is_traced(leaf: Any) -> bool:
    return isinstance(leaf, jax.core.Tracer)


def _inner(eqn: Any) -> list[Any]:
    return list(core.jaxprs_in_params(eqn.params)) if eqn.primitive.name in _NESTING else []


def _is_differentiated(eqn: Any) -> bool:
    return "jvp(" in str(eqn.source_info.name_stack)


class _Rewrite:
    def __init__(self, kind: str, least: int, has_gradient: bool) -> None:
        self._kind, self._least, self._has_gradient = kind, least, has_gradient
        # A default that is set for all products is no choice about one of them.
        self._default = jax.make_jaxpr(lax.dot)(*np.ones((2, 1, 1), np.float32)).eqns[-1].params["precision"]

    def changes(self, jaxpr: Any, in_gradient: bool) -> bool:
        return any(self._changes(eqn, in_gradient) for eqn in getattr(jaxpr, "jaxpr", jaxpr).eqns)

    def run(self, closed: Any, in_gradient: bool, *arguments: Any) -> list[Any]:
        jaxpr = getattr(closed, "jaxpr", closed)
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*getattr(closed, "consts", ()), *arguments], strict=True))

        def read(atoms: Sequence[Any]) -> list[Any]:
            return [atom.val if isinstance(atom, core.Literal) else known[atom] for atom in atoms]

        for eqn in jaxpr.eqns:
            names = source_info_util.current_name_stack() + eqn.source_info.name_stack
            with source_info_util.user_context(eqn.source_info.traceback, name_stack=names), eqn.ctx.manager:
                known.update(zip(eqn.outvars, self._results(eqn, in_gradient, read(eqn.invars)), strict=True))
        return read(jaxpr.outvars)

    def _changes(self, eqn: Any, in_gradient: bool) -> bool:
        if FULL in str(eqn.source_info.name_stack):
            return False
        in_gradient |= _is_differentiated(eqn)
        if eqn.primitive.name != "dot_general":
            return any(self.changes(inner, in_gradient) for inner in _inner(eqn))
        (contracted, shared), (left, right) = eqn.params["dimension_numbers"], (atom.aval for atom in eqn.invars)
        terms = math.prod(left.shape[dim] for dim in contracted[0])
        is_large = min(terms, left.size // max(terms, 1), right.size // max(terms, 1)) >= self._least
        is_plain = not shared[0] and eqn.params["precision"] in (None, self._default)
        is_plain &= left.dtype in _FLOATS and right.dtype in _FLOATS and (self._kind != "int8" or terms <= _MOST_TERMS)
        return is_large and is_plain and (in_gradient or not self._has_gradient)

    def _results(self, eqn: Any, in_gradient: bool, operands: list[Any]) -> Sequence[Any]:
        params, is_changed = eqn.params, self._changes(eqn, in_gradient)
        in_gradient |= _is_differentiated(eqn)
        if is_changed and eqn.primitive.name == "dot_general":
            return [_product(self._kind, params["dimension_numbers"], eqn.outvars[0].aval.dtype, *operands)]
        if is_changed and eqn.primitive.name in ("jit", "pjit"):
            return self.run(params["jaxpr"], in_gradient, *operands)
        if is_changed:
            params = {name: self._traced_again(value, in_gradient) for name, value in params.items()}
        results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(params))
        return results if eqn.primitive.multiple_results else [results]

    def _traced_again(self, value: Any, in_gradient: bool) -> Any:
        if type(value) is tuple:
            return tuple(self._traced_again(each, in_gradient) for each in value)
        if not isinstance(value, core.Jaxpr | core.ClosedJaxpr) or not self.changes(value, in_gradient):
            return value
        types = [var.aval for var in getattr(value, "jaxpr", value).invars]
        run = partial(self.run, value, in_gradient)
        if isinstance(value, core.ClosedJaxpr):
            return jax.make_jaxpr(run)(*types)
        # An open jaxpr can hold no constants, and those of a `jit` stay inside that.
        return jax.make_jaxpr(jax.jit(run))(*types).jaxpr


@partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def _product(kind: str, numbers: Any, dtype: np.dtype, left: jax.Array, right: jax.Array) -> jax.Array:
    (x, x_scales), (y, y_scales) = map(partial(_quantized, kind), (left, right), numbers[0])
    # bfloat16 has the range for a sum that is not yet scaled.
    total = np.int32 if kind == "int8" else dtype if dtype == jnp.bfloat16 else np.float32
    found = lax.dot_general(x, y, numbers, precision=lax.Precision.DEFAULT, preferred_element_type=total)
    of_left = lax.broadcast_in_dim(x_scales, found.shape, range(x_scales.ndim))
    of_right = lax.broadcast_in_dim(y_scales, found.shape, range(x_scales.ndim, found.ndim))
    return (found.astype(np.float32) * of_left * of_right).astype(dtype)


@_product.defjvp
def _straight_through(kind: str, numbers: Any, dtype: np.dtype, primals: Any, tangents: Any) -> tuple[Any, Any]:
    """For a gradient that is taken outside, to which rounding would look flat."""
    exact = partial(lax.dot_general, dimension_numbers=numbers, preferred_element_type=dtype)
    return _product(kind, numbers, dtype, *primals), jax.jvp(exact, primals, tangents)[1]


def _quantized(kind: str, x: jax.Array, summed: Sequence[int]) -> tuple[jax.Array, jax.Array]:
    """A scale is not finite if any of its elements is not, so neither is what they go into."""
    (dtype, most), kept = KINDS[kind], [dim for dim in range(x.ndim) if dim not in summed]
    largest = jnp.maximum(jnp.abs(x).max(tuple(summed)).astype(np.float32), most * np.finfo(np.float32).tiny * 2)
    scaled = x.astype(np.float32) * lax.broadcast_in_dim(most / largest, x.shape, kept)
    scaled = jnp.round(scaled) if kind == "int8" else scaled
    return lax.clamp(np.float32(-most), scaled, np.float32(most)).astype(dtype), largest / most
