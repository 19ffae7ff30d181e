"""Programs for GPUs are compiled here, and never run."""

import re
from importlib.util import find_spec

import jax
import pytest
from planner import gpt, mlp
from reference_job import MODEL

import meshloom as ml
from meshloom._planner.targets import gpus
from meshloom._planner.targets.find import find_target
from meshloom._state.program import compiler_options

needs_compiler = pytest.mark.skipif(find_spec("jax_cuda13_plugin") is None, reason="needs the gpu-compiler extra")
LLAMA = ml.models.Llama(128, 64, 256, 2, 16, stacked=True, compute_dtype="bfloat16")


@needs_compiler
@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "target", "axes", "update"),
    [
        pytest.param(MODEL, "h100:8", "data:8", "sharded", marks=pytest.mark.exhaustive),
        (MODEL, "h100:2x8", "data:8,model:2", "sharded"),
        (LLAMA, "h100:8", "data:4,model:2", "sharded"),
        (LLAMA, "h100:2x8", "data:16", "layerwise"),
    ],
    ids=["reference-8", "reference-16", "llama-8", "llama-16"],
)
def test_a_step_compiles_with_its_share_of_the_state_donated_and_the_collectives_planned(model, target, axes, update):
    mesh = ml.Mesh(axes, devices=find_target(target).devices)
    step, state, batch = gpt(model, 2 * mesh.size)
    report = ml.Loop(step, state, mesh=mesh, layouts=model.layouts, update=update).explain(batch)
    assert mesh.cross_host_axes == (("data",) if mesh.size > 8 else ())
    assert report.device_bytes <= 1.05 * report.state_bytes / mesh.size
    memory = report.compiled.memory_analysis()
    assert report.device_bytes <= memory.alias_size_in_bytes <= memory.argument_size_in_bytes
    assert memory.argument_size_in_bytes < 1.05 * report.device_bytes

    def moved(kind):
        return sum(c.bytes * c.count for c in report.collectives if (c.kind, c.axes) == (kind, ("data",)))

    # In float32, as the gradients are. A weight is gathered in bfloat16 if it is used so, and by layerwise twice.
    weights = report.state_bytes / 3 / mesh.shape.get("model", 1)
    assert 0.45 * weights < moved("all-gather") < 1.05 * weights
    assert 0.95 * weights < moved("reduce-scatter") < 1.05 * weights
    assert moved("all-reduce") < 0.01 * weights
    assert any(c.in_loop and c.axes == ("data",) for c in report.collectives) == (update == "layerwise")
    assert any(c.axes == ("model",) for c in report.collectives) == ("model" in mesh.shape)
    assert re.search(r'all-gather-start\(.*"is_sync":false', report.compiled.as_text())


@needs_compiler
@pytest.mark.parametrize(("name", "gigabytes"), [("a100:2", 80), ("h200:2x1", 151), ("b200:2", 180)])
def test_every_gpu_can_be_planned_for(name, gigabytes):
    plan = ml.plan(*mlp(16, 2), target=name, mesh="data:2", update="replicated")
    assert plan.best.collectives[0].kind == "all-reduce" and plan.best.peak_bytes > plan.best.state_bytes
    assert 0.75 * gigabytes < plan.chip.memory_bytes / 1e9 < 0.8 * gigabytes
    assert plan.chip.link_bandwidth > 5 * plan.chip.network_bandwidth


@needs_compiler
def test_the_attention_of_flax_can_be_planned_for():
    """XLA's untimed choice of a Triton kernel for these products does not compile."""
    linen = pytest.importorskip("flax.linen")
    layer, x = linen.MultiHeadAttention(6), jax.ShapeDtypeStruct((4, 33, 48), "float32")

    def step(params, x):
        return jax.grad(lambda params: layer.apply(params, layer.apply(params, x)).sum())(params), None

    params = jax.eval_shape(layer.init, jax.random.key(0), x)
    plan = ml.plan(step, params, x, target="h100:2", mesh="data:2", update="replicated")
    assert plan.best.collectives and plan.proposed_layouts["query/kernel"] == (None, "model", None)


@pytest.mark.parametrize(
    ("name", "message"),
    [("h100:16", "'h100:2x8'"), ("h100", "as in 'h100:8'"), ("h100:0", "Cannot plan"), ("h100:999999x8", "limit")],
)
def test_a_wrong_count_of_gpus(name, message):
    with pytest.raises(ValueError, match=message):
        find_target(name)


def test_without_the_compiler_the_error_has_the_install_command(monkeypatch):
    monkeypatch.setattr(gpus, "find_spec", lambda name: None)
    with pytest.raises(ImportError, match=f"pip install jax-cuda13-plugin=={jax.__version__} nvidia-cuda-nvcc"):
        find_target("h100:8")


def test_only_gpus_get_options_and_xla_flags_has_the_last_word(monkeypatch):
    assert compiler_options("cpu") == compiler_options("tpu") == {}
    options = compiler_options("gpu")
    # Every backend refuses a name that XLA does not have.
    assert options and jax.jit(lambda x: x + 1, compiler_options=options)(1) == 2
    monkeypatch.setenv("XLA_FLAGS", " ".join(f"--{name}=false" for name in options))
    assert compiler_options("gpu") == {}


@needs_compiler
@pytest.mark.parametrize("variable", ["XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"])
def test_a_plan_fits_only_in_the_share_that_jax_takes(variable, monkeypatch):
    state = jax.ShapeDtypeStruct((16, 2**30), "float32")  # 81% of an H100.
    job = lambda w, x: (w + x.mean(), None), state, jax.ShapeDtypeStruct((8,), "float32")
    plan = ml.plan(*job, target="h100:1", compiles=1)
    assert not plan.candidates[0].fits and "plan and run with XLA_CLIENT_MEM_FRACTION=0.9" in str(plan)
    monkeypatch.setenv(variable, ".9")
    assert "Run this with XLA_CLIENT_MEM_FRACTION=0.9" in str(plan := ml.plan(*job, target="h100:1", compiles=1))
    assert plan.best.peak_bytes >= 64 << 30
    monkeypatch.setenv(variable, "most")
    with pytest.raises(ValueError, match=f"{variable} must be a positive number"):
        ml.plan(*job, target="h100:1")
