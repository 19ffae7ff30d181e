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
