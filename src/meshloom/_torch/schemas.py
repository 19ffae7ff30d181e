"""What an ATen operation's schema says: its arguments by name, what it changes, and how it decomposes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import torch
from torch._decomp import get_decompositions
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_aggregate

from meshloom._torch.aten import DECOMPOSED, shapes

# They say where and how the result lies, or what its type is, which the graph records anyway.
_WITHOUT_MEANING = {
    "dtype",
    "out_dtype",
    "layout",
    "device",
    "pin_memory",
    "memory_format",
    "non_blocking",
    "generator",
}
_SAME = dict.fromkeys(shapes.RESHAPES.split(), "reshape") | dict.fromkeys(shapes.EXPANSIONS.split(), "expand")


def schema_of(target: Any) -> Any:
    return target._schema  # noqa: SLF001


def named(target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Every argument, with the defaults."""
    return {
        each.name: args[at] if at < len(args) else kwargs.get(each.name, each.default_value)
        for at, each in enumerate(schema_of(target).arguments)
    }


def changed(target: Any) -> list[str]:
    return [each.name for each in schema_of(target).arguments if each.alias_info and each.alias_info.is_write]


def pure_name(target: Any) -> str:
    """That of the operation which returns what `target` writes."""
    name = schema_of(target).name.removeprefix("aten::")
    if name.endswith("__"):
        return name.replace("__i", "__", 1) if changed(target) else name
    return "normal_functional" if name == "normal_" else name.removesuffix("_")


def as_in_table(target: Any, arguments: Mapping[str, Any]) -> tuple[str, Any, dict[str, Any]]:
    """The operation's name, its first argument, and the others."""
    name, (first, *_) = pure_name(target), arguments.values() or [None]
    if name == "view" and "dtype" in arguments:
        return "view.dtype", first, {}
    if name in _SAME:
        return _SAME[name], first, {}
    results = {each.name for each in schema_of(target).arguments if each.is_out}
    others = {
        "keys" if key == "key" else key: value
        for key, value in list(arguments.items())[1:]
        if key not in _WITHOUT_MEANING | results
    }
    return name, None if name in shapes.ONLY_SHAPES.split() else first, others


def fitted(number: Any, is_for_floats: bool) -> Any:
    """A constant as JAX can take it. The extremes of 64 bits stand for "no limit"."""
    if type(number) is not int or -(2**31) <= number < 2**31 or (jax.enable_x64.value and not is_for_floats):
        return number
    if is_for_floats:
        return float(number)
    if abs(number) < 2**63 - 2:
        raise OverflowError(f"{number} needs 64 bits. Call jax.config.update('jax_enable_x64', True) first.")
    return int(np.clip(number, -(2**31), 2**31 - 1))


def decomposed(target: Any, arguments: Mapping[str, Any], has_gradient: bool) -> Any:
    """A graph of simpler operations from the tensors among the arguments, if its gradient is known to be right."""
    if changed(target):
        pure = getattr(getattr(torch.ops.aten, pure_name(target), None), target._overloadname, None)  # noqa: SLF001
        if pure is None or changed(pure):
            return None
        target = pure
    function: Callable[..., Any] | None = None
    if target.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
        function = target
    elif not has_gradient or pure_name(target) in DECOMPOSED:
        function = get_decompositions([target]).get(target)
    if function is None:
        return None
    tensors: list[Any] = []
    map_aggregate(list(arguments.values()), lambda x: tensors.append(x.detach()) if isinstance(x, torch.Tensor) else x)
    by_name = {each.name: each.default_value for each in schema_of(target).arguments if each.kwarg_only}

    def call(*given: Any) -> Any:
        each = iter(given)
        filled = {
            name: map_aggregate(argument, lambda x: next(each) if isinstance(x, torch.Tensor) else x)
            for name, argument in arguments.items()
        }
        args = [list(x) if isinstance(x, list) else x for name, x in filled.items() if name not in by_name]
        return function(*args, **{name: filled[name] for name, x in by_name.items() if filled.get(name, x) is not x})

    graph = make_fx(call, tracing_mode="fake")(*tensors)
    return None if any(node.target is target for node in graph.graph.nodes) else graph
