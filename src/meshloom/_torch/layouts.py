"""Propose tensor and expert splits from a module's layers. A poor guess costs only speed."""

import re
from collections import Counter, defaultdict
from typing import Any

import torch

from meshloom._torch.weights import Weights

Spec = tuple[str | None, ...]

_BLOCK = re.compile(r".*?(^|\.)\d+(?=\.)")
# Only a name tells whether a square matrix takes the heads back to the block's width.
_CLOSES = re.compile(r"(^|\.)(o|wo|o_proj|out_proj|out_lin|c_proj|proj|dense|out|to_out\.0|output|projection)$")
# A router's or an adapter's few columns are not worth splitting.
_NARROWEST = 16


def proposed(module: Any, weights: Weights) -> dict[str, Spec]:
    """A matrix that leaves its block's width is split by its outputs, and one that returns to it by its inputs."""
    specs: dict[str, Spec] = {}
    blocks: dict[str, list[tuple[str, int, int, bool]]] = defaultdict(list)
    for path, part in module.named_modules():
        own, prefix = dict(part.named_parameters(recurse=False)), f"{path}." if path else ""
        block = _BLOCK.match(prefix)
        if isinstance(part, torch.nn.Embedding | torch.nn.EmbeddingBag):
            if part.num_embeddings > part.embedding_dim and "position" not in path:
                specs[f"{prefix}weight"] = ("model", None)
        elif "expert" in f"{path.rpartition('.')[2]} {type(part).__name__}".lower() and _has_stacks(own):
            specs |= {prefix + name: _of_experts(name, x.shape, own) for name, x in own.items()}
        elif "weight" in own and own["weight"].ndim == 2 and (isinstance(part, torch.nn.Linear) or hasattr(part, "nf")):
            is_transposed = not isinstance(part, torch.nn.Linear)  # Transformers' Conv1D.
            outputs, inputs = own["weight"].shape[:: -1 if is_transposed else 1]
            blocks[block.group() if block else ""].append((prefix, inputs, outputs, is_transposed))
    for block_name, layers in blocks.items():
        sizes = Counter(size for _, inputs, outputs, _ in layers for size in (inputs, outputs))
        width = min(sizes, key=lambda size: (-sizes[size], size))
        for prefix, inputs, outputs, is_transposed in layers:
            if min(inputs, outputs) * _NARROWEST < width or re.search(r"(gate|router|lora_[AB].*)\.$", prefix):
                continue
            closes = outputs == width and (inputs != width or bool(_CLOSES.search(prefix[:-1])))
            # Outside the blocks, only a head is split.
            if block_name or outputs > inputs:
                closes &= bool(block_name)
                specs[f"{prefix}weight"] = (None, "model") if closes != is_transposed else ("model", None)
                specs |= {} if closes else {f"{prefix}bias": ("model",)}
    sources = {name: weights.sources[weights.own_name[name]] for name in specs if name in weights.own_name}
    return {str(source.name): (None,) * (source.part is not None) + specs[name] for name, source in sources.items()}


def _has_stacks(own: dict[str, Any]) -> bool:
    return any(x.ndim == 3 for x in own.values())


def _of_experts(name: str, shape: tuple[int, ...], own: dict[str, Any]) -> Spec:
    """The width is the size that all the matrices have, and their other dimension is split."""
    widths = set.intersection(*(set(x.shape[1:]) for x in own.values() if x.ndim == 3))
    hidden = [size not in widths for size in shape[1:]]
    if sum(hidden) != 1 or "gate_up" in name:  # Its halves would lie on different devices.
        return ("expert",)
    return ("expert", *("model" if flag else None for flag in hidden))
