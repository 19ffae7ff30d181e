"""`ml.attention` against the formula with all its scores: on one device, on a mesh, and in each platform's kernel."""

import math
import re
from collections import Counter
from functools import partial
from importlib import import_module

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import assert_trees_close

import meshloom as ml
from meshloom._ops.attention import plain
from meshloom._ops.attention.band import Band
from meshloom._ops.attention.operands import Operands, Residuals


def formula(q, k, v, causal=True, segments=None, window=None, scale=None):
    k, v = (jnp.repeat(x, q.shape[2] // k.shape[2], 2) for x in (k, v))
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * (q.shape[-1] ** -0.5 if scale is None else scale)
    behind = np.arange(k.shape[1] - q.shape[1], k.shape[1])[:, None] - np.arange(k.shape[1])
    visible = ((behind >= 0) | (not causal)) & (abs(behind) < (window or np.inf))
    if segments is not None:
        visible &= segments[:, None, :, None] == segments[:, None, None]
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(jnp.where(visible, scores, -np.inf)), v)


def inputs(batch, tokens, heads, key_heads, size=4, keys=None, packed=False):
    draw = np.random.default_rng(0)
    q, cotangent = draw.standard_normal((2, batch, tokens, heads, size), np.float32)
    k, v = draw.standard_normal((2, batch, keys or tokens, key_heads, size), np.float32)
    segments = np.sort(draw.integers(-1, 2, (batch, tokens), np.int32)) if packed else None
    return {"q": q, "k": k, "v": v, "cotangent": cotangent, "segments": segments}


def with_gradients(attend, x, **options):
    out, pull_back = jax.vjp(partial(attend, segments=x["segments"], **options), x["q"], x["k"], x["v"])
    return out, pull_back(x["cotangent"])


def expected(x, **options):
    return jax.jit(partial(with_gradients, formula, **options))(x)


def on_mesh(mesh, layout, **options):
    step = lambda state, x: (state, with_gradients(ml.attention, x, **options))  # noqa: E731
    layouts = {"segments": layout[:2], "*": layout} if options.pop("packed", False) else {"*": layout}
    return ml.Loop(step, {}, mesh=ml.Mesh(mesh), batch_layouts=layouts)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ({"tokens": 300, "packed": True}, {}),
        ({"tokens": 259}, {"window": 70, "scale": 0.3}),
        ({"tokens": 131, "packed": True}, {"causal": False, "window": 9}),
        ({"tokens": 5, "keys": 133}, {}),
        ({"tokens": 130, "keys": 3}, {"causal": False}),
        ({"tokens": 1}, {"window": 1}),
    ],
)
def test_one_device(shape, options):
    x = inputs(batch=2, heads=4, key_heads=2, **shape)
    assert_trees_close(jax.jit(partial(with_gradients, ml.attention, **options))(x), expected(x, **options))


def test_under_other_transformations():
    x = inputs(2, 6, 2, 1)

    def loss(attend, scale, q):
        mapped = jax.vmap(lambda q: attend(q, x["k"], x["v"], scale=scale), 1)(jnp.stack([q, 2 * q], 1))
        layer = jax.checkpoint(lambda q, _: (attend(q, q, q), None))
        return jnp.sin(jax.lax.scan(layer, mapped.sum(0), length=2)[0]).sum()

    found, wanted = (jax.jit(jax.grad(partial(loss, f), (0, 1)))(0.7, x["q"]) for f in (ml.attention, formula))
    assert_trees_close(found, wanted)
    by_hand = jax.shard_map(
        lambda q: jax.grad(lambda q: ml.attention(q, x["k"][:1], x["v"][:1]).sum())(q),
        mesh=ml.Mesh("data:2").jax_mesh,
        in_specs=jax.P("data"),
        out_specs=jax.P("data"),
    )
    wanted = jax.jit(jax.grad(lambda q: formula(q, x["k"][[0, 0]], x["v"][[0, 0]]).sum()))(x["q"])
    assert_trees_close(jax.jit(by_hand)(x["q"]), wanted)


@pytest.mark.newest
def test_under_the_callers_own_settings():
    x = inputs(2, 4, 2, 2)
    with jax.disable_jit():
        assert_trees_close(ml.attention(x["q"], x["k"], x["v"]), expected(x)[0])
    with jax.set_mesh(jax.make_mesh((2,), ("data",), axis_types=(jax.sharding.AxisType.Explicit,))):
        found = jax.jit(partial(with_gradients, ml.attention))(jax.device_put(x, jax.P("data")))
    assert_trees_close(found, expected(x))

    precise = jax.default_matmul_precision("highest")(ml.attention)
    products = re.findall(r"dot_general.*", jax.jit(partial(with_gradients, precise)).lower(x).as_text())
    assert len(products) == 7 and all("HIGHEST" in line for line in products)


@pytest.mark.newest
def test_bfloat16_is_summed_in_float32():
    x = jax.tree.map(lambda a: a.astype(jnp.bfloat16), inputs(1, 260, 2, 1, size=16))
    found = on_mesh("data:1,seq:2,model:2", ("data", "seq", "model")).step(x)
    assert {leaf.dtype for leaf in jax.tree.leaves(found)} == {np.dtype(jnp.bfloat16)}
    widened = partial(jax.tree.map, lambda a: np.asarray(a, np.float32))
    assert_trees_close(widened(found), expected(widened(x)), rtol=0.02, atol=0.02)


@pytest.mark.slow
@settings(max_examples=6)
@given(
    mesh=st.sampled_from(["data:2,seq:2,model:2", "data:1,seq:4,model:2", "data:1,seq:7,model:1"]),
    tokens=st.sampled_from([3, 8, 13, 28]),
    heads=st.sampled_from([(4, 1), (4, 2), (3, 3), (9, 3)]),
    causal=st.booleans(),
    window=st.sampled_from([None, 2, 6]),
    packed=st.booleans(),
)  # fmt: skip
def test_any_mesh(mesh, tokens, heads, causal, window, packed):
    x = inputs(3, tokens, *heads, packed=packed)
    loop = on_mesh(mesh, ("data", "seq", "model"), causal=causal, window=window, packed=packed)
    assert_trees_close(loop.step(x), expected(x, causal=causal, window=window))


@pytest.mark.parametrize("causal", [False, True])
def test_keys_of_another_length_on_a_mesh(causal):
    x = inputs(2, 5, 2, 2, keys=9)
    assert_trees_close(on_mesh("data:2,seq:3", ("data", "seq"), causal=causal).step(x), expected(x, causal=causal))


@pytest.mark.slow
def test_keys_go_round_a_ring_and_memory_falls_with_the_devices():
    def step(state, x):
        return state, jax.grad(lambda s: ml.attention(x * s, x + s, x - s).sum())(1.0)

    def report(devices):
        loop = ml.Loop(step, {}, mesh=ml.Mesh(f"data:1,seq:{devices}"), batch_layouts={"*": ("data", "seq")})
        return loop.explain(jax.ShapeDtypeStruct((1, 16384, 2, 32), np.float32))

    one, two, eight = map(report, (1, 2, 8))
    assert not re.search(r"16384,16384|8192,8192", one.compiled.as_text() + two.compiled.as_text())
    assert one.peak_bytes < 16 * 16384 * 2 * 32 * 4
    assert eight.peak_bytes < 0.35 * two.peak_bytes
    large = [c for c in eight.collectives if c.bytes > 4]
    assert {(c.kind, c.axes) for c in large} == {("collective-permute", ("seq",))}
    assert all("test_attention.py" in c.cause for c in large)


def test_a_window_shortens_the_ring():
    x = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), inputs(1, 64, 1, 1))

    def passes(window):
        report = on_mesh("data:1,seq:8", ("data", "seq"), window=window).explain(x)
        return sum(c.count for c in report.collectives if c.kind == "collective-permute")

    # Keys and values in both passes, and their gradients, which then go home.
    assert (passes(60), passes(17)) == (7 * 6 + 2, 2 * 6 + 2)


@pytest.mark.parametrize(("devices", "tokens", "packed"), [(2, 8, False), (3, 16, True), (4, 32, False)])
def test_every_device_of_a_causal_ring_scores_as_many_pairs(monkeypatch, devices, tokens, packed):
    pairs, forward = Counter(), plain.forward

    def counting(band, scale, operands):
        size = operands.q.shape[1] * operands.k.shape[1]
        jax.debug.callback(lambda device: pairs.update({int(device): size}), jax.lax.axis_index("seq"))
        return forward(band, scale, operands)

    monkeypatch.setattr(plain, "forward", counting)
    x = inputs(2, tokens, 4, 2, size=6, packed=packed)
    assert_trees_close(on_mesh(f"data:1,seq:{devices}", ("data", "seq"), packed=packed).step(x), expected(x))
    jax.effects_barrier()
    assert pairs == dict.fromkeys(range(devices), math.ceil(tokens / devices) ** 2 * (devices + 1) // 2)


@pytest.mark.newest
@pytest.mark.parametrize(
    ("platform", "band", "packed"),
    [
        ("tpu", Band(0, None), True),
        ("tpu", Band(None, -20), False),
        ("triton", Band(0, None), True),
        ("triton", Band(-40, 20), False),
    ],
)
def test_fused_kernels_in_interpret_mode(platform, band, packed):
    if platform == "triton":
        pytest.importorskip("jax.experimental.pallas.triton")
    kernels = import_module(f"meshloom._ops.attention.{platform}")
    x = inputs(2, 256 if platform == "tpu" else 75, 4, 2, size=64, packed=packed)
    operands = Operands(x["q"], x["k"], x["v"], x["segments"], x["segments"])
    assert kernels.takes(operands) if platform == "tpu" else kernels.takes(9.0, operands)

    @partial(jax.jit, static_argnums=0)
    def run(module, operands, **options):
        options = {} if module is plain else {"interpret": True}
        out, total = module.forward(band, 0.125, operands, **options)
        sees = total > -1e30
        # As on a ring, where other keys have a share of the softmax.
        residuals = Residuals(x["v"].repeat(2, 2), jnp.logaddexp(total, 1.0), x["cotangent"])
        gradients = module.backward(band, 0.125, operands, residuals, **options)
        return jnp.where(sees.swapaxes(1, 2)[..., None], out, 0), jnp.where(sees, total, 0), gradients

    found = run(kernels, operands)
    assert_trees_close(found, run(plain, operands), atol=1e-4)
    if band.least == 0:
        assert_trees_close(found[0], expected(x)[0], atol=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"k": np.ones((2, 6, 3, 4), "f4"), "v": np.ones((2, 6, 3, 4), "f4")}, "heads that divide"),
        ({"v": np.ones((2, 6, 2, 4), "f2")}, "one dtype"),
        ({"q": np.ones((2, 7, 4, 4), "f4")}, "pass causal=False"),
        ({"segments": np.ones((2, 6), "f4")}, "segments must be integers"),
        ({"segments": np.ones(6, "i4")}, r"\[batch, tokens\]"),
        ({"window": 0}, "window"),
    ],
)
def test_bad_input(changes, message):
    x = inputs(2, 6, 4, 2)
    with pytest.raises(ValueError, match=message):
        ml.attention(**{name: x[name] for name in "qkv"} | changes)


@pytest.mark.parametrize("causal", [False, True])
def test_a_ring_equals_one_device_when_a_whole_tiles_scores_are_minus_infinity(causal):
    k = np.ones((1, 6, 1, 1), np.float32)
    k[:, 2:] = -np.inf

    def step(state, batch):
        return state, ml.attention(jnp.ones_like(batch["k"]), batch["k"], batch["v"], causal=causal)

    batch = {"k": k, "v": np.arange(6, dtype=np.float32).reshape(k.shape)}
    found = ml.Loop(step, 0.0, mesh=ml.Mesh("data:1,seq:3"), batch_layouts={"*": ("data", "seq")}).step(batch)
    np.testing.assert_allclose(found.ravel(), [0 if causal else 0.5] + [0.5] * 5, rtol=1e-6)


@pytest.mark.parametrize("last", [-(2**31), 1, 2, 3, 2**31 - 1])
def test_a_rings_padding_joins_no_segment(last):
    def step(state, batch):
        return state, ml.attention(0 * batch["v"], batch["v"], batch["v"], segments=batch["segments"], causal=False)

    batch = {"v": np.arange(7, dtype=np.float32).reshape(1, 7, 1, 1), "segments": np.int32([[0] * 5 + [last] * 2])}
    found = ml.Loop(step, 0.0, mesh=ml.Mesh("data:1,seq:3"), batch_layouts={"*": ("data", "seq")}).step(batch)
    np.testing.assert_allclose(found.ravel(), [2] * 5 + [5.5] * 2, rtol=1e-6)
