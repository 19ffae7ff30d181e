"""Batches whose leaves differ in their rows, streams of many shapes, and long runs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jobs import draw
from oracle import assert_equal_to_one_device

import meshloom as ml
from meshloom._loop import programs


def graph_step(w, graphs):
    def loss(w):
        messages = graphs["nodes"][graphs["senders"]] @ w
        return (jax.ops.segment_sum(messages, graphs["receivers"], len(graphs["nodes"])) ** 2).mean()

    return w - jax.grad(loss)(w), loss(w)


@pytest.mark.parametrize(("mesh", "edges"), [("data:4", 90), ("data:3", 2), ("data:2", 0)])
def test_a_graph_has_more_or_fewer_edges_than_nodes(mesh, edges):
    senders, receivers = np.random.default_rng(0).integers(0, 37, (2, edges))
    batches = [{"nodes": draw(i, 37, 8), "senders": senders, "receivers": receivers} for i in range(2)]
    assert_equal_to_one_device(graph_step, draw(3, 8, 8), batches, mesh)
    loop = ml.Loop(graph_step, draw(3, 8, 8), mesh=ml.Mesh(mesh))
    fed = loop.run(ml.Infeed(batches, mesh=loop.mesh))
    np.testing.assert_allclose(fed[0], graph_step(draw(3, 8, 8), batches[0])[1], rtol=1e-5)


def test_only_some_programs_are_kept_and_a_warning_says_to_pad(monkeypatch):
    monkeypatch.setattr(programs, "_SHAPES_KEPT", 4)
    monkeypatch.setattr(programs, "_MANY_SHAPES", 2)
    traced = []
    loop = ml.Loop(lambda total, x: (traced.append(len(x)) or total + x.sum(), None), np.float32(0))
    with pytest.warns(UserWarning, match=r"float32\[3\]. Pad the batches") as caught:
        for rows in (1, 2, 3, 4, 1, 5, 1, 2):
            loop.step(np.ones(rows, np.float32))
    assert traced == [1, 2, 3, 4, 5, 2] and loop.state == 19 and [each.filename for each in caught] == [__file__]


def test_a_callback_reads_all_the_metrics_without_copying_them():
    loop, seen = ml.Loop(lambda n: (n + 1, {"n": n, "pair": jnp.stack([n, -n])}), 0), []
    final = loop.run(None, steps=100, every=1, callback=lambda rows: seen.append(loop.metrics))
    assert all(
        rows["n"].tolist() == list(range(i + 1)) == (-rows["pair"][:, 1]).tolist() for i, rows in enumerate(seen)
    )
    assert len({rows["n"].ctypes.data for rows in seen}) <= 7 and not seen[0]["n"].flags.writeable
    assert final["n"].flags.writeable and loop.metrics["n"].flags.writeable
