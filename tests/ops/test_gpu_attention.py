"""Attention's kernels for GPUs: which one a target gets, that it compiles, and Mosaic's values in its interpreter."""

import re
import subprocess
import sys
from functools import partial
from importlib.util import find_spec

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import meshloom as ml
from meshloom._graph.kernels import _Gpu
from meshloom._ops.attention import choice
from meshloom._ops.attention.band import Band
from meshloom._ops.attention.operands import Operands, Residuals
from meshloom._planner.targets.find import find_target

needs_compiler = pytest.mark.skipif(find_spec("jax_cuda13_plugin") is None, reason="needs the gpu-compiler extra")
needs_mosaic = pytest.mark.skipif(jax.__version_info__ < (0, 12, 1), reason="needs a newer Mosaic")


@pytest.fixture
def without_triton(monkeypatch):
    monkeypatch.setattr(choice, "_has_triton", lambda: False)
    monkeypatch.setattr(choice, "_mosaic_targets", [])


def gradients(x, segments=None):
    return jax.grad(lambda *qkv: ml.attention(*qkv, segments=segments, window=90).sum(), (0, 1, 2))(
        x, *[x[:, :, :2]] * 2
    )


def kernels_in(text):
    return re.findall(r'(?:custom_call @|custom_call_target=")[\w$.]*?(triton|mosaic)', text)


def lowered_kernels(capability, size=64, dtype=jnp.bfloat16, batch=1):
    """With no compiler. The partial is a new function, of which JAX has no lowering cached."""
    mesh = jax.sharding.AbstractMesh((), (), abstract_device=_Gpu("A GPU", 1, "gpu", capability))
    shapes = jax.ShapeDtypeStruct((batch, 150, 4, size), dtype), jax.ShapeDtypeStruct((batch, 150), np.int32)
    with jax.sharding.use_abstract_mesh(mesh):
        return kernels_in(jax.jit(partial(gradients)).trace(*shapes).lower(lowering_platforms=("cuda",)).as_text())


def compiled_kernels(target):
    mesh = ml.Mesh("data:1,seq:2", devices=find_target(f"{target}:2").devices)
    loop = ml.Loop(lambda state, x: (state, gradients(*x)), {}, mesh=mesh, batch_layouts={"*": ("data", "seq")})
    shapes = jax.ShapeDtypeStruct((1, 300, 4, 32), jnp.bfloat16), jax.ShapeDtypeStruct((1, 300), np.int32)
    return set(kernels_in(loop.explain(shapes).compiled.as_text()))


def formula(band, q, k, v, own, other, rest):
    """`rest` is the logarithm of the share that other keys have of each row's softmax, as on a ring."""
    k, v = (jnp.repeat(x, q.shape[2] // k.shape[2], 2) for x in (k, v))
    least, most = band.limits(q.shape[1], k.shape[1])
    behind = np.arange(q.shape[1])[:, None] - np.arange(k.shape[1])
    visible = (least <= behind) & (behind <= most)
    if own is not None:
        visible = visible & (own[:, None, :, None] == other[:, None, None])
    exponentials = jnp.where(visible, jnp.exp(0.2 * jnp.einsum("bqhd,bkhd->bhqk", q, k)), 0)
    sums = exponentials.sum(-1) + np.exp(rest)
    return jnp.einsum("bhqk,bkhd->bqhd", exponentials / jnp.where(sums == 0, 1, sums)[..., None], v), jnp.log(sums)


@needs_mosaic
@pytest.mark.slow
@settings(max_examples=2)
@given(
    capability=st.sampled_from([9.0, 10.0]),
    tokens=st.tuples(st.integers(1, 200), st.integers(1, 200)),
    heads=st.sampled_from([(1, 1), (2, 2), (3, 1), (4, 2)]),
    size=st.sampled_from([16, 32, 64, 128]),
    band=st.builds(Band, st.none() | st.integers(-150, 0), st.none() | st.integers(0, 150)),
    packed=st.booleans(),
    dtype=st.sampled_from([np.float16, jnp.bfloat16]),
)
@example(capability=9.0, tokens=(150, 150), heads=(4, 2), size=64, band=Band(0, None), packed=True, dtype=jnp.bfloat16)
@example(capability=9.0, tokens=(140, 200), heads=(3, 1), size=16, band=Band(None, -130), packed=False, dtype="f2")
@example(capability=10.0, tokens=(75, 200), heads=(2, 1), size=128, band=Band(-125, -20), packed=True, dtype="f2")
def test_mosaic_in_interpret_mode(capability, tokens, heads, size, band, packed, dtype):
    from jax.experimental.pallas import mosaic_gpu

    from meshloom._ops.attention.mosaic import Mosaic

    draw = np.random.default_rng(0)
    q, cotangent = draw.standard_normal((2, 2, tokens[0], heads[0], size)).astype(dtype)
    k, v = draw.standard_normal((2, 2, tokens[1], heads[1], size)).astype(dtype)
    segments = [draw.integers(-1, 2, (2, length), np.int32) if packed else None for length in tokens]

    @jax.jit
    def expected(q, k, v, cotangent):
        out, pull_back, total = jax.vjp(lambda *qkv: formula(band, *qkv, *segments, 1.0), q, k, v, has_aux=True)
        return (*formula(band, q, k, v, *segments, -np.inf), *pull_back(cotangent)), (out.astype(dtype), total)

    @jax.jit
    def computed(operands, residuals):
        kernels = Mosaic(capability)
        return *kernels.forward(band, 0.2, operands), *kernels.backward(band, 0.2, operands, residuals)

    wanted, kept = expected(*(x.astype(np.float32) for x in (q, k, v, cotangent)))
    interpreting = mosaic_gpu.force_gpu_interpret_mode(mosaic_gpu.InterpretGPUParams(detect_races=True))
    with interpreting, pytest.MonkeyPatch.context() as patch:
        # The interpreter has Hopper's product, but not that of the other generations.
        patch.setattr(mosaic_gpu, "mma", lambda total, a, b: total + jnp.dot(a, b, preferred_element_type=np.float32))
        found = computed(Operands(q, k, v, *segments), Residuals(*kept, cotangent))
    for ours, theirs in zip(found, wanted, strict=True):
        tolerance = 2 * float(jnp.finfo(dtype).eps) * np.abs(np.nan_to_num(theirs, neginf=0)).max()
        np.testing.assert_allclose(np.asarray(ours, np.float32), theirs, rtol=0, atol=tolerance, equal_nan=False)


@needs_mosaic
@pytest.mark.parametrize("capability", ["8.0", "9.0", "10.0"])
def test_each_generation_gets_mosaic(without_triton, capability):
    assert lowered_kernels(capability, size=16) == ["mosaic"] * 3


@needs_mosaic
@pytest.mark.parametrize(
    ("capability", "options"), [("7.5", {}), ("8.9", {"size": 128}), ("9.0", {"size": 24}), ("9.0", {"dtype": "f4"})]
)
def test_what_mosaic_refuses_gets_blocks(without_triton, capability, options):
    assert not lowered_kernels(capability, **options)


@needs_mosaic
def test_a_second_generation_in_one_process_gets_blocks_and_a_warning(without_triton):
    assert lowered_kernels("9.0", size=32)
    with pytest.warns(UserWarning, match="a process of its own"):
        assert not lowered_kernels("10.0", size=32)


@pytest.mark.parametrize(("capability", "batch"), [("7.5", 1), ("9.0", 2**16)])
def test_what_triton_refuses_gets_blocks(capability, batch):
    pytest.importorskip("jax.experimental.pallas.triton")
    assert not lowered_kernels(capability, batch=batch)


@needs_compiler
@pytest.mark.slow
def test_a_ring_compiles_with_the_kernel_of_this_jax():
    assert compiled_kernels("h100") == {"mosaic" if jax.__version_info__ >= (0, 12, 2) else "triton"}


@needs_compiler
def test_in_the_callers_own_shard_map():
    mesh, spec = ml.Mesh("data:2", devices=find_target("h100:2").devices).jax_mesh, jax.P("data")
    x = jax.ShapeDtypeStruct((2, 128, 4, 16), jnp.bfloat16, sharding=jax.NamedSharding(mesh, spec))
    by_hand = jax.jit(jax.shard_map(gradients, mesh=mesh, in_specs=spec, out_specs=spec))
    assert len(kernels_in(by_hand.lower(x).as_text())) == 3


@needs_compiler
@needs_mosaic
@pytest.mark.slow
@pytest.mark.processes
@pytest.mark.parametrize("target", ["a100", "h100", "b200"])
def test_mosaic_compiles_for_each_generation(target):
    done = subprocess.run([sys.executable, __file__, target], capture_output=True, text=True, timeout=300)
    assert done.stdout.split() == ["mosaic"], done.stderr


if __name__ == "__main__":
    choice._has_triton = lambda: False
    print(*compiled_kernels(sys.argv[1]))
