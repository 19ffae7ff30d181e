"""A tree's leaves as the tensors that Transformers and PEFT know, with adapters merged or apart."""

from collections.abc import Mapping
from functools import lru_cache, partial
from typing import Any

import numpy as np

from meshloom._checkpoint.importers.tensors import Tensor
from meshloom.models._family import Family
from meshloom.models._quantized import as_floats

_DOWN, _UP = ".lora_A.weight", ".lora_B.weight"


def published(family: Family, model: Any, leaves: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Stacks of layers and of experts come apart, and quantized weights are widened."""

    # The parts of a stack are read one after another, so each stack is read once.
    @lru_cache(maxsize=2)
    def whole(path: str) -> np.ndarray:
        return leaves[path].load()

    def part(path: str, index: tuple[int, ...]) -> np.ndarray:
        return whole(path)[index]

    return as_floats(
        {
            name: Tensor(leaf.shape[len(index) :], leaf.dtype, partial(part, path, index))
            for path, leaf in leaves.items()
            for name, index in family.tensor_names(model, path).items()
        }
    )


def merged(family: Family, tensors: Mapping[str, Tensor], scale: float = 1.0) -> dict[str, Tensor]:
    """With each adapter among `tensors` added to its weight, in float32."""
    # They are small, and read in their own order each stack of them is read once.
    values = {name: np.asarray(x.load(), np.float32) for name, x in tensors.items() if name.endswith((_DOWN, _UP))}

    def load(module: str) -> np.ndarray:
        change = scale * values[module + _UP] @ values[module + _DOWN]
        weight = np.asarray(tensors[f"{module}.weight"].load(), np.float32)
        return weight + (change.T if family.is_transposed else change)

    sums = {f"{module}.weight": partial(load, module) for module in _modules(tensors)}
    return {
        name: Tensor(tensor.shape, np.dtype(np.float32), sums[name]) if name in sums else tensor
        for name, tensor in tensors.items()
        if name not in values
    }


def peft_settings(family: Family, adapters: Mapping[str, Tensor]) -> dict[str, Any]:
    """Those that the tensors show."""
    modules = _modules(adapters)
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": adapters[modules[0] + _DOWN].shape[0],
        "bias": "none",
        "fan_in_fan_out": family.is_transposed,
        "target_modules": sorted({module.rpartition(".")[2] for module in modules}),
        "inference_mode": True,
    }


def _modules(tensors: Mapping[str, Tensor]) -> list[str]:
    return [name.removesuffix(_DOWN) for name in tensors if name.endswith(_DOWN)]
