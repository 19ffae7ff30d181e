"""Compare a loop with the same step on one device."""

import math
import re
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np

import meshloom as ml

KINDS = {kind: kind.replace("_", "-") for kind in ("all_gather", "reduce_scatter", "all_reduce", "all_to_all")}
KINDS["exchange"] = "collective-permute"


def on_one_device(step, state, batches, jit=jax.jit):
    compiled, rows = jit(step), []
    for batch in batches:
        state, metrics = compiled(state, batch)
        rows.append(metrics)
    return state, jax.tree.map(lambda *row: np.stack(row), *rows)


def assert_trees_close(actual, expected, rtol=1e-4, atol=1e-5):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, one), other in zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True):
        name = jax.tree_util.keystr(path)
        if not hasattr(one, "dtype"):
            assert one == other, name
            continue
        assert (one.shape, one.dtype) == (other.shape, other.dtype), name
        if jax.dtypes.issubdtype(one.dtype, jax.dtypes.prng_key):
            one, other = jax.random.key_data(one), jax.random.key_data(other)
        wide = np.complex128 if one.dtype.kind == "c" else np.float64
        one, other = np.asarray(one, wide), np.asarray(other, wide)
        np.testing.assert_allclose(one, other, rtol=rtol, atol=atol, err_msg=name, equal_nan=False)


def assert_equal_to_one_device(step, state, batches, mesh, *, expected=None, rtol=1e-4, atol=1e-5, **options):
    """Returns the loop's report."""
    loop = ml.Loop(step, state, mesh=ml.Mesh(mesh), **options)
    metrics = loop.run(batches)
    expected = expected or on_one_device(step, state, batches)
    assert_trees_close((loop.state, metrics), expected, rtol, atol)
    assert_same_changes(loop.state, expected[0], state, 20 * rtol)
    report = loop.explain()
    assert not [collective for collective in report.collectives if "XLA" in collective.cause]
    return report


def assert_same_changes(actual, expected, before, tolerance):
    """Weights that are close could hide an update that is wrong or missing, so their changes are compared too."""
    if callable(before) and jax.tree_util.all_leaves([before]):
        before = before()
    leaves = zip(jax.tree.leaves_with_path(actual), *map(jax.tree.leaves, (expected, before)), strict=True)
    for (path, one), other, start in leaves:
        if hasattr(one, "dtype") and jnp.issubdtype(one.dtype, jnp.floating):
            rounding = 4 * float(jnp.finfo(one.dtype).eps)
            one, other, start = (np.asarray(x, np.float64) for x in (one, other, start))
            limit = min(tolerance, 0.2) * np.linalg.norm(other - start) + rounding * np.linalg.norm(other)
            assert np.linalg.norm(one - other) <= limit, jax.tree_util.keystr(path)


def planned_and_compiled(loop):
    """For each kind of collective and set of axes, the elements that the compiler wrote and that XLA will move."""
    planned, compiled = Counter(), Counter()
    for node, runs in loop._latest.program.step.graph.runs():
        for move in node.moves if node.traits.collective else ():
            # Tiles are padded to one size on the way.
            before, after = math.prod(move.before), math.prod(move.after)
            spread = before // move.before[move.onto] * move.after[move.onto] * move.parts if move.before else 0
            whole = {"all_gather": before * move.parts, "reduce_scatter": after * move.parts, "all_to_all": spread}
            planned[KINDS[move.kind], frozenset(move.axes)] += runs * whole.get(move.kind, before)
    for collective in loop.explain().collectives:
        assert "XLA" not in collective.cause
        size = collective.bytes * 8 // int(re.sub(r"\D", "", collective.dtype) or 8)
        compiled[collective.kind, frozenset(collective.axes)] += collective.count * size
    return planned, compiled


def bytes_sent(report, *kinds):
    return sum(c.bytes * c.count for c in report.collectives if c.kind in kinds)
