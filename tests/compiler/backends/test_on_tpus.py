"""What the compiler does for TPUs. Programs are compiled and not run, so the scatter's values are checked on CPU."""

from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jobs import deep_job, draw
from oracle import assert_trees_close

import meshloom as ml
from meshloom._compiler.axes import MeshAxes
from meshloom._compiler.backends import tpu
from meshloom._compiler.place.reshard import Move
from meshloom._planner.targets.find import find_target
from meshloom.models._llama import experts


@settings(max_examples=10)
@given(st.permutations(range(8)), st.sampled_from([(2, 4, 1), (2, 2, 2)]), st.permutations(["a", "b"]), st.booleans())
def test_a_scatter_along_each_side_ends_in_the_order_of_the_mesh(order, box, axes, joined):
    mesh, axes = ml.Mesh("a:2,b:4"), tuple(axes)
    sites = dict(zip(mesh.devices.flat, np.stack(np.unravel_index(order, box), -1), strict=True))
    group = tpu.BACKEND.group(MeshAxes.of(mesh.jax_mesh, axes), axes)
    move = Move("reduce_scatter", axes, 8, (3, 15), (3, 2), dim=1, wire=np.float32)
    transfer = partial(group.send, (move,) * (1 + joined))
    scatter = jax.shard_map(
        lambda x: transfer(*[x[0]] * (1 + joined))[-1],
        mesh=mesh.jax_mesh,
        in_specs=jax.P(("a", "b")),
        out_specs=jax.P(None, axes),
        check_vma=False,
    )
    terms = draw(0, 8, 3, 15)
    with mock.patch.object(tpu, "site_of", sites.get):
        assert sorted(group.grid().shape) == sorted(side for side in box if side > 1)
        np.testing.assert_allclose(jax.jit(scatter)(terms)[:, :15], terms.sum(0), atol=1e-5)


@pytest.mark.slow
def test_the_experts_kernel_in_interpret_mode():
    def with_gradients(multiply, rows, weights):
        # The last rows are in no group, as those of another device's experts are.
        used = lambda rows, weights: multiply(rows, weights, sizes=np.int32([70, 0, 130]))[:200]  # noqa: E731
        out, pull_back = jax.vjp(used, rows, weights)
        of_rows, of_weights = pull_back(jnp.sin(out))
        return [x.astype(np.float32) for x in (out, of_rows[:200], of_weights)]

    operands = draw(0, 256, 128).astype(jnp.bfloat16), draw(1, 3, 256, 128, scale=0.1).astype(jnp.bfloat16)
    found = jax.jit(partial(with_gradients, partial(experts._by_kernel, interpret=True)))(*operands)
    by_group = lambda rows, weights, sizes: jax.lax.ragged_dot(rows, weights.mT, sizes)  # noqa: E731
    expected = jax.jit(partial(with_gradients, by_group))(*operands)
    assert_trees_close(found, expected, rtol=0.02, atol=0.1)


def compiled_for(target, mesh, step, state, batch, **options):
    pytest.importorskip("libtpu")
    return ml.Loop(step, state, mesh=ml.Mesh(mesh, devices=find_target(target).devices), **options).explain(batch)


@pytest.mark.tpu_compiler
def test_gradients_stay_reduce_scatters_on_sixteen_chips():
    def step(w, x):
        return w - jax.grad(lambda w: jnp.square((x @ w.astype(x.dtype)).astype(np.float32)).sum())(w), None

    batch = jax.ShapeDtypeStruct((128, 1600), jnp.bfloat16)
    report = compiled_for("v5e:4x4", "data:16", step, lambda: jnp.zeros((1600, 1024)), batch)
    reductions = {(c.kind, c.dtype, c.devices) for c in report.collectives if "reduce" in c.kind}
    assert reductions == {("reduce-scatter", "bf16", 4), ("reduce-scatter", "f32", 4)}
    all_reduce = 2 * 1600 * 1024 * 2
    assert sum(c.sent_bytes for c in report.collectives if c.kind != "all-gather") < 0.75 * all_reduce


@pytest.mark.tpu_compiler
@pytest.mark.slow
@pytest.mark.parametrize(("tokens", "kernels"), [(256, True), (200, False)])
def test_attention_takes_the_kernel_of_the_target_round_a_ring(tokens, kernels):
    def step(gain, x):
        return gain - jax.grad(lambda gain: ml.attention(x * gain, x[:, :, :1], x[:, :, 1:]).sum())(gain), None

    batch = jax.ShapeDtypeStruct((2, tokens, 2, 64), jnp.bfloat16)
    options = {"batch_layouts": {"*": ("data", "seq")}}
    report = compiled_for("v5e:2x2", "data:2,seq:2", step, lambda: jnp.ones(64, jnp.bfloat16), batch, **options)
    assert ("splash_mha_dq" in report.compiled.as_text()) == kernels
    assert any(c.kind == "collective-permute" and c.axes == ("seq",) for c in report.collectives)


@pytest.mark.slow
@pytest.mark.tpu_compiler
def test_sixteen_layers_in_a_python_loop_peak_at_half():
    batch = jax.ShapeDtypeStruct((64, 1024), np.float32)
    sharded, layerwise = (
        compiled_for("v5e:2x4", "data:8", *deep_job(1024, 16, remat=True), batch, update=update).peak_bytes
        for update in ("sharded", "layerwise")
    )
    assert layerwise <= 0.5 * sharded
