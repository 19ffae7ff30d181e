"""Operations on each element."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy import special

from meshloom._torch.table import Like, Number, carrying, is_inexact, lowers, widened

pointwise = partial(lowers, operands="wide")


def _unary(function: Callable[[Array], Array]) -> Callable[..., Array]:
    return lambda x, /: function(x)


def _binary(function: Callable[[Any, Any], Array]) -> Callable[..., Array]:
    return lambda x, /, other: function(x, other)


def _comparison(function: Callable[[Any, Any], Array]) -> Callable[..., Array]:
    def compare(x: Array, /, other: Any) -> Array:
        # A tensor with no dimensions does not widen one that has some.
        if isinstance(other, Array) and is_inexact(x) and is_inexact(other) and (x.ndim == 0) != (other.ndim == 0):
            dtype = (x if x.ndim else other).dtype
            x, other = x.astype(dtype), other.astype(dtype)
        return function(x, other)

    return compare


for _name in """
    acos acosh asin asinh atan atanh ceil cos cosh exp exp2 expm1 floor log log10 log1p log2 reciprocal sin sinh sqrt
    square tan tanh trunc bitwise_not
""".split():  # noqa: SIM905
    pointwise(_name)(_unary(getattr(jnp, _name)))
for _name, _function in {
    "neg": jnp.negative,
    "rsqrt": lax.rsqrt,
    "erf": lax.erf,
    "erfc": lax.erfc,
    "erfinv": lax.erf_inv,
    "lgamma": lax.lgamma,
    "sigmoid": jax.nn.sigmoid,
    "silu": jax.nn.silu,
    "relu": jax.nn.relu,
    "log_sigmoid": jax.nn.log_sigmoid,
    "mish": lambda x: x * jnp.tanh(jax.nn.softplus(x)),
    "sinc": jnp.sinc,
    "sign sgn": lambda x: x if x.dtype == bool else jnp.where(jnp.isnan(x), 0, jnp.sign(x)),
    "hardswish": lambda x: jnp.where(x <= -3, 0, jnp.where(x < 3, x * (x + 3) / 6, x)),
}.items():
    pointwise(_name)(_unary(_function))
for _name in ("isnan", "isinf", "isfinite", "isneginf", "isposinf", "signbit", "logical_not", "real", "imag", "angle"):
    lowers(_name)(_unary(getattr(jnp, _name)))
lowers("conj _conj conj_physical _conj_physical")(_unary(jnp.conj))

_OPERATORS: dict[str, Callable[[Any, Any], Array]] = {
    "mul": jnp.multiply,
    "div true_divide": jnp.true_divide,
    "floor_divide": jnp.floor_divide,
    "remainder": jnp.remainder,
    "fmod": jnp.fmod,
    "maximum max": jnp.maximum,
    "minimum min": jnp.minimum,
    "fmax": lambda x, other: jnp.where((x >= other) | jnp.isnan(other), x, other),
    "fmin": lambda x, other: jnp.where((x <= other) | jnp.isnan(other), x, other),
    "logaddexp": jnp.logaddexp,
    "hypot": jnp.hypot,
    "bitwise_and __and__": jnp.bitwise_and,
    "bitwise_or __or__": jnp.bitwise_or,
    "bitwise_xor __xor__": jnp.bitwise_xor,
    "bitwise_left_shift __lshift__": jnp.left_shift,
    "bitwise_right_shift __rshift__": jnp.right_shift,
}
for _name, _operator in _OPERATORS.items():
    pointwise(_name)(_binary(_operator))
for _name in ("logical_and", "logical_or", "logical_xor"):
    lowers(_name)(_binary(getattr(jnp, _name)))
for _name, _operator in {
    "eq": jnp.equal,
    "ne": jnp.not_equal,
    "lt": jnp.less,
    "le": jnp.less_equal,
    "gt": jnp.greater,
    "ge": jnp.greater_equal,
}.items():
    lowers(_name)(_comparison(_operator))


@lowers("abs")
def absolute(x: Array, /) -> Array:
    """Its slope at zero is zero."""
    return jnp.where(x == 0, 0, jnp.abs(x)) if is_inexact(x) else jnp.abs(x)


@pointwise("add")
def _add(x: Array, /, other: Number, alpha: float = 1) -> Array:
    return x + (other if alpha == 1 else other * alpha)


@pointwise("sub")
def _sub(x: Array, /, other: Number, alpha: float = 1) -> Array:
    return x - (other if alpha == 1 else other * alpha)


@pointwise("rsub")
def _rsub(x: Array, /, other: Number, alpha: float = 1) -> Array:
    return other - (x if alpha == 1 else x * alpha)


@pointwise("div")
def _rounded_div(x: Array, /, other: Number, rounding_mode: str | None) -> Array:
    if rounding_mode != "trunc":
        return x / other if rounding_mode is None else jnp.floor_divide(x, other)
    return jnp.trunc(x / other) if is_inexact(x) else lax.div(*jnp.broadcast_arrays(x, jnp.asarray(other, x.dtype)))


@pointwise("pow")
def _pow(x: Number, /, exponent: Number, *, like: Like) -> Array:
    if not isinstance(exponent, Array):
        is_whole = math.isfinite(exponent) and exponent == int(exponent) and abs(exponent) < 2**31
        return lax.integer_pow(x, int(exponent)) if is_whole else jnp.power(x, exponent)
    if not is_inexact(like):
        return jnp.where((exponent < 0) & (jnp.abs(x) != 1), 0, jnp.power(x, jnp.abs(exponent)))
    is_flat = (x == 0) & (exponent == 0)
    return jnp.power(jnp.where(is_flat, 1, x), exponent)


@pointwise("atan2")
def _atan2(x: Array, /, other: Array) -> Array:
    is_origin = (x == 0) & (other == 0)
    return carrying(jnp.arctan2(x, other), jnp.arctan2(jnp.where(is_origin, 1, x), jnp.where(is_origin, 1, other)))


@pointwise("xlogy")
def xlogy(x: Number, /, other: Number) -> Array:
    is_void = (x == 0) & (other <= 0)
    return jnp.where(is_void, 0, x * jnp.log(jnp.where(is_void, 1, other)))


@pointwise("round")
def _round(x: Array, /, decimals: int = 0) -> Array:
    return jnp.round(x, decimals) if is_inexact(x) else x


@pointwise("clamp clip clamp_min clamp_max")
def clamp(x: Array, /, min: Number | None = None, max: Number | None = None) -> Array:
    """At a bound, the gradient goes to `x`."""
    if min is not None:
        x = jnp.where((x < min) | jnp.isnan(min), min, x)
    return x if max is None else jnp.where((x > max) | jnp.isnan(max), max, x)


@pointwise("hardtanh")
def hardtanh(x: Array, /, min_val: float, max_val: float) -> Array:
    return jnp.where(x <= min_val, min_val, jnp.where(x >= max_val, max_val, x))


@pointwise("threshold")
def _threshold(x: Array, /, threshold: float, value: float) -> Array:
    return jnp.where(x <= threshold, value, x)


@pointwise("hardshrink")
def _hardshrink(x: Array, /, lambd: float) -> Array:
    return jnp.where(jnp.abs(x) <= lambd, 0, x)


@pointwise("softshrink")
def _softshrink(x: Array, /, lambd: float) -> Array:
    return jnp.where(jnp.abs(x) <= lambd, 0, x - jnp.sign(x) * lambd)


@pointwise("leaky_relu")
def _leaky_relu(x: Array, /, negative_slope: float) -> Array:
    return jnp.where(x > 0, x, x * negative_slope)


@pointwise("_prelu_kernel")
def _prelu(x: Array, /, weight: Array) -> Array:
    return jnp.where(x > 0, x, x * weight)


@pointwise("elu")
def _elu(x: Array, /, alpha: float, scale: float = 1, input_scale: float = 1) -> Array:
    return scale * jnp.where(x > 0, x, alpha * jnp.expm1(jnp.where(x > 0, 0, x) * input_scale))


@pointwise("celu")
def _celu(x: Array, /, alpha: float) -> Array:
    return _elu(x, alpha, 1, 1 / alpha)


@pointwise("softplus")
def _softplus(x: Array, /, beta: float, threshold: float) -> Array:
    return jnp.where(x * beta > threshold, x, jax.nn.softplus(x * beta) / beta)


@pointwise("gelu")
def _gelu(x: Array, /, approximate: str) -> Array:
    return jax.nn.gelu(x) if approximate == "tanh" else 0.5 * x * (1 + lax.erf(x * math.sqrt(0.5)))


@pointwise("glu")
def _glu(x: Array, /, dim: int) -> Array:
    return jax.nn.glu(x, dim)


@pointwise("logit")
def _logit(x: Array, /, eps: float | None) -> Array:
    return special.logit(x if eps is None else clamp(x, eps, 1 - eps))


@lowers("nan_to_num")
def _nan_to_num(x: Array, /, nan: float | None, posinf: float | None, neginf: float | None) -> Array:
    return jnp.nan_to_num(x, nan=nan or 0.0, posinf=posinf, neginf=neginf)


@lowers("where")
def _where(condition: Array, /, self: Number, other: Number, *, like: Like) -> Array:
    return jnp.where(condition, jnp.asarray(self, like.dtype), jnp.asarray(other, like.dtype))


@lowers("masked_fill")
def _masked_fill(x: Array, /, mask: Array, value: Number) -> Array:
    return jnp.where(mask, jnp.asarray(value).astype(x.dtype), x)


pointwise("hardsigmoid")(lambda x, /: hardtanh(x, -3, 3) / 6 + 0.5)
pointwise("copysign")(lambda x, /, other: absolute(x) * jnp.where(jnp.signbit(other), -1, 1))
lowers("complex")(lambda real, /, imag: lax.complex(*jnp.broadcast_arrays(widened(real), widened(imag))))
lowers("polar")(lambda size, /, angle: lax.complex(size * jnp.cos(angle), size * jnp.sin(angle)))
lowers("view_as_complex")(lambda x, /: lax.complex(x[..., 0], x[..., 1]))
lowers("view_as_real")(lambda x, /: jnp.stack([x.real, x.imag], -1))
