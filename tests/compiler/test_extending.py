"""A new primitive takes one declaration, and a new backend one file."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import mlir
from jobs import draw
from oracle import assert_equal_to_one_device

import meshloom as ml
from meshloom._compiler import backends
from meshloom._compiler.strategy import Strategy
from meshloom._graph.rules.pointwise import elementwise
from meshloom._graph.traits import ALL, TRAITS, declare
from meshloom._planner.search.problem import Problem
from meshloom._planner.targets.chips import Chip, Rates

BACKEND = """
from jax import lax

from meshloom._compiler.backends import Backend
from meshloom._compiler.lower.collectives import Group


class ByGathering(Group):
    def total(self, terms):
        return lax.all_gather(terms, self.axes).sum(0)


BACKEND = Backend(("cpu",), group=ByGathering, peak_bytes=lambda memory: 12345)
"""


def test_a_primitive_that_declares_itself_is_split_passes_partial_sums_and_is_priced():
    halve = core.Primitive("halve")
    halve.def_abstract_eval(lambda x: x)
    mlir.register_lowering(halve, mlir.lower_fun(lambda x: x / 2, multiple_results=False))

    def step(w, x):
        return w + halve.bind(halve.bind(x).sum(0)) + jnp.sin(x).sum(0), None

    job = step, np.zeros(3, np.float32), [draw(0, 8, 3)]
    assert "no rule: halve" in assert_equal_to_one_device(*job, "data:4").notes[0]
    with mock.patch.dict(TRAITS):
        declare("halve", elementwise=True, linear=ALL, flops=lambda node: 100 * node.outputs[0].size)(elementwise)
        report = assert_equal_to_one_device(*job, "data:4", update="replicated")
        problem, strategy = (
            Problem(*job[:2], job[2][0], [Strategy(ml.Mesh("data:1"))]),
            Strategy(ml.Mesh("data:4"), update="replicated"),
        )
        cost = problem.price(strategy, Rates(Chip(0, 1.0, np.inf, np.inf, 0.0, ""), {}, 0.0))
    assert not report.notes and [(each.kind, each.bytes) for each in report.collectives] == [("all-reduce", 12)]
    assert cost.seconds == 100 * (2 * 3 + 3)


def test_a_backend_in_a_file_of_its_own_gives_the_collectives_and_the_figures(tmp_path, monkeypatch):
    (tmp_path / "new_chip.py").write_text(BACKEND)
    monkeypatch.setattr(backends, "__path__", [str(tmp_path), *backends.__path__])
    monkeypatch.setattr(backends, "_named", backends._named.__wrapped__)
    step = lambda w, x: (w - jax.grad(lambda w: jnp.sin(x @ w).sum())(w), None)  # noqa: E731
    report = assert_equal_to_one_device(step, draw(0, 3, 3), [draw(1, 8, 3)], "data:4", update="replicated")
    assert [each.kind for each in report.collectives] == ["all-gather"] and report.peak_bytes == 12345
