from xml.etree import ElementTree

import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from pictures import bar_widths

import meshloom as ml
from meshloom._base.repeats import fold_paths

NAME = '<img src="x">\x1b[2J&$a$'


def report():
    def step(state, x):
        def loss(layers):
            return sum((x @ w).sum() ** 2 for w in layers)

        return state | {
            "layers": jax.tree.map(jax.numpy.subtract, state["layers"], jax.grad(loss)(state["layers"]))
        }, None

    state = {"layers": [np.zeros((64, 128), np.float32)] * 12, NAME: np.zeros((256, 128), np.float32)}
    return ml.Loop(step, state, mesh=ml.Mesh("data:2")).explain(np.ones((4, 64), np.float32))


def test_a_page_folds_layers_draws_them_to_scale_and_keeps_names_as_text():
    found = report()
    page = ElementTree.fromstring(found._repr_html_())
    rows = [[cell.text for cell in row] for row in page.find("table").iter("tr")]
    assert [row[0] for row in rows] == ["leaf", NAME.replace("\x1b", "\\x1b"), "layers/0..11"]
    assert rows[2][1:4] == ["12 x float32[64, 128]", "(data, -)", "192.0 KiB"]
    assert not page.findall(".//{*}img") and "\x1b" not in str(found) and "layers/0..11" in str(found)
    layers, other, _ = bar_widths(page, "sharded")
    assert abs(layers / other - 3) < 0.02
    assert "all-gather along data" in "".join(page.find("{*}svg").itertext()) and len(found.leaves) == 13


@given(st.lists(st.tuples(st.sampled_from("ab"), st.integers(0, 4), st.integers(0, 3)), unique=True, max_size=40))
def test_a_folded_path_stands_for_exactly_its_members(keys):
    paths = [f"{name}_{layer}/experts/{expert}" for name, layer, expert in keys]

    def numbers(text):
        first, _, last = text.partition("..")
        return range(int(first), int(last or first) + 1)

    rows = fold_paths(paths, [None] * len(paths))
    assert sorted(member for _, members in rows for member in members) == list(range(len(paths)))
    for path, members in rows:
        layers, _, experts = path[2:].split("/")
        meant = {f"{path[0]}_{layer}/experts/{expert}" for layer in numbers(layers) for expert in numbers(experts)}
        assert meant == {paths[member] for member in members}


def test_layers_that_differ_keep_their_own_rows():
    rows = fold_paths([f"h/{i}/w" for i in range(5)], ["odd", *["usual"] * 4])
    assert rows == [("h/0/w", [0]), ("h/1..4/w", [1, 2, 3, 4])]


def test_two_layers_fold_and_gradients_are_put_down_to_the_weights_and_not_their_average():
    def step(state, x):
        loss = lambda blocks: jax.numpy.sin(x @ blocks[0] @ blocks[1]).sum()  # noqa: E731
        moments = jax.tree.map(jax.numpy.add, state["mu"], jax.grad(loss)(state["model_blocks"]))
        new = jax.tree.map(jax.numpy.subtract, state["model_blocks"], moments)
        return {"model_blocks": new, "mu": moments, "ema": jax.tree.map(jax.numpy.add, state["ema"], new)}, None

    state = dict.fromkeys(["model_blocks", "mu", "ema"], [np.zeros((128, 128), np.float32)] * 2)
    found = ml.Loop(step, state, mesh=ml.Mesh("data:2")).explain(np.ones((4, 128), np.float32))
    causes = {cause for each in found.collectives for cause in each.cause.split(", ")}
    assert causes == {"model_blocks/0", "model_blocks/1"} and "ema/0..1" in str(found)


def test_environments_that_a_layout_splits_are_not_said_to_lack_a_batch():
    def step(state):
        return state | {"envs": jax.numpy.sin(state["envs"] @ state["w"])}, None

    state = {"envs": np.ones((4096, 8), np.float32), "w": np.ones((8, 8), np.float32)}
    split = ml.Loop(step, state, mesh=ml.Mesh("data:4"), layouts={"envs": ("data",)})
    whole = ml.Loop(step, state, mesh=ml.Mesh("data:4"), update="replicated")
    split.step(), whole.step()
    assert not split.explain().notes and "Nothing in the step has a batch dimension" in whole.explain().notes[0]
