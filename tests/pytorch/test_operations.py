"""ATen's operations against PyTorch, forward and backward: on PyTorch's own samples, and at the edges."""

import os
import zlib

import pytest

torch = pytest.importorskip("torch")
from pytorch.against import assert_like_pytorch, sampled  # noqa: E402

nn, F = torch.nn, torch.nn.functional
pytestmark = [pytest.mark.pytorch, pytest.mark.filterwarnings("ignore")]
EVERYTHING = bool(os.environ.get("MESHLOOM_TEST_ALL"))
with open(os.path.join(os.path.dirname(__file__), "operations.txt"), encoding="utf-8") as file:
    NAMES = file.read().split()


@pytest.fixture(scope="module")
def operations():
    from torch.testing._internal.common_methods_invocations import op_db

    return {operation.full_name: operation for operation in op_db}


@pytest.mark.parametrize("name", [name for name in NAMES if EVERYTHING or zlib.crc32(name.encode()) % 6 == 0])
def test_pytorchs_own_samples(name, operations):
    dtype = torch.float32 if torch.float32 in operations[name].supported_dtypes("cpu") else torch.int64
    for function, tensors, _ in sampled(operations[name], 6 if EVERYTHING else 2, dtype):
        assert_like_pytorch(function, *tensors)


def floats(*rows):
    return torch.tensor(rows, dtype=torch.float32, requires_grad=True)


TIES = floats([0, 1, 1, -1, 0, 6], [3, -3, 3, 0, 0.5, 0.5], [0] * 6)
REPEATS = torch.tensor([[0, 0, 2, 5, 5, 5], [1, 1, 1, 1, 0, 3], [2, 2, 4, 4, 0, 0]])
PICTURE = (torch.arange(2 * 2 * 5 * 7).view(2, 2, 5, 7) * 7 % 4).float().requires_grad_()
EDGES = {
    "kinks": lambda x, _: [
        f(x)
        for f in (
            *(torch.abs, F.relu, F.relu6, F.leaky_relu, F.elu, F.selu, F.celu, F.hardswish, F.hardsigmoid, F.hardtanh),
            *(F.softshrink, F.hardshrink, F.softsign, F.softplus, F.logsigmoid, F.mish, torch.sinc),
            *(lambda x: x.clamp(0, 1), lambda x: x.clamp(min=0), lambda x: x.clamp(x.flip(0), x.flip(1) + 9)),
        )
    ],
    "ties": lambda x, _: [
        *(x.max(), x.amax(1), x.amin(0), *x.max(1), *x.min(0), x.maximum(x.flip(1)), x.fmin(x.flip(1)), x.argmax(1)),
        *(*x.sort(dim=1, descending=True, stable=True), *x.cummax(1), x.topk(3)[0].detach(), x.norm(torch.inf, 1)),
    ],
    "zeros": lambda x, _: [
        *(
            x.norm(dim=1),
            x.norm(1, 1),
            x.norm(3, 1),
            x.std(1),
            x.prod(1),
            x.cumprod(1),
            x**0,
            x**2,
            x.abs() ** x.abs().add(1),
        ),
        *(
            F.normalize(x + 0.0)[:2],
            torch.cdist(x, x),
            F.l1_loss(x, x.flip(1)),
            F.smooth_l1_loss(x, x.flip(1)),
            torch.xlogy(x, x.abs() + 1),
        ),
    ],
    "repeated indices": lambda x, at: [
        *(x.gather(1, at), x[:, at[0]], x[at % 3 - 3, -at], x.scatter(1, at, x.sin()), x.scatter_add(1, at, x.cos())),
        *(
            x.scatter_reduce(1, at, x.flip(1), how, include_self=own)
            for how in ("sum", "mean", "prod", "amax", "amin")
            for own in (True, False)
        ),
        *(x.index_put((at % 3, at - 6), x.exp(), True), x.index_add(1, at[0], x), x.index_fill(1, at[0], x[0, 1])),
        F.embedding(at % 3, x, padding_idx=-1, scale_grad_by_freq=True),
    ],
    "bags": lambda x, at: [
        *(
            F.embedding_bag(at.flatten() % 3, x, torch.tensor([0, 4, 4, 9]), mode=how, padding_idx=pad)
            for how in ("sum", "mean", "max")
            for pad in (None, -1)
        ),
        *(F.embedding_bag(at % 3, x, mode=how, padding_idx=1) for how in ("mean", "max")),
        F.embedding_bag(at % 3, x, mode="sum", per_sample_weights=x.cos()),
    ],
    "empty sizes": lambda x, at: [
        *(
            x[:0].sum(0),
            x[:, :0] @ x[:, :0].T,
            torch.cat([x[:0], x]),
            x[:0].softmax(1),
            x[at[0, :0]],
            x[:, 4:2].prod(1),
        ),
        *(F.linear(x[:0], x), F.layer_norm(x[:0], (6,)), x.index_add(0, at[0, :0], x[:0]), x[:0].cumsum(0)),
    ],
    "type promotion": lambda x, at: [
        *(
            at / 2,
            at * 0.5,
            at // -2,
            at % -4,
            at.div(-2, rounding_mode="trunc"),
            at + (x > 0),
            (x > 0) + (x < 1),
            (x > 0).sum(),
        ),
        *(x.detach().half() * x.detach()[0, 1], x.detach().bfloat16() + at, at.to(torch.uint8) + 254, at.sqrt(), 2**at),
        *(
            torch.where(x > 0, at, 0.5),
            torch.cat([at, x]),
            x.long(),
            x.bool(),
            at == x,
            at.masked_fill(x > 0, 2.7),
            at.clamp(0.5, 2),
        ),
    ],
    "masked rows": lambda x, at: [
        F.scaled_dot_product_attention(x[None], x[None], x[None], (at[:, :3] > 1)[None]),
        F.scaled_dot_product_attention(x, x, x, x[:, :3].masked_fill(at[:, :3] < 2, -torch.inf)),
        F.cross_entropy(x, at[:, 0] * 0 - 100, reduction="sum"),
        F.cross_entropy(x, at[:, 0], x[0].detach() + 2, ignore_index=1, label_smoothing=0.2),
        F.binary_cross_entropy((x > 0.7) + x * 0, x.sigmoid()).detach(),
    ],
    "grouped products": lambda x, _: F.grouped_mm(
        x.repeat(4, 4)[:, :16].bfloat16(),
        x.repeat(8, 8)[:, :32].reshape(3, 16, 16).bfloat16(),
        offs=torch.tensor([5, 5, 12], dtype=torch.int32),
    ).detach(),
}


@pytest.mark.parametrize("name", EDGES)
def test_edges(name):
    assert_like_pytorch(EDGES[name], TIES, REPEATS)


def test_windows_and_resizing_with_equal_values():
    def pooled(x):
        made = [
            F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
            F.max_pool2d(x, 2, 1, 1, dilation=2),
            *F.adaptive_max_pool2d(x, (2, 3), True),
        ]
        made += [*F.max_pool1d(x[0], 2, return_indices=True), F.max_pool3d(x, 2), F.adaptive_avg_pool2d(x, (3, 4))]
        made += [F.avg_pool2d(x, 3, 2, 1, True, pads) for pads in (True, False)]
        made += [F.interpolate(x, (3, 9), mode=mode, antialias=True) for mode in ("bilinear", "bicubic")]
        return [*made, F.interpolate(x, scale_factor=(1.7, 0.9), mode="bilinear", antialias=True)]

    assert_like_pytorch(pooled, PICTURE)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(7, 4, 2, bidirectional=True, proj_size=3),
        lambda: nn.GRU(7, 4, 2, batch_first=True, bias=False),
        lambda: nn.RNN(7, 4, nonlinearity="relu"),
        lambda: nn.TransformerEncoderLayer(7, 1, 9, dropout=0),
        lambda: nn.Sequential(
            nn.InstanceNorm1d(5, affine=True, track_running_stats=True), nn.BatchNorm1d(5, momentum=0.3)
        ),
        lambda: nn.utils.parametrizations.weight_norm(nn.ConvTranspose1d(5, 10, 3, 2, 1, 1, groups=5)),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(7, 3)),
    ],
)
def test_layers(make):
    torch.manual_seed(0)
    assert_like_pytorch(make(), torch.randn(2, 5, 7, requires_grad=True), tolerance=2e-3)
