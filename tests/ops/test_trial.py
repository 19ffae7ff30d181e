"""A fused kernel is tried before its first use. The CPU stands in for a new kind of chip."""

import warnings
from pathlib import Path

import jax
import numpy as np
import pytest
from jobs import draw

import meshloom as ml
from meshloom._ops.attention import choice, trial

pytestmark = pytest.mark.processes


@pytest.fixture
def attend(tmp_path, monkeypatch):
    """The gradient through attention, in a process that has yet to try the kernel."""

    def run(fault):
        monkeypatch.setattr(choice, "fused_for", lambda *_: trial.Fused("trial_kernels:Kernel", (fault,)))
        trial.is_trusted.cache_clear()
        jax.clear_caches()
        return jax.jit(jax.grad(lambda x: ml.attention(x, x, x).sum()))(x)

    x = draw(0, 1, 5, 2, 16)
    monkeypatch.syspath_prepend(Path(__file__).parent)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    yield run, jax.grad(lambda x: jax.nn.dot_product_attention(x, x, x, is_causal=True).sum())(x)
    jax.clear_caches()


@pytest.mark.parametrize(
    ("fault", "said"),
    [("is wrong", "v's gradient is off by 0.1"), ("crashes", "crashed with status -9"), ("raises", r"shared memory\.")],
)
def test_a_kernel_that_fails_gives_way_to_the_plain_blocks(attend, tmp_path, fault, said):
    run, expected = attend
    with pytest.warns(RuntimeWarning, match=f"failed its trial.*{said}.*gets another"):
        np.testing.assert_allclose(run(fault), expected, atol=1e-5)
    assert not list(tmp_path.glob("meshloom/kernels/*"))


@pytest.mark.parametrize("has_device", [True, False])
def test_a_kernel_that_passes_is_used_and_not_tried_again(attend, monkeypatch, has_device):
    run, expected = attend
    if not has_device:
        monkeypatch.setenv("JAX_PLATFORMS", "none")  # So the trial runs in this process.
    with warnings.catch_warnings(action="error"):
        np.testing.assert_allclose(run("none"), expected, atol=1e-5)
        monkeypatch.setattr(trial, "run_trial", None)
        monkeypatch.setattr(choice, "plain", None)
        np.testing.assert_allclose(run("none"), expected, atol=1e-5)
