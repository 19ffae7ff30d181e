import json
import sys
from pathlib import Path
from unittest.mock import Mock

import jax
import pytest
from commands import run_main

import meshloom as ml
from meshloom._cli import plan
from meshloom._cli.named_job import named_job

SCRIPT = """
import jax, jax.numpy as jnp

def step(w, x):
    return w - jax.grad(lambda w: jnp.tanh(x @ w).mean())(w), None

def make_job():
    print("a script may talk")
    return step, lambda: jnp.zeros((64, 8)), jax.ShapeDtypeStruct((8, 64), "float32")

def as_dict():
    return dict(zip(("step", "state", "batch"), make_job()), layouts={"*": (None, "model")})

def too_short():
    return step, None

if __name__ == "__main__":
    raise SystemExit("only when run")
"""


@pytest.fixture
def command(monkeypatch, capsys, tmp_path, links):
    (tmp_path / "job.py").write_text(SCRIPT)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(plan, "cache_compilations", Mock())
    monkeypatch.setattr(sys, "path", list(sys.path))
    return lambda arguments: run_main(monkeypatch, capsys, "plan", *arguments.split())


def test_json_is_alone_on_stdout_and_is_the_saved_plan(command):
    status, out, err = command("job.py:make_job --json --out plan.json --picture plan.svg")
    assert status == 0 and "Compiling data:8" in err
    first = json.loads(out)["candidates"][0]
    assert (first["mesh"], first["fits"]) == ({"data": 8}, True)
    assert Path("plan.svg").read_text() == ml.Plan.load("plan.json").to_svg()
    assert first["peak_bytes"] == ml.Plan.load("plan.json").best.peak_bytes > 0


def test_the_table_says_by_how_much_nothing_fits(command):
    status, out, _ = command("job.py:as_dict --mesh data:4,model:2 --update sharded --memory 1e-7")
    assert status == 0
    assert all(text in out for text in ("1  data:4,model:2  sharded", "no, by", "Nothing fits", "float32[64, 8]"))


@pytest.mark.parametrize(("target", "cached"), [("local", True), ("v5e:2x2", False)])
def test_only_local_programs_are_cached(command, target, cached):
    command(f"job.py:absent --target {target}")
    assert plan.cache_compilations.called == cached


@pytest.mark.slow
def test_gpt2_is_the_124m_size(command):
    _, out, _ = command("--model gpt2 --batch 1 --context 8 --mesh data:1 --json")
    # The weights, two moments and a count.
    assert json.loads(out)["candidates"][0]["state_bytes"] == 3 * 4 * 124_439_808 + 4


@pytest.mark.parametrize(
    ("name", "billions"), [("llama-2-7b", 6.74), ("llama-3-8b", 8.03), ("llama-3-70b", 70.55), ("mixtral-8x7b", 46.7)]
)
def test_the_llamas_have_their_published_sizes(name, billions):
    job = named_job(name, "local")
    weights = jax.tree.leaves(jax.eval_shape(job["state"])["params"])
    assert sum(leaf.size for leaf in weights) / 1e9 == pytest.approx(billions, abs=0.01)
    assert job["batch"].shape == (64, 4097)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "Give --model"),
        ("job.py", "names no function"),
        ("other.py:make_job", "no script 'other.py'"),
        ("job.py:absent", "defines no function 'absent'"),
        ("job.py:step", "cannot be called with no arguments"),
        ("job.py:make_job --mesh data:16", "--cpu-devices 16"),
        ("job.py:too_short", "must return (step, state, batch)"),
        ("job.py:make_job --batch 4", "are for --model"),
        ("job.py:make_job --out absent/plan.json", "folder that exists"),
        ("job.py:make_job --picture absent/plan.svg", "--picture must name"),
        ("job.py:make_job --recompute some", "recompute is one of"),
        ("--model gpt5", "gpt2-xl"),
        ("--model llama-3-8b --context 9000", "at most 8192"),
        ("--model gpt2 --context 2048", "at most 1024"),
        ("--model gpt2 --target v9:2x2", "v5e:4x4"),
    ],
)
def test_mistakes_get_one_line(command, arguments, message):
    status, out, err = command(arguments)
    assert (status, out) == (1, "")
    assert message in err.splitlines()[-1] and "Traceback" not in err
