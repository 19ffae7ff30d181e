"""Between a checkpoint's tensors and a module's, which Transformers may name or group otherwise."""

from collections.abc import Mapping
from typing import Any

import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

from meshloom._base.text import some_text
from meshloom._checkpoint.importers.tensors import Tensor
from meshloom._torch.arrays import as_array, as_tensor, jax_type


def _is_converted(model: Any) -> bool:
    own = model.state_dict()
    stored = revert_weight_conversion(model, dict(own))
    return stored.keys() != own.keys() or any(stored[name] is not own[name] for name in own)


def _wrapped(tensors: Mapping[str, Any]) -> dict[str, Tensor]:
    return {
        name: Tensor(tuple(x.shape), jax_type(x.dtype), lambda x=x, name=name: as_array(x, name, copy=False))  # type: ignore[misc]
        for name, x in tensors.items()
    }


def for_module(model: Any, stored: Mapping[str, Tensor], source: object) -> dict[str, Tensor]:
    """Where the names agree, nothing is read. Otherwise Transformers converts the whole checkpoint in memory."""
    saved = model.state_dict(keep_vars=True)
    found = sorted(id(saved[name]) if name in saved else 0 for name in stored)
    if found == sorted(set(map(id, saved.values()))) and not _is_converted(model):
        return dict(stored)
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        loaded, report = type(model).from_pretrained(
            None,
            config=model.config,
            state_dict={name: as_tensor(tensor.load()) for name, tensor in stored.items()},
            dtype=torch.float32,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    finally:
        transformers.logging.set_verbosity(level)
    for kind, fault in (("missing", "lacks"), ("mismatched", "has other shapes for"), ("unexpected", "also holds")):
        if names := sorted(x if isinstance(x, str) else x[0] for x in report[f"{kind}_keys"]):
            raise ValueError(f"{source} does not fit its config.json: it {fault} {some_text(names, 4)}")
    if len(list(loaded.parameters())) != len(list(model.parameters())):
        raise ValueError(
            f"{source} has different values for weights that its config.json ties; turn the tying off there"
        )
    return _wrapped(loaded.state_dict())


def for_checkpoint(model: Any, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    if not _is_converted(model):
        return dict(tensors)
    return _wrapped(revert_weight_conversion(model, {name: as_tensor(x.load()) for name, x in tensors.items()}))
