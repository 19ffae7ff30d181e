"""A function of tensors in JAX, against PyTorch's own autograd."""

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.utils import _pytree

import meshloom as ml


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def array(tensor):
    return (
        tensor.detach().float().numpy().astype(jnp.bfloat16)
        if tensor.dtype == torch.bfloat16
        else tensor.numpy(force=True)
    )


def tensors_in(tree):
    return [x for x in _pytree.tree_leaves(tree) if isinstance(x, torch.Tensor)]


def weighed(results, is_float):
    """Each float result, with a weight for each element, so that one sum checks a whole Jacobian's worth."""
    floats = [x for x in results if is_float(x)]
    return [(x, np.random.default_rng(n).uniform(0.5, 1.5, tuple(x.shape)).astype("f")) for n, x in enumerate(floats)]


def assert_like_pytorch(function, *tensors, tolerance=2e-4, **options):
    """Its results, their types, and the gradients of its float arguments and of any parameters."""
    module = function if isinstance(function, torch.nn.Module) else Function(function)
    net, arrays = ml.from_torch(module, **options), [array(x).copy() for x in tensors]
    moving = [at for at, x in enumerate(tensors) if x.requires_grad]

    def total(params, floats):
        given = dict(enumerate(arrays)) | dict(zip(moving, floats, strict=True))
        results, buffers = net.apply(params, net.buffers, *given.values())
        results = [x for x in jax.tree.leaves(results) if isinstance(x, jax.Array)]
        pairs = weighed(results, lambda x: jnp.issubdtype(x.dtype, jnp.floating))
        return sum(((x * weight).sum() for x, weight in pairs), 0.0), (results, buffers)

    gradients, (results, buffers) = jax.jit(jax.grad(total, (0, 1), has_aux=True))(
        net.params, [arrays[at] for at in moving]
    )

    expected = tensors_in(module(*(x.clone() for x in tensors)))
    leaves = [*(module.get_parameter(name) for name in sorted(net.params)), *(tensors[at] for at in moving)]
    loss = sum((x * torch.tensor(weight)).sum() for x, weight in weighed(expected, torch.is_floating_point))
    slopes = [None] * len(leaves)
    if getattr(loss, "requires_grad", False):
        slopes = torch.autograd.grad(loss, leaves, allow_unused=True)
    expected += [torch.zeros_like(x) if slope is None else slope for x, slope in zip(leaves, slopes, strict=True)]
    expected += [x for name, x in module.named_buffers()]
    found = [*results, *jax.tree.leaves(gradients), *(buffers[name] for name, _ in module.named_buffers())]
    for at, (ours, theirs) in enumerate(zip(found, map(array, expected), strict=True)):
        assert (ours.shape, ours.dtype) == (theirs.shape, jax.dtypes.canonicalize_dtype(theirs.dtype))
        ours, theirs = (np.asarray(x, np.result_type(x.dtype, np.float32)) for x in (ours, theirs))
        size = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
        what = f"result {at}" if at < len(results) else f"gradient or buffer {at - len(results)}"
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance * size / 10 + 2e-6, err_msg=what)
    return net


def sampled(operation, most, dtype=torch.float32):
    """Functions of tensors, with their arguments, from a seeded choice of PyTorch's own samples for an `OpInfo`."""
    torch.manual_seed(0)
    has_gradient = operation.supports_autograd and dtype.is_floating_point
    samples = list(operation.sample_inputs("cpu", dtype, requires_grad=has_gradient))
    for at in np.random.default_rng(0).permutation(len(samples))[:most]:
        leaves, structure = _pytree.tree_flatten((samples[at].input, samples[at].args, samples[at].kwargs))

        def function(*tensors, leaves=leaves, structure=structure):
            each = iter(tensors)
            filled = [next(each) if isinstance(x, torch.Tensor) else x for x in leaves]
            first, args, kwargs = _pytree.tree_unflatten(filled, structure)
            result = operation.op(first, *args, **kwargs)
            return tuple(result) if isinstance(result, tuple) else result

        yield function, [x.detach().clone().requires_grad_(x.requires_grad) for x in tensors_in(leaves)], samples[at]
