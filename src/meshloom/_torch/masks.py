"""Read an attention mask from the operations that make it, so that a kernel need never hold it.

A mask is understood if it is a conjunction of a constant band, tests of the keys alone, and one equality of segments.
"""

import math
from collections.abc import Iterator
from functools import cache, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from meshloom._ops.attention.band import Band
from meshloom._torch.aten.attention import fused_attention
from meshloom._torch.program import Arrays, Op, Value, needed, run
from meshloom._torch.table import Lowering, is_inexact

_FUSED = Lowering(fused_attention)
_SEES = Lowering(lambda mask, /: mask.any(-1, keepdims=True))
_MIRRORED = {"le": "ge", "lt": "gt", "ge": "le", "gt": "lt"}


class Mask(NamedTuple):
    band: Band
    segments: tuple[Value, Value] | None = None
    real_keys: tuple[Value, ...] = ()
    sees: Value | None = None


def fuse_attention(ops: list[Op], constants: list[np.ndarray]) -> list[Op]:
    fixed: set[Value] = set()
    for op in ops:
        if all(x in fixed or (x.source and x.source.kind == "constants") for x in op.inputs()):
            fixed.update(op.outputs)
    after: dict[Op | None, list[Op]] = {}
    bands: dict[Any, Band | None] = {}

    def band_of(terms: list[Value], queries: int, keys: int) -> Band | None:
        making = needed(ops, terms)
        # Some modules make the same mask again in every layer.
        numbers = {value: n for n, value in enumerate(value for op in making for value in op.outputs)}
        recipe = [(op.name, [numbers.get(x, x.source) for x in op.inputs()], op.first, op.others) for op in making]
        if (key := repr((recipe, [numbers[x] for x in terms], queries, keys))) not in bands:
            bands[key] = _constant_band(making, terms, constants, queries, keys)
        return bands[key]

    @cache
    def read(mask: Value | None, is_causal: bool, queries: int, keys: int) -> Mask | None:
        band = Band(0) if is_causal else Band()
        terms = list(_terms(mask, 4)) if mask else []
        if constant := [term for term, _ in terms if term in fixed]:
            if (found := band_of(constant, queries, keys)) is None:
                return None
            band = _both(band, found)
        understood = _understood([pair for pair in terms if pair[0] not in fixed], band, queries, keys)
        if understood is None or not (understood.segments or understood.real_keys):
            return understood
        if understood.band != Band() and (queries != keys or not _has_diagonal(understood.band)):
            return None
        if not understood.real_keys and understood.segments and len(set(map(_origin, understood.segments))) == 1:
            return understood
        if is_causal or mask is None or not _is_for_all_heads(mask := _unexpanded(mask), 4):
            return None
        sees = Value((*mask.shape[:-1], 1), mask.dtype)
        place = mask.maker.place if mask.maker else ops[0].place._replace(blocks=())
        after.setdefault(mask.maker, []).append(Op("sees", _SEES, mask, {}, [sees], place))
        return understood._replace(sees=sees)

    for op in ops:
        if op.name == "scaled_dot_product_attention" and not op.others["dropout_p"]:
            q, k, v = op.first, op.others["keys"], op.others["value"]
            if _fits(q, k, v) and (
                mask := read(op.others["attn_mask"], op.others["is_causal"], q.shape[2], k.shape[2])
            ):
                shared = _unrepeated(k), _unrepeated(v)
                k, v = shared if shared[0].shape[1] == shared[1].shape[1] else (k, v)
                scale = q.shape[-1] ** -0.5 if op.others["scale"] is None else op.others["scale"]
                op.become("attention", _FUSED, q, k=k, v=v, scale=scale, **mask._asdict())
    return [*after.get(None, ()), *(each for op in ops for each in (op, *after.get(op, ())))]


def _fits(q: Value, k: Value, v: Value) -> bool:
    if any(len(x.shape) != 4 or not math.prod(x.shape) for x in (q, k, v)):
        return False
    return (
        k.shape[:3] == v.shape[:3] and q.shape[0] == k.shape[0] and not q.shape[1] % k.shape[1] and v.shape <= k.shape
    )


def _unrepeated(x: Value) -> Value:
    """Keys or values before each head was repeated for its group of queries."""
    joined = x.made_by("reshape")
    spread = joined and joined.first.made_by("expand")
    opened = spread and spread.first.made_by("reshape")
    if not joined or not spread or not opened or len(opened.first.shape) != 4 or opened.first.dtype != x.dtype:
        return x
    rows, heads, *rest = opened.first.shape
    is_repeat = spread.first.shape == (rows, heads, 1, *rest) and x.shape == (rows, x.shape[1], *rest)
    return opened.first if is_repeat and joined.first.shape == (rows, heads, x.shape[1] // heads, *rest) else x


def _unexpanded(value: Value) -> Value:
    while op := value.made_by("expand"):
        value = op.first
    return value


def _terms(mask: Value, rank: int) -> Iterator[tuple[Value, int]]:
    """Those of the conjunction. Each has the `rank` 4, or 3 where the dimension of the heads is put in later."""
    mask = _unexpanded(mask)
    view = mask.made_by("reshape")
    if (op := mask.made_by("__and__", "bitwise_and", "logical_and")) and [x.dtype for x in op.inputs()] == [bool] * 2:
        yield from (term for x in op.inputs() for term in _terms(x, rank))
        return
    if view and view.first.dtype == mask.dtype and len(view.first.shape) == 3 and rank == 4:
        rows, *rest = view.first.shape
        if mask.shape == (rows, 1, *rest):
            yield from _terms(view.first, 3)
            return
    yield mask, rank


def _is_for_all_heads(value: Value, rank: int) -> bool:
    return rank == 3 or len(value.shape) < 3 or value.shape[-3] == 1


def _side(value: Any, rank: int) -> str | None:
    if not isinstance(value, Value) or is_inexact(value) or not _is_for_all_heads(value, rank):
        return None
    queries, keys = (1, 1, *value.shape)[-2:]
    return "key" if queries == 1 else "query" if keys == 1 else None


def _origin(value: Value) -> Value:
    while (op := value.made_by("reshape", "expand")) and op.first.dtype == value.dtype:
        value = op.first
    return value


def _understood(terms: list[tuple[Value, int]], band: Band, queries: int, keys: int) -> Mask | None:
    mask, distances = Mask(band), []
    for term, rank in terms:
        op = term.made_by("eq", *_MIRRORED)
        sides = {_side(x, rank): x for x in (op.first, op.others["other"])} if op else {}
        if term.dtype == bool and _side(term, rank) == "key":
            mask = mask._replace(real_keys=(*mask.real_keys, term))
        elif op is None or sides.keys() != {"query", "key"} or (op.name == "eq" and mask.segments):
            return None
        elif op.name == "eq":
            mask = mask._replace(segments=(sides["query"], sides["key"]))
        else:
            distances.append((op.name if op.first is sides["query"] else _MIRRORED[op.name], sides))
    for name, sides in distances:
        (of_query, ahead), (of_key, behind) = _shifted(sides["query"]), _shifted(sides["key"])
        if not mask.segments or queries != keys or {of_query, of_key} != set(map(counted_by, mask.segments)):
            return None
        limit = behind - ahead + {"gt": 1, "lt": -1}.get(name, 0)
        mask = mask._replace(band=_both(mask.band, Band(limit) if name in ("ge", "gt") else Band(None, limit)))
    return mask


def _shifted(value: Value) -> tuple[Value, int]:
    op = _origin(value).made_by("add", "sub")
    if op and type(op.others["other"]) is int and op.others["alpha"] == 1:
        return _origin(op.first), op.others["other"] * (1 if op.name == "add" else -1)
    return _origin(value), 0


def counted_by(segments: Value) -> Value | None:
    """The positions, if a segment is a run in which they rise by one. They then tell the tokens' distance."""
    total = _origin(segments).made_by("cumsum")
    breaks = total and total.first.made_by("ne")
    steps = breaks and breaks.first.made_by("diff")
    if not total or not breaks or not steps or len(total.first.shape) != 2 or steps.first.shape != total.first.shape:
        return None
    is_by_token = total.others["dim"] % 2 == steps.others["dim"] % 2 == steps.others["n"] == 1
    is_whole = total.first.shape[1] == math.prod(segments.shape[-2:]) and steps.others["append"] is None
    return _origin(steps.first) if is_by_token and is_whole and breaks.others["other"] == 1 else None


def _both(one: Band, other: Band) -> Band:
    least, most = ([x for x in pair if x is not None] for pair in zip(one[:2], other[:2], strict=True))
    return Band(max(least, default=None), min(most, default=None))


def _has_diagonal(band: Band) -> bool:
    return (band.least or 0) <= 0 <= (band.most or 0)


def _constant_band(
    ops: list[Op], terms: list[Value], constants: list[np.ndarray], queries: int, keys: int
) -> Band | None:
    """If the terms together are just that, and leave every query a key."""

    def measure() -> tuple[jax.Array, ...]:
        arrays = run(ops, Arrays({"constants": constants}), terms)
        is_plain = jnp.array([((x == 0) | (x == -jnp.inf)).all() for x in arrays if is_inexact(x)], bool).all()
        distance = lax.iota(np.int32, queries)[:, None] - lax.iota(np.int32, keys)
        visible = reduce(
            jnp.logical_and, (x == 0 if is_inexact(x) else x for x in arrays), jnp.ones_like(distance, bool)
        )
        least, most = jnp.where(visible, distance, queries).min(), jnp.where(visible, distance, -keys).max()
        return (
            least,
            most,
            is_plain & (visible == ((least <= distance) & (distance <= most))).all() & visible.any(-1).all(),
        )

    # Compiled apart, it gives numbers even while the step is being traced.
    least, most, is_band = jax.jit(measure).lower().compile()()
    return Band(int(least), int(most)).within(queries, keys) if np.asarray(is_band) else None
