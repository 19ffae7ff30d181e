"""`meshloom doctor` passes where all is well, and names what is not."""

import json
import sys
from pathlib import Path

import jax
import pytest
from jax import lax
from processes import launch, python, run_all

from meshloom._cli.doctoring import kernels, parallelism, speed, visit
from meshloom._ops.attention import plain

# What a GPU image has, with what those need.
BARE = """
import sys

sys.modules.update(dict.fromkeys(
    "matplotlib google.protobuf filelock huggingface_hub tokenizers tensorboardX flax orbax jinja2 psutil".split()
    + ["transformers", "pyarrow"]
))
sys.argv[1:] = ["doctor", "--json"]
from meshloom._cli.main import main

main()
"""
KINDS = {"data parallelism", "tensor parallelism", "sequence parallelism", "expert parallelism", "pipeline parallelism"}


def assert_healthy(report, processes):
    assert report["ok"] and all(check["ok"] for check in report["checks"]), report["checks"]
    assert {check["name"] for check in report["checks"]} >= {"train, save, resume and generate", *KINDS}
    assert {"name": "a step against the CPU's", "reason": "there is no accelerator"} in report["skipped"]
    assert (report["processes"], report["versions"]["jax"]) == (processes, jax.__version__)
    assert report["figures"]["llama"]["tokens_per_second"] > 0


@pytest.mark.slow
@pytest.mark.processes
def test_it_passes_alone_with_no_optional_package(tmp_path, monkeypatch):
    monkeypatch.setattr("processes.PATIENCE", 600)
    (result,) = run_all([python(BARE)], [{"TMPDIR": tmp_path, "JAX_NUM_CPU_DEVICES": 2}])
    assert result.returncode == 0, result.stdout + result.stderr
    assert_healthy(json.loads(result.stdout), 1)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.processes
def test_it_passes_on_two_processes(monkeypatch):
    monkeypatch.setattr("processes.PATIENCE", 600)
    result = launch("-n", 2, "--", sys.executable, "-m", "meshloom", "doctor", "--json", env={"JAX_NUM_CPU_DEVICES": 1})
    assert result.returncode == 0, result.stdout + result.stderr
    assert_healthy(json.loads(result.stdout.removeprefix("[rank 0] ")), 2)


@pytest.fixture
def outcomes(monkeypatch, capsys):
    """Of a visit with only the named checks."""

    def run(*names):
        for module in (kernels, parallelism, speed):
            every = module.checks
            monkeypatch.setattr(module, "checks", lambda *x, every=every: [c for c in every(*x) if c.name in names])
        monkeypatch.setattr(visit, "train_and_resume", lambda folder: open(Path.home() / "no such folder" / "x"))  # noqa: SIM115
        assert not visit.visit(None, as_json=True)
        report = json.loads(capsys.readouterr().out)
        assert report["ok"] is False
        return {check["name"]: (check["ok"], check["detail"]) for check in report["checks"]}

    yield run
    jax.clear_caches()


def test_a_wrong_kernel_fails_and_does_not_stop_the_other_checks(outcomes, monkeypatch):
    right = plain.backward
    monkeypatch.setattr(plain, "backward", lambda *x: (found := right(*x))._replace(k=1.05 * found.k))
    found = outcomes("attention, plain blocks, bfloat16", "attention, as a step gets it", "embedding tables")
    for name in ("attention, plain blocks, bfloat16", "attention, as a step gets it"):
        assert found[name] == (False, "k's gradient is off by 0.05 of its norm, where rounding allows 0.02")
    ok, detail = found["train, save, resume and generate"]
    assert not ok and detail.startswith("FileNotFoundError") and "~/no such folder" in detail
    assert found["embedding tables"][0]


@pytest.mark.slow
def test_a_wrong_collective_fails(outcomes, monkeypatch):
    right = lax.all_gather
    monkeypatch.setattr(
        lax, "all_gather", lambda x, *rest, **options: right(x + x / 100, *rest, **options).astype(x.dtype)
    )
    ok, detail = outcomes("sharded state")["sharded state"]
    assert not ok and "is off by" in detail
