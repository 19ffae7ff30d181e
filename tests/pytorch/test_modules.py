"""What `from_torch` promises of a module: its state, its modes, its arguments, and what it refuses."""

import copy
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import meshloom as ml

torch = pytest.importorskip("torch")
from pytorch.against import Function, assert_like_pytorch  # noqa: E402

nn, F = torch.nn, torch.nn.functional
pytestmark = pytest.mark.pytorch


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).requires_grad_()


class Block(nn.Module):
    def __init__(self, rate=0.0, factor=1.0):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 20), nn.Linear(20, 8)
        self.rate, self.factor = rate, factor

    def forward(self, x):
        return x + self.factor * self.down(F.dropout(F.gelu(self.up(self.norm(x))), self.rate, self.training))


def tower(count, **options):
    torch.manual_seed(0)
    return nn.Sequential(*(Block(**options) for _ in range(count)))


def text_of(net, *args, **kwargs):
    return str(jax.make_jaxpr(lambda params: net.apply(params, net.buffers, *args, **kwargs))(net.params))


def test_tied_and_frozen_weights_train_as_in_pytorch_and_the_module_waits_for_write():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Embedding(11, 8), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 11))
    module[3].weight = module[0].weight
    module[1].weight.requires_grad_(False)
    before, expected, ids = copy.deepcopy(module), copy.deepcopy(module), np.arange(10).reshape(5, 2)
    theirs, ours = torch.optim.AdamW(expected.parameters(), 0.1, weight_decay=0.5), optax.adamw(0.1, weight_decay=0.5)
    for _ in range(2):
        theirs.zero_grad()
        expected(torch.tensor(ids)).square().mean().backward()
        theirs.step()
    net = ml.from_torch(module)
    assert (list(net.params), list(net.buffers)) == (["0.weight", "1.bias", "3.bias"], ["1.weight"])

    def step(state, ids):
        gradients = jax.grad(lambda params: (net.apply(params, state[1], ids)[0] ** 2).mean())(state[0])
        updates, slots = ours.update(gradients, state[2], state[0])
        return (optax.apply_updates(state[0], updates), state[1], slots), None

    loop = ml.Loop(
        step, (net.params, net.buffers, ours.init(net.params)), mesh=ml.Mesh("data:2,model:3"), layouts=net.layouts
    )
    loop.run([ids] * 2)
    torch.testing.assert_close(module.state_dict(), before.state_dict(), rtol=0, atol=0)
    net.write(*loop.state[:2])
    torch.testing.assert_close(module.state_dict(), expected.state_dict(), rtol=1e-4, atol=1e-4)
    assert module[3].weight is module[0].weight


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.rows = nn.BatchNorm1d(3), 0
        for name, value in {"average": 0.0, "old": 1.0, "new": 2.0}.items():
            self.register_buffer(name, torch.full((3,), value))

    def forward(self, x):
        self.rows = len(x)
        self.average.data.mul_(0.9).add_(x.detach().mean(0), alpha=0.1)
        was, self.old, self.new = self.old, self.new, self.old + x.detach().sum(0)
        return self.norm(x) * was + self.average


@pytest.mark.parametrize("training", [True, False])
def test_buffers_change_as_in_pytorch(training):
    module = Stateful().train(training)
    net = assert_like_pytorch(module, randn(4, 3))
    net.apply(net.params, net.buffers, np.ones((7, 3), "f"))
    assert module.rows == 4


def test_attributes_are_followed_and_a_count_in_python_is_refused():
    class Counting(nn.Module):
        def forward(self, x):
            self.count += self.step
            return x * self.count

    net = ml.from_torch(module := Counting())
    for count in (2, 3):
        module.count, module.step = count, 0
        assert net.apply({}, {}, np.ones(()))[0] == count
    module.step = 1
    with pytest.raises(NotImplementedError, match="Each call changes the attribute count"):
        net.apply({}, {}, np.ones(()))
    assert module.count == 3


def test_dropout_follows_the_mode_and_the_key():
    module, x = nn.Sequential(nn.Dropout(0.25), nn.Dropout(0.5)), np.ones((200, 100), "f")
    net = ml.from_torch(module)
    with pytest.raises(ValueError, match=r"random numbers, in dropout.*key="):
        net.apply({}, {}, x)
    one, same, other = (net.apply({}, {}, x, key=jax.random.key(seed))[0] for seed in (0, 0, 1))
    assert (one == same).all() and (one != other).any()
    np.testing.assert_allclose(np.unique(one), [0, 1 / 0.375], 1e-6)
    assert abs((one > 0).mean() - 0.375) < 0.02
    module.eval()
    assert (net.apply({}, {}, x)[0] == x).all()


def test_random_operations_have_pytorchs_distributions():
    def draw(x):
        made = [torch.rand_like(x), torch.randn(x.shape), x.clone().uniform_(2, 5), x.clone().normal_(1, 3)]
        made += [
            torch.bernoulli(x * 0.3),
            torch.randint(2, 9, x.shape),
            x.clone().exponential_(2),
            torch.normal(x, 2.0),
        ]
        made += [F.dropout1d(x[:, None], 0.2), F.alpha_dropout(x, 0.3, True), torch.randperm(len(x))]
        made += [torch.multinomial(x[:, None] * torch.tensor([1.0, 3.0]), 1), F.gumbel_softmax(x.view(-1, 4))]
        return [y.float() for y in made]

    torch.manual_seed(0)
    found = ml.from_torch(Function(draw)).apply({}, {}, np.ones(8000, "f"), key=jax.random.key(0))[0]
    for ours, theirs in zip(found, draw(torch.ones(8000)), strict=True):
        spread = theirs.std().item()
        np.testing.assert_allclose([ours.mean(), ours.std()], [theirs.mean().item(), spread], atol=0.07 * spread)


def test_nested_arguments_and_results_and_new_shapes():
    @dataclasses.dataclass
    class Result:
        total: object
        parts: object

    class Nested(nn.Module):
        def forward(self, batch, *, scale=1, mode=None):
            joined = torch.cat(list(batch.values())) * scale
            return Result(joined.sum() if mode == "sum" else joined.max(), {"all": [joined], "cache": object()})

    net = ml.from_torch(Nested())
    result = net.apply({}, {}, {"z": np.arange(2), "a": torch.tensor([7])}, scale=2, mode="sum")[0]
    assert (result.total, result[0], result["parts"]["all"][0].tolist()) == (16, 16, [0, 2, 14])
    assert jax.jit(lambda x: net.apply({}, {}, {"x": x}, scale=1.5)[0])(np.arange(5)).total == 6
    with pytest.raises(ValueError, match="64 bits"):
        net.apply({}, {}, {"x": np.array([2**40])})
    with pytest.raises(TypeError, match="not a set"):
        net.apply({}, {}, {1})


def changes_through_views(x):
    y = x * 2
    row, turned = y[1], y.t()
    y[:, 1:3] += x[:, :2].sin()
    turned[0].mul_(3)
    y.view(-1)[::5] = 0.5
    y.clone()[0].zero_()
    y.diagonal().copy_(x[0, :3].exp())
    y[y > 1] = 1
    return y, row, turned.narrow(0, 1, 2).relu_()


def hides_from_autograd(x):
    y = x.sin() + 0
    with torch.no_grad():
        scale, same, view = y.abs().max(), y.to(y.dtype), y[0]
        y.add_(1)
    y.data.mul_(2)
    own = (x * 1).detach()
    own += x.cos()
    return y / scale, same, view.detach() * 1, own, x.data * x


def in_bfloat16(x):
    with torch.autocast("cpu", torch.bfloat16):
        return F.linear(x, x).float(), torch.addmv(x[:, 0], x, x[0])


def branches(x):
    def partly_hidden(x):
        with torch.no_grad():
            y = x.exp()
        return x.cos() * y

    return [
        torch.cond(test, lambda x: x.sqrt() * 2, partly_hidden, (y,))
        for test, y in ((x.sum() > 99, x), (x.sum() < 99, x.abs()))
    ]


@pytest.mark.parametrize("function", [changes_through_views, hides_from_autograd, in_bfloat16, branches])
def test_what_a_graph_of_pure_operations_would_miss(function):
    assert_like_pytorch(function, randn(3, 4), tolerance=3e-2 if function is in_bfloat16 else 2e-4)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return -gradient


def test_one_error_lists_every_fault_with_its_line():
    def faulty(x):
        y = Reversed.apply(x)
        if y.sum() > 0:
            y = y + torch.special.airy_ai(x.detach())
        y.register_hook(lambda gradient: gradient * 2)
        return y[y > 0].sum() + torch.i0(y).sum()

    with pytest.raises(NotImplementedError) as caught:
        ml.from_torch(Function(faulty)).apply({}, {}, np.ones(3, "f"))
    text = str(caught.value)
    assert text.count("\n- ") == text.count("test_modules.py:") == 6
    for words in ("Reversed has a backward", "if y.sum() > 0", "airy_ai", "hook", "aten.index.Tensor", "aten.i0"):
        assert words in text


def test_a_forward_pass_that_changes_a_weight_is_refused():
    net = ml.from_torch(nn.Embedding(4, 2, max_norm=0.1))
    with pytest.raises(NotImplementedError, match="changes weight"):
        net.apply(net.params, {}, np.arange(2))


def test_an_operation_of_ones_own():
    @torch.library.custom_op("meshloom_tests::scaled", mutates_args=())
    def scaled(x: torch.Tensor, *, factor: float) -> torch.Tensor:
        return x * factor

    scaled.register_fake(lambda x, factor: torch.empty_like(x))
    scaled.register_autograd(lambda _, gradient: gradient * 3)
    with pytest.raises(NotImplementedError, match=r"meshloom_tests.scaled.*operations="):
        assert_like_pytorch(lambda x: scaled(x, factor=3), randn(3))
    operations = {torch.ops.meshloom_tests.scaled: lambda x, factor: x * factor}
    assert_like_pytorch(lambda x: scaled(x, factor=3), randn(3), operations=operations)


def test_wrong_weights_are_named():
    net = ml.from_torch(module := nn.Linear(2, 3))
    with pytest.raises(ValueError, match="params lacks bias"):
        net.apply({"weight": net.params["weight"]}, {}, np.ones(2, "f"))
    with pytest.raises(ValueError, match=r"params\['bias'\] has the shape \(1,\)"):
        net.write({"weight": np.zeros((3, 2)), "bias": np.zeros(1)}, {})
    assert module.weight.any()
    with pytest.raises(ValueError, match="float64"):
        ml.from_torch(module.double())


def test_an_index_out_of_range_is_not_silent():
    net = ml.from_torch(nn.Embedding(4, 2))
    assert np.isnan(net.apply(net.params, {}, np.array([-1, 4, 3]))[0]).all(1).tolist() == [True, True, False]
    loss = ml.from_torch(nn.CrossEntropyLoss()).apply({}, {}, np.ones((2, 3), "f"), np.array([0, 3]))[0]
    assert np.isnan(loss)


def test_like_blocks_are_compiled_once():
    x = np.ones((2, 8), "f")
    counts = [text_of(ml.from_torch(tower(count)), x).count("dot_general") for count in (4, 12)]
    assert counts == [2, 2]
    assert len({len(text_of(ml.from_torch(tower(n), stacked=True), x).splitlines()) for n in (4, 9)}) == 1


@settings(max_examples=6)
@given(st.lists(st.sampled_from([1.0, 0.5]), min_size=1, max_size=3), st.integers(2, 9), st.booleans())
@example([1.0, 0.5], 7, True)
def test_blocks_of_any_pattern(factors, count, remat):
    class Tapped(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList(Block(factor=factors[n % len(factors)]) for n in range(count))

        def forward(self, x):
            first, seen = x, []
            for block in self.blocks:
                x = block(x) + first * 0.1
                seen.append(x)
            return x, seen[count // 2]

    assert_like_pytorch(Tapped(), randn(2, 8), remat=remat)


def test_rolling_changes_no_random_bit():
    x, key, module = np.ones((3, 8), "f"), jax.random.key(0), tower(4, rate=0.5)
    named = nn.Sequential()
    for name, block in zip("abcd", module, strict=True):
        named.add_module(name, block)
    nets = [ml.from_torch(each) for each in (module, named)]
    assert ["scan" in text_of(net, x, key=key) for net in nets] == [True, False]
    np.testing.assert_allclose(*(net.apply(net.params, {}, x, key=key)[0] for net in nets), 1e-5, 1e-6)


@pytest.mark.parametrize(("mesh", "update"), [("stage:2,data:2,model:2", "sharded"), ("data:3", "layerwise")])
def test_stacks_serve_pipelines_and_layerwise(mesh, update):
    module, x = tower(5), randn(12, 8).detach()
    net = ml.from_torch(module, stacked=True, remat=update == "layerwise")
    assert net.params["0-4.up.weight"].shape == (5, 20, 8)
    assert net.layouts["0-4.up.weight"] == (None, "model", None) and net.layouts["0-4.down.weight"][2] == "model"

    def step(params, x):
        loss, gradients = ml.accumulate(lambda p, x: (net.apply(p, {}, x)[0] ** 2).mean(), params, x, microbatches=3)
        return jax.tree.map(jnp.subtract, params, gradients), loss

    layouts = net.staged_layouts if "stage" in mesh else None
    loop = ml.Loop(step, net.params, mesh=ml.Mesh(mesh), layouts=layouts, update=update)
    loop.step(x.numpy())
    assert (loop.explain().bubble is not None) == ("stage" in mesh)
    module(x).square().mean().backward()
    expected = {name: (weight - weight.grad).detach() for name, weight in module.named_parameters()}
    net.write(loop.state, {})
    torch.testing.assert_close(module.state_dict(), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("stacked", [False, True])
def test_a_module_on_the_meta_device_reads_its_tiles_from_a_file(stacked, tmp_path):
    from safetensors.torch import save_file

    real, x = tower(4), randn(6, 8).detach()
    save_file(real.state_dict(), tmp_path / "model.safetensors")
    with torch.device("meta"):
        module = Function(tower(4))
    assert isinstance(ml.from_torch(module).params["function.0.up.bias"], jax.ShapeDtypeStruct)
    net = ml.from_torch(module, weights=tmp_path, stacked=stacked)
    assert not any(isinstance(leaf, np.ndarray) for leaf in net.params.values())
    loop = ml.Loop(
        lambda p, x: (p, net.apply(p, {}, x)[0]), net.params, mesh=ml.Mesh("data:2,model:3"), layouts=net.layouts
    )
    np.testing.assert_allclose(loop.step(x.numpy()), real(x).detach(), 1e-4, 1e-5)
    net.write(loop.state, {})
    torch.testing.assert_close(module(x), real(x))
    with torch.device("meta"), pytest.raises(ValueError, match=r"no tensor for 4\."):
        ml.from_torch(tower(5), weights=tmp_path)


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_a_tables_update_stays_sparse(kind):
    class Tables(nn.Module):
        def __init__(self):
            super().__init__()
            self.tables = nn.ModuleList(kind(50_000, 8, padding_idx=0) for _ in range(4))

        def forward(self, ids):
            return sum(table(ids).square().mean() for table in self.tables)

    net, ids = ml.from_torch(module := Tables()), np.array([[0, 5, 5], [7, 49_999, 5]] * 2)

    def step(params, ids):
        gradients = jax.grad(lambda params: net.apply(params, {}, ids)[0])(params)
        return jax.tree.map(jnp.subtract, params, gradients), None

    loop = ml.Loop(step, net.params, mesh=ml.Mesh("data:2"))
    loop.step(ids)
    assert sum(each.bytes * each.count for each in loop.explain().collectives) < 50_000
    module(torch.tensor(ids)).backward()
    weight = module.tables[1].weight
    np.testing.assert_allclose(loop.state["tables.1.weight"], (weight - weight.grad).detach(), 1e-5, 1e-6)


def masks(ids):
    """By name, each with whether the kernels can take it."""
    place = torch.arange(ids.shape[1])
    causal, real = place[:, None] >= place, (ids > 0)[:, None, None]
    return {
        "window": (causal & (place[:, None] - place < 3), True),
        "additive": (torch.zeros(causal.shape).masked_fill(~causal, -torch.inf), True),
        "padding": (real, True),
        "causal and padding": (causal & real, True),
        "segments": (causal & (ids[:, :, None] == ids[:, None])[:, None], True),
        "strided": (causal & (place % 2 == 0), False),
        "first row hidden": (place[:, None] > place, False),
        "by value": ((ids[:, :, None] > ids[:, None])[:, None], False),
    }


@pytest.mark.parametrize("name", masks(torch.ones(1, 1)))
def test_attention_becomes_the_kernel_where_its_mask_is_understood(name):
    def attend(q, k, v, ids):
        return F.scaled_dot_product_attention(q, k, v, masks(ids)[name][0], enable_gqa=True)

    # The first row begins with padding, and the last has nothing else.
    ids = torch.tensor([[0, 0, 1, 1, 2, 2, 2], [3, 3, 3, 1, 1, 0, 0], [0] * 7])
    tensors = randn(3, 4, 7, 6), randn(3, 2, 7, 6), randn(3, 2, 7, 5), ids
    net = assert_like_pytorch(attend, *tensors)
    assert ("f32[3,4,7,7]" not in text_of(net, *tensors)) == masks(ids)[name][1]


@pytest.mark.parametrize("ending", ["plain", "biased and capped", "by token"])
def test_a_heads_loss_never_holds_all_the_logits(ending):
    class Head(nn.Linear):
        def forward(self, x, labels):
            logits = super().forward(x).float()[:, :-1] / 2
            if ending == "by token":
                return F.cross_entropy(logits.transpose(1, 2), labels[:, 1:], reduction="none")
            logits = logits if ending == "plain" else 3 * torch.tanh(logits)
            return F.cross_entropy(logits.reshape(-1, 97), labels[:, 1:].reshape(-1))

    labels = torch.arange(3 * 41).view(3, 41) % 97
    tensors = randn(3, 41, 4), labels.masked_fill(labels % 5 == 0, -100)
    net = assert_like_pytorch(Head(4, 97, bias="biased" in ending), *tensors)
    text = str(jax.make_jaxpr(jax.grad(lambda params: net.apply(params, {}, *tensors)[0].sum()))(net.params))
    assert "f32[3,10,97]" in text and not any(f"{size},97]" in text for size in (40, 41, 120))


def test_the_docstrings_example():
    from test_docstrings import examples

    (example,) = examples(ml.from_torch)
    names = {"ml": ml, "jax": jax, "jnp": jnp}
    exec(example, names)
    assert names["gradients"].keys() == {"weight", "bias"}
