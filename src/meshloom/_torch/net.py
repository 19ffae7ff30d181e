"""`from_torch`, and what it returns."""

import os
from collections.abc import Callable, Mapping
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

import jax

from meshloom._checkpoint.importers.tensors import Tensor

if TYPE_CHECKING:
    from meshloom._torch.program import Op
    from meshloom._torch.translation import Translation

Arrays = dict[str, Any]
Patterns = dict[str, tuple[str | None, ...]]
_MOST_SIGNATURES = 64


def from_torch(
    module: Any,
    *,
    weights: str | os.PathLike[str] | None = None,
    stacked: bool = False,
    remat: bool = False,
    operations: Mapping[Any, Callable[..., Any]] | None = None,
) -> "Net":
    """A PyTorch module as a JAX function and its weights. PyTorch runs only while the function is traced.

    Args:
        module: A `torch.nn.Module`. It stays as it is until `write`, and may be on the `meta` device.
        weights: A safetensors file, an index of several, or their folder. The arrays are then read only by a `Loop`,
            in which each process reads its own tiles.
        stacked: Whether to hold each weight of like blocks as one array, under a name such as
            `layers.0-11.mlp.weight`. A pipeline needs it, and it saves a copy of the weights in each step. An optimizer
            that treats an array as a whole, as Muon and LAMB do, then sees the stack.
        remat: Whether the backward pass computes each block again, to keep only its input.
        operations: JAX functions for operations that have none, by `torch.ops.library.name` or one overload of it.
            Each takes the operation's arguments, with arrays for tensors.

    Returns:
        A `Net`, with `params`, `buffers`, `layouts`, `apply` and `write`.

    Raises:
        ImportError: PyTorch is not installed.

    Example:
        ```python
        import torch

        net = ml.from_torch(torch.nn.Linear(4, 2))
        gradients = jax.grad(lambda params: net.apply(params, net.buffers, jnp.ones((3, 4)))[0].sum())(net.params)
        assert gradients["bias"].tolist() == [3, 3]
        ```
    """
    require_torch("from_torch")
    return Net(module, weights, stacked, remat, operations or {})


def require_torch(what: str) -> None:
    try:
        import torch  # noqa: F401
    except ImportError:
        raise ImportError(f"{what} needs PyTorch: pip install torch") from None


class Net:
    """A PyTorch module in JAX. `from_torch` makes it."""

    def __init__(
        self,
        module: Any,
        weights: str | os.PathLike[str] | Mapping[str, Tensor] | None,
        stacked: bool,
        remat: bool,
        operations: Mapping[Any, Callable[..., Any]],
    ) -> None:
        import torch

        from meshloom._torch.weights import Weights

        if not isinstance(module, torch.nn.Module):
            raise TypeError(f"from_torch takes a torch.nn.Module, not a {type(module).__name__}")
        for target, function in operations.items():
            if not (hasattr(target, "overloads") or hasattr(target, "overloadpacket")) or not callable(function):
                raise TypeError(
                    f"operations= maps such as torch.ops.library.name to a JAX function, and has {target!r}"
                )
        self._module, self._remat, self._operations = module, remat, dict(operations)
        self._weights = Weights(module, stacked)
        stored = weights if weights is None or isinstance(weights, Mapping) else self._weights.read(weights)
        self.params: Arrays = self._weights.values("params", stored)
        """Copies of the parameters that need a gradient, by their names. Tied ones are there once."""
        self.buffers: Arrays = self._weights.values("buffers", stored)
        """Copies of the buffers, and of the frozen parameters."""
        self._translations: Callable[[Any], list[Translation]] = lru_cache(_MOST_SIGNATURES)(lambda signature: [])

    @cached_property
    def layouts(self) -> Patterns:
        """Splits over the axes `model` and `expert`, for a `Loop` whose state has `params` and `buffers`."""
        from meshloom._torch.layouts import proposed

        return proposed(self._module, self._weights)

    @property
    def staged_layouts(self) -> Patterns:
        """`layouts`, with the blocks of each stack over the axis `stage`. It needs `stacked=True`."""
        stacks = [key for key, leaf in self._weights.leaves.items() if len(leaf.names) > 1]
        if not stacks:
            raise ValueError("a pipeline splits stacks of blocks; use from_torch(module, stacked=True)")
        return self.layouts | {key: ("stage", *self.layouts.get(key, ())[1:]) for key in stacks}

    def apply(
        self, params: Arrays, buffers: Arrays, /, *args: Any, key: jax.Array | None = None, **kwargs: Any
    ) -> tuple[Any, Arrays]:
        """The module's forward pass, in the mode that the module is in now. It is traced once for each signature.

        Args:
            params: Like `net.params`. Each is cast to the type that the module's has.
            buffers: Like `net.buffers`.
            *args: The module's, with arrays for tensors.
            key: A PRNG key, if the module draws random numbers. Give another at each step.
            **kwargs: The module's.

        Returns:
            The module's results, and the buffers after the call.

        Raises:
            NotImplementedError: The module does what cannot be translated. The message lists each case, with its line.
        """
        from meshloom._torch.trees import Arguments

        self._weights.check("params", params)
        self._weights.check("buffers", buffers)
        translation = self._translation(arguments := Arguments(args, kwargs))
        if translation.draw and key is None:
            where = f" at {translation.draw.place.line}" * bool(translation.draw.place.line)
            raise ValueError(
                f"The module draws random numbers, in {translation.draw.name}{where}. Give apply a key=, such as "
                "jax.random.fold_in(jax.random.key(0), step), or call module.eval()."
            )
        arrays, changed = translation.function(dict(params), dict(buffers), arguments.arrays, translation.draw and key)
        return translation.results(arrays), {**buffers, **changed}

    def write(self, params: Arrays, buffers: Arrays) -> None:
        """Copy weights into the module. One on the `meta` device moves to the CPU.

        Args:
            params: Like `net.params`, such as those in `loop.state`.
            buffers: Like `net.buffers`.
        """
        self._weights.check("params", params)
        self._weights.check("buffers", buffers)
        self._weights.write({**params, **buffers})

    def _translation(self, arguments: Any) -> "Translation":
        from meshloom._torch.export import settings_of
        from meshloom._torch.translation import translate

        # Among the settings is whether each part is training.
        signature = arguments.signature, repr(settings_of(self._module)), jax.enable_x64.value
        if not (known := self._translations(signature)):
            known.append(translate(self._module, self._weights, arguments, self._operations, self._remat))
        return known[0]


def operations_of(net: Net, *args: Any) -> "list[Op]":
    """Those of a call, before any block is rolled."""
    from meshloom._torch.trees import Arguments

    return net._translation(Arguments(args, {})).ops  # noqa: SLF001
