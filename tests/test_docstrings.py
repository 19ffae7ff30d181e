"""Every public call has a docstring with its arguments, its result and an example, and the examples run."""

import dataclasses
import inspect
import re
import textwrap
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import meshloom as ml

TOP = {f"meshloom.{name}": getattr(ml, name) for name in ml.__all__ if name != "models"}
TOP |= {f"meshloom.models.{name}": getattr(ml.models, name) for name in ml.models.__all__}


def methods(cls):
    found = inspect.getmembers(cls, lambda x: inspect.isfunction(x) or inspect.ismethod(x))
    return {name: method for name, method in found if not name.startswith("_")}


CALLS = TOP | {f"{owner}.{name}": x for owner, y in TOP.items() if inspect.isclass(y) for name, x in methods(y).items()}


def examples(call):
    return map(textwrap.dedent, re.findall(r"```python\n(.*?)^ *```", inspect.getdoc(call) or "", re.M | re.S))


def test_every_call_is_described():
    missing = []
    for name, call in CALLS.items():
        text, wanted = inspect.getdoc(call) or "", ["Example:"]
        # The arguments of a dataclass are described at its fields.
        if not dataclasses.is_dataclass(call) and call is not ml.CheckpointError:
            signature = inspect.signature(call)
            wanted += [f"{each}:" for each in signature.parameters if each != "self"]
            if not inspect.isclass(call) and signature.return_annotation not in (None, "None"):
                wanted.append("Returns:|Yields:")
        missing += [(name, part) for part in wanted if not re.search(part, text)]
    assert not missing


def test_the_site_has_every_name():
    page = Path(__file__).parents[1] / "docs" / "reference.md"
    assert set(re.findall(r"^::: (\S+)", page.read_text(encoding="utf-8"), re.M)) == TOP.keys()


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
def test_the_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for example in examples(CALLS[name]):
        if "import torch" in example:
            pytest.importorskip("torch")
        exec(example, {"ml": ml, "jax": jax, "jnp": jnp, "np": np, "optax": optax})
