"""What surrounds cuDNN's kernel. The kernel itself needs a GPU, so a stand-in keeps the residuals that it keeps."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from meshloom._ops.attention import choice, cudnn, plain
from meshloom._ops.attention.band import Band
from meshloom._ops.attention.formula import Variant, compare
from meshloom._ops.attention.operands import Operands, Residuals
from meshloom._ops.attention.trial import both_passes


def stand_in(q, k, v, *, scale, implementation, is_causal, local_window_size):
    band = Band(0 if is_causal else None, local_window_size and local_window_size[0])

    def forward(*qkv):
        out, total = plain.forward(band, scale, Operands(*qkv))
        return out, (qkv, jnp.zeros(0, q.dtype), total, out)

    def backward(kept, cotangent):
        gradients = plain.backward(band, scale, Operands(*kept[0]), Residuals(kept[3], kept[2], cotangent))
        return tuple(x.astype(q.dtype) for x in gradients)

    attend = jax.custom_vjp(lambda *qkv: forward(*qkv)[0])
    attend.defvjp(forward, backward)
    return attend(q, k, v)


def test_both_passes_give_the_formula(monkeypatch):
    monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)
    assert compare(partial(both_passes, cudnn), Variant("bfloat16", is_packed=False), cudnn.BANDS) < 0.02


def operands(size=64, dtype=jnp.bfloat16, keys=128, packed=False):
    q, k = (jax.ShapeDtypeStruct((1, tokens, 2, size), dtype) for tokens in (128, keys))
    return Operands(q, k, k, *[jax.ShapeDtypeStruct((1, 128), np.int32)] * 2 * packed)


@pytest.fixture
def on_a_gpu(monkeypatch):
    monkeypatch.setattr(choice, "_is_here", lambda platform: True)
    monkeypatch.setattr(choice, "gpu_capability", lambda: 9.0)
    monkeypatch.setattr(choice, "is_trusted", lambda fused, variant: True)


@pytest.mark.parametrize(
    ("options", "band", "serves"),
    [
        ({}, Band(0, None), True),
        ({"size": 80}, Band(0, 30), True),
        ({"keys": 64}, Band(), True),
        ({"packed": True}, Band(0, None), False),
        ({"keys": 64}, Band(0, None), False),
        ({}, Band(-9, 9), False),
    ],
)
@pytest.mark.filterwarnings("ignore:Attention has no fused kernel")
def test_it_is_the_first_choice_where_it_has_the_mask(on_a_gpu, options, band, serves):
    assert (choice.kernels_for("cuda", operands(**options), band) is cudnn) == serves


def test_the_plain_blocks_come_with_a_warning(on_a_gpu):
    with pytest.warns(RuntimeWarning, match="float32 heads of 20 on 128 tokens.*take bfloat16"):
        assert choice.kernels_for("cuda", operands(20, np.float32), Band()) is plain
