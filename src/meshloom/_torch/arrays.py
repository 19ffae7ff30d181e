"""Tensors as arrays, and back."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch


def jax_type(dtype: Any) -> np.dtype:
    """As JAX holds it: 64 bits become 32, unless `jax_enable_x64` is on."""
    return jax.dtypes.canonicalize_dtype(jnp.dtype(str(dtype).removeprefix("torch.")))


def torch_type(dtype: Any) -> Any:
    """An int32 stands for the int64 that it was before JAX narrowed it, which is what PyTorch indexes with."""
    name = jax.dtypes.canonicalize_dtype(dtype).name
    return torch.int64 if name == "int32" and not jax.enable_x64.value else getattr(torch, name)


def as_array(tensor: Any, name: str, *, copy: bool = True) -> np.ndarray:
    tensor = tensor.detach().cpu()
    if tensor.dtype == torch.bfloat16:
        return np.array(tensor.view(torch.int16).numpy().view(jnp.bfloat16), copy=copy)
    return np.array(narrowed(tensor.numpy(force=True), name), copy=copy)


def narrowed(array: np.ndarray, name: str) -> np.ndarray:
    narrow = array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
    if array.dtype.kind in "iu" and narrow is not array and (narrow != array).any():
        raise ValueError(f"{name} has integers that need 64 bits; call jax.config.update('jax_enable_x64', True) first")
    return narrow


def as_tensor(array: Any) -> Any:
    array = np.array(array)
    if array.dtype == jnp.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
