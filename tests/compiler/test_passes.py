"""Each pass by itself: a few operations before it, and after."""

import re
from functools import reduce
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from passes import around, batch, module_of, names, state, with_the_passes_of_gpus

import meshloom as ml
from meshloom._compiler.backends import workarounds
from meshloom._compiler.driver import PASSES
from meshloom.models._llama.experts import mixture

BF16, STAGED = jnp.bfloat16, {"mesh": "data:1,stage:2"}
TABLE, IDS = state(2**14, 8), batch(8, dtype=np.int32)


def layers(stack, x):
    return lax.scan(lambda x, w: (jnp.sin(x @ w), None), x, stack)[0]


def sgd(loss):
    return lambda w, x: w - jax.grad(loss)(w, x)


def rows(table, ids):
    return table.at[ids].get(mode="clip", wrap_negative_indices=False)


def test_read():
    module = module_of(lambda x: [jax.jit(jnp.sin)(x), jnp.cos(x)][0] + np.ones((2**18, 2), "f"), batch(2**18, 2))
    assert names(around("read", module)[1]) == ["sin", "add"] and "closes over" in module.notes[0]


def test_unchanged():
    module = module_of(lambda w: w + jnp.zeros_like(w), state(4))
    assert around("unchanged", module) == (["broadcast_in_dim f32[4]", "add f32[4]"], [])
    assert module.unchanged == {0}


def test_callbacks():
    def fail(x):
        raise KeyError

    module = module_of(lambda x: jax.pure_callback(fail, x, x), batch(4))
    around("callbacks", module)
    np.testing.assert_array_equal(module.graph.nodes[0].params["callback"](np.ones(4)), np.zeros((1, 4)))
    with pytest.raises(KeyError):
        module.errors.release(module.axes.mesh)


def test_recompute():
    step = sgd(lambda stack, x: layers(stack, x).sum())
    before, after = around("recompute", module_of(step, state(3, 4, 4, on=()), batch(2, 4), recompute="all"))
    assert [names(lines).count("dot_general") for lines in (before, after)] == [3, 4]
    assert before[0].count("f32[3,2,4]") == 2 and after[0].count("f32[3,2,4]") == 1


def test_look_up_first():
    before, after = around("look-up-first", module_of(lambda t, i: (t, rows(t.astype(BF16), i)), TABLE, IDS))
    assert before[::2] == ["convert_element_type bf16[16384,8]", "gather bf16[8,8]"]
    assert after[1:] == ["gather f32[8,8]", "convert_element_type bf16[8,8]"]


def test_update_rows():
    before, after = around("update-rows", module_of(sgd(lambda t, i: rows(t, i).sum()), TABLE, IDS))
    assert [line.split()[0] for line in before if "16384" in line] == ["broadcast_in_dim", "scatter-add", "sub"]
    assert [line for line in after if "16384" in line] == ["write_rows f32[16384,8]"]


def test_clamp_starts():
    step = lambda x, i: lax.dynamic_slice(x, [i], [2], allow_negative_indices=False)  # noqa: E731
    before, after = around("clamp-starts", module_of(step, batch(8), batch(dtype=np.int32, on=())))
    assert (before, after) == (["dynamic_slice f32[2]"], ["clamp i32[]", "dynamic_slice f32[2]"])


def test_swap_products():
    before, after = around("swap-products", module_of(lambda x, y: (x @ y).T, batch(2, 3), batch(3, 4)))
    assert (before, after) == (["dot_general f32[2,4]", "transpose f32[4,2]"], ["dot_general f32[4,2]"])


def test_hoist_reshapes():
    step = lambda x: lax.scan(lambda y, _: (y * x.reshape(2, 2), None), np.ones((2, 2), "f"), length=3)[0]  # noqa: E731
    before, after = around("hoist-reshapes", module_of(step, batch(4)))
    assert (names(before), names(after)) == (["scan", "reshape", "mul"], ["reshape", "scan", "mul"])


def test_place():
    module = module_of(lambda w, x: (w, x @ w), state(4, 6, on=(None, "model")), batch(2, 4), mesh="data:2,model:2")
    assert around("place", module) == (["dot_general f32[2,6]"], ["dot_general f32[2,6] (data, model)"])


def test_whole_matrices():
    def step(v, w, x):
        return [old - g @ g.T @ g for old, g in ((v, x.T @ x), (w, x.T @ jnp.sin(x)))]

    before, after = around("whole-matrices", module_of(step, state(4, 4), state(4, 4), batch(8, 4)))
    inside = names(after)[names(after).index("enter_manual") : names(after).index("leave_manual")]
    assert names(before).count("dot_general") == 6 and inside.count("dot_general") == 4 and "cond" in inside


def test_two_steps():
    before, after = around("two-steps", module_of(lambda x: x[1:, :2], batch(8, 6)))
    assert (before, after) == (["slice f32[7,2] (data, -)"], ["slice f32[8,2]", "slice f32[7,2]"])


@pytest.mark.parametrize(("name", "placed"), [("tidy", ""), ("place-again", " (data, -)")])
def test_tidy_and_place_again(name, placed):
    step = lambda w, x: (w, x @ w.astype(BF16) @ w.astype(BF16))  # noqa: E731
    _, after = around(name, module_of(step, state(4, 4), batch(2, 4, dtype=BF16)))
    assert after == [f"convert_element_type bf16[4,4]{placed}", *[f"dot_general bf16[2,4]{placed}"] * 2]


def test_stages():
    module = module_of(lambda w, x: (w, layers(w, x)), state(4, 3, 3, on=("stage",)), batch(2, 3), **STAGED)
    before, after = around("stages", module)
    assert names(after) == ["fence", *names(before)] and module.graph.nodes[1].stages == ("stage",)


def test_a_convolution_in_a_loop_has_the_order_of_xlas_quick_kernel():
    def step(state):
        loss = lambda x, w: (lax.conv(x, w, (2, 1), "SAME") ** 2).sum()  # noqa: E731
        return jax.tree.map(jnp.subtract, state, jax.grad(loss, (0, 1))(*state)), ()

    loop = ml.Loop(step, (np.ones((2, 3, 5, 6), "f"), np.ones((4, 3, 3, 2), "f")), mesh=ml.Mesh("data:1"))
    loop.run(None, steps=1)
    text = loop.explain().compiled.as_text()
    assert text.count("dim_labels=") == text.count("dim_labels=b01f_01io->b01f") == 3 and " while(" in text


def test_as_matrices():
    module = module_of(lambda x, y: jnp.einsum("btd,bte->de", x, y), batch(2, 3, 4), batch(2, 3, 5))
    around("as-matrices", module)
    traced = jax.make_jaxpr(lambda *xs: module.graph.nodes[0].run(*xs))(
        np.ones((2, 3, 4), "f"), np.ones((2, 3, 5), "f")
    )
    (product,) = (eqn for eqn in traced.eqns if eqn.primitive.name == "dot_general")
    assert [x.aval.shape for x in product.invars] == [(6, 4), (6, 5)]


@pytest.mark.parametrize(
    ("flags", "rows", "factors"),
    [
        ({"avx2"}, 72, [(72, 128), (128, 80)]),
        ({"avx2"}, 256, [(80, 128), (128, 256)]),
        ({"avx2", "avx512f"}, 72, [(128, 72), (128, 80)]),
    ],
)
def test_a_gradients_factor_is_transposed_where_the_processor_gains(flags, rows, factors, monkeypatch):
    monkeypatch.setattr(workarounds, "common_flags", lambda: flags)
    x, y = (np.random.default_rng(n).standard_normal((128, n), "f") for n in (rows, 80))
    module = module_of(lambda x, y: jnp.einsum("td,te->de", x, y), batch(*x.shape), batch(*y.shape))
    around("as-matrices", module)
    traced = jax.jit(lambda *xs: module.graph.nodes[0].run(*xs)[0]).trace(x, y)
    (product,) = (eqn for eqn in traced.jaxpr.eqns if eqn.primitive.name == "dot_general")
    assert [x.aval.shape for x in product.invars] == factors
    np.testing.assert_allclose(traced.lower().compile()(x, y), x.T @ y, atol=1e-4)


def test_partial_sums():
    before, after = around("partial-sums", module_of(lambda x: jnp.sin(x.sum(0) + (x * x).sum(0)), batch(4, 3)))
    assert before[-2:] == ["add f32[3]", "sin f32[3]"] and after[-2:] == ["add f32[3] sum over data", "sin f32[3]"]


def test_add_in_shards():
    step = lambda t, i: 0.9 * t - jax.grad(lambda t: jnp.sin(rows(t, i)).sum())(t)  # noqa: E731
    before, after = around("add-in-shards", module_of(step, TABLE, IDS))
    assert "scatter-add f32[16384,8] sum over data" in before and "scatter-add f32[16384,8] (data, -)" in after


def test_experts():
    def step(up, down, x, sizes):
        return up, down, lax.ragged_dot(jnp.sin(lax.ragged_dot(x, up, sizes)), down, sizes)

    experts, sizes = state(2, 4, 4, on=("expert",)), batch(2, dtype=np.int32, on=())
    before, after = around("experts", module_of(step, experts, experts, batch(6, 4), sizes, mesh="data:1,expert:2"))
    assert before[1] == "sin f32[6,4]" and after[1] == "sin f32[6,4] sum over expert"


def test_demands():
    module = module_of(lambda x: x * lax.iota(np.float32, 8), batch(8))
    assert around("demands", module)[1][0] == "iota f32[8]"
    assert [str(split.results[0]) for split in module.found.instances[module.graph.nodes[0]]] == ["(data)"]


def test_look_up_in_shards():
    module = module_of(lambda t, i: (t, rows(t, i)), TABLE, IDS)
    around("look-up-in-shards", module)
    assert [str(where) for where in module.found.needed[module.graph.inputs[0]]] == ["(data, -)"]


def test_lower():
    module = module_of(lambda w, x: x.T @ (x @ w), state(4, 4), batch(6, 4))
    assert around("lower", module)[1] == [
        "transpose f32[4,3] (-, data)",
        "move.all_gather f32[4,4]",
        "dot_general f32[3,4] (data, -)",
        "dot_general f32[4,4] sum over data",
        "move.reduce_scatter f32[2,4] (data, -)",
    ]
    assert [move.role for node in module.graph.nodes for move in node.moves] == ["weight", "gradient"]


def test_a_move_says_its_role_and_its_type_on_the_wire():
    module = module_of(lambda x: (jnp.sort(x, 0), lax.reduce_sum(x, (0,))), batch(6, dtype=np.int8))
    around("lower", module)
    moves = [(move.kind, move.role, move.wire) for node in module.graph.nodes for move in node.moves]
    assert moves == [("all_gather", "activation", np.int8), ("all_reduce", "partial sum", np.int32)]


def test_notes():
    module = module_of(jnp.cumsum, batch(2**18))
    around("notes", module)
    assert "gathered whole on every device, since cumsum needs it so" in module.notes[0]


def test_layerwise():
    def step(*arrays):
        *weights, x = arrays
        return jax.grad(lambda weights: jnp.sin(reduce(jnp.matmul, weights, x)).sum())(weights)

    before, after = around("layerwise", module_of(step, *[state(4, 4)] * 6, batch(2, 4), update="layerwise"))
    assert names(before).count("move.all_gather") == 6 < names(after).count("move.all_gather")
    assert "layer_barrier" in names(after)


def test_separate_reads():
    module = module_of(lambda x: lax.dynamic_update_slice(x, x[:, :2], (0, 1)), batch(2, 4))
    before, after = around("separate-reads", module)
    assert names(before) == ["slice", "dynamic_update_slice"] and names(after)[1] == "written_out"


def test_pipeline():
    step = lambda w, x: (w, lax.map(lambda x: layers(w, x), x))  # noqa: E731
    module = module_of(step, state(4, 3, 3, on=("stage",)), batch(3, 2, 3, on=()), **STAGED)
    before, after = around("pipeline", module)
    assert "move.exchange" not in names(before) and "move.exchange f32[2,3]" in after and module.bubble == 1 / 4


def test_running_sums():
    step = lambda w, x: ml.accumulate(lambda w, x: layers(w, x).mean(), w, x, microbatches=2)[1]  # noqa: E731
    before, after = around("running-sums", module_of(step, state(3, 4, 4, on=()), batch(4, 4), mesh="data:1"))
    assert "add f32[3,4,4]" in before and "add f32[3,4,4]" not in after and "add f32[1,4,4]" in after


def test_write_after_reads():
    step = lambda t, i: (sgd(lambda t, i: rows(t, i).sum())(t, i), rows(t, i).sum())  # noqa: E731
    before, after = (names(x) for x in around("write-after-reads", module_of(step, TABLE, IDS, mesh="data:1")))
    assert before.index("gather") < before.index("write_rows") and after[-2:] == ["after_reads", "write_rows"]


def test_buckets():
    before, after = around("buckets", module_of(lambda x: (x.sum(0), (x * x).sum()), batch(4, 3)))
    assert [x for x in before if "move" in x] == ["move.all_reduce f32[3]", "move.all_reduce f32[]"]
    assert [x for x in after if "move" in x] == ["move.all_reduce f32[3], f32[]"]


@with_the_passes_of_gpus()
def test_dispatch():
    def mix(w, x):
        experts = {"w1": {"weight": w}, "w2": {"weight": w.mT}, "w3": {"weight": w}}
        return w, mixture({"gate": {"weight": jnp.eye(2, 4)}, "experts": experts}, x, 1)[0]

    tokens = batch(2, 3, 4, on=(("data", "expert"),))
    module = module_of(mix, state(2, 4, 4, on=("expert",)), tokens, mesh="data:1,expert:2")
    assert "move.all_gather f32[2,3,4]" in around("dispatch", module)[0]
    assert [each.causes for each in module.collectives] == [("the tokens of a mixture",)]


@with_the_passes_of_gpus()
def test_overlap():
    sides = state(4, 6, on=("model",)), batch(8, 4, on=(None, "model"))
    module = module_of(lambda w, x: (w, x @ w), *sides, mesh="data:1,model:2")
    assert names(around("overlap", module)[1]).count("dot_general") == 1
    text = str(jax.make_jaxpr(module)(np.ones((4, 6), "f"), np.ones((8, 4), "f")))
    assert text.count("dot_general") == text.count("psum") == 8


def test_as_bits():
    module = module_of(lambda w, x: (w, layers(w, x)), state(2, 3, 3, dtype=BF16, on=()), batch(2, 3, dtype=BF16))
    around("as-bits", module)
    assert "u16[2,3,3]" in str(jax.make_jaxpr(module)(np.ones((2, 3, 3), BF16), np.ones((2, 3), BF16)))


def test_labels():
    module = module_of(lambda w, x: (w, x @ w), state(4, 4), batch(2, 4))
    around("labels", module)
    assert [node.label for node in module.graph.nodes] == ["meshloom_collective_0", None]
    assert [(each.kind, each.causes) for each in module.collectives] == [("all_gather", ("leaf0",))]


def test_every_pass_has_a_test_and_its_row_in_the_manual():
    assert all(f'"{each.name}"' in Path(__file__).read_text("utf-8") for each in PASSES)
    page = (Path(__file__).parents[2] / "docs" / "compiler.md").read_text("utf-8")
    rows = [(f"{number:02}-{each.name}", each.run.__doc__.splitlines()[0]) for number, each in enumerate(PASSES)]
    assert re.findall(r"^\| `(\d\d-[\w-]+)` \| (.*) \|$", page, re.M) == rows
