"""Faults that are planted in a pass are named with that pass; and the dump shows the program after each."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import meshloom as ml
from meshloom._compiler import driver
from meshloom._compiler.verify import VerificationError
from meshloom._graph.factors import Kind
from meshloom._graph.graph import Value, substitute
from meshloom._graph.placement import Placement


def step(w, x):
    loss, gradient = jax.value_and_grad(lambda w: jnp.sin(jnp.cumsum(x @ w, 1)).sum())(w)
    return w - gradient, loss


def run():
    return ml.Loop(step, np.ones((64, 128), np.float32), mesh=ml.Mesh("data:2")).step(np.ones((4, 64), np.float32))


def first(module, name):
    return next(node for node in module.graph.nodes if node.name == name)


def without(name):
    def plant(module):
        node = first(module, name)
        module.graph.nodes.remove(node)
        substitute(module.graph, {node.outputs[0]: node.inputs[0]})

    return plant


def misplace(module):
    first(module, "sin").outputs[0].placement = Placement(((), ("data",)))


def split_what_must_be_whole(module):
    node = first(module, "dot_general")
    factor = module.found.factors[node].results[0][1][0]
    module.found.splits[node], factor.kind = module.found.split(node, {factor: ("data",)}), Kind.WHOLE


def carry_through_a_sine(module):
    node = first(module, "sin")
    module.found.instances[node] = [module.found.split(node, {}, {0: frozenset(["data"])})]


def use_early(module):
    module.graph.nodes.insert(0, module.graph.nodes.pop(module.graph.nodes.index(first(module, "sin"))))


def retype(module):
    module.graph.inputs[1] = first(module, "dot_general").inputs[0] = Value((4, 63), np.dtype(np.float32))


@pytest.mark.parametrize(
    ("name", "plant", "problem"),
    [
        ("buckets", without("move.all_reduce"), "results: result 1 is a partial sum over data, never reduced"),
        ("running-sums", without("move.reduce_scatter"), r"sub\(.*operand 1 is a partial sum over data, never reduced"),
        ("lower", without("move.all_gather"), r"dot_general.*operand 1 is \(data, -\), where it must be whole"),
        ("lower", misplace, r"sin\(.*test_verifier.py.*result 0 is \(-, data\), where it must be \(data, -\)"),
        ("place", split_what_must_be_whole, "split in a way that its rule does not allow"),
        ("demands", carry_through_a_sine, "takes a partial sum over data, and is not linear"),
        ("swap-products", use_early, r"sin\(.*operand 0 is used before its definition"),
        ("labels", use_early, "used before its definition"),
        ("clamp-starts", retype, "dot_general.*does not take these operands"),
    ],
)
def test_a_planted_fault_is_named_with_its_pass(name, plant, problem, monkeypatch):
    def faulty(each):
        return each._replace(run=lambda module: (each.run(module), plant(module))) if each.name == name else each

    monkeypatch.setattr(driver, "PASSES", list(map(faulty, driver.PASSES)))
    with pytest.raises(VerificationError, match=f"After the pass '{name}'.*{problem}"):
        run()


def test_the_dump_has_a_file_for_each_pass_with_each_program(tmp_path, monkeypatch):
    monkeypatch.setenv("MESHLOOM_DUMP", str(tmp_path / "dump"))
    assert run() == run()
    files = sorted((tmp_path / "dump").iterdir())
    assert [file.name for file in files] == [f"{i:02}-{each.name}.txt" for i, each in enumerate(driver.PASSES)]
    read, last = files[0].read_text(), files[-1].read_text()
    assert read.count("# Program") == 2 and "%2: f32[4,128] = dot_general(%1, %0)" in read and "move" not in read
    assert "f32[32,128] (data, -) = move.reduce_scatter" in last and "gradient over data as float32" in last


def test_a_dump_that_cannot_be_written_says_so(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("MESHLOOM_DUMP", str(tmp_path / "file"))
    with pytest.raises(ValueError, match="MESHLOOM_DUMP must name a folder"):
        run()
