"""A module's parameters and buffers as the leaves of two dicts."""

import copy
import itertools
import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np
import torch

from meshloom._base.text import some_text
from meshloom._checkpoint.importers import safetensors_files
from meshloom._checkpoint.importers.tensors import Tensor
from meshloom._layout.lazy import Index, Lazy
from meshloom._torch.arrays import as_array, as_tensor, jax_type
from meshloom._torch.program import Source


@dataclass(frozen=True)
class Leaf:
    kind: Literal["params", "buffers"]
    names: tuple[str, ...]
    """Of its tensors, which are several for a stack."""
    like: jax.ShapeDtypeStruct
    is_weight: bool


class Weights:
    """A tensor with several names goes by the first. A frozen parameter counts among the buffers."""

    def __init__(self, module: Any, stacked: bool) -> None:
        self._module = module
        parameters = dict(module.named_parameters(remove_duplicate=False))
        tensors = parameters | dict(module.named_buffers(remove_duplicate=False))
        first: dict[int, str] = {}
        self.own_name = {name: first.setdefault(id(tensor), name) for name, tensor in tensors.items()}
        stacks = _stacks(module, self.own_name) if stacked else {}
        if stacked and not stacks:
            raise ValueError("stacked=True needs a ModuleList or a Sequential with like blocks in a row; drop it")
        self.leaves: dict[str, Leaf] = {}
        self.sources: dict[str, Source] = {}
        for name in first.values():
            tensor, (key, names) = tensors[name], stacks.get(name, (name, (name,)))
            _check(name, tensor, name in parameters)
            shape = (len(names),) * (key != name) + tuple(tensor.shape)
            kind: Any = "params" if name in parameters and tensor.requires_grad else "buffers"
            self.leaves[key] = Leaf(
                kind, names, jax.ShapeDtypeStruct(shape, jax_type(tensor.dtype)), name in parameters
            )
            self.sources[name] = Source(kind, key, None if key == name else names.index(name))

    def tensor(self, name: str) -> Any:
        holder, _, last = name.rpartition(".")
        return getattr(self._module.get_submodule(holder), last)

    def values(self, kind: str, stored: Mapping[str, Tensor] | None) -> dict[str, Any]:
        """`stored` has tensors by any of their names here. A leaf that has no values is only a shape."""
        found = {self.own_name[name]: tensor for name, tensor in (stored or {}).items() if name in self.own_name}
        computed = self._computed_buffers() if kind == "buffers" else {}

        def value(key: str, leaf: Leaf) -> Any:
            if all(name in found for name in leaf.names):
                return _lazy([found[name] for name in leaf.names], leaf, is_stack=key != leaf.names[0])
            tensors = [computed.get(name, self.tensor(name)) for name in leaf.names]
            if stored is not None and (leaf.is_weight or tensors[0].is_meta):
                name = next(name for name in leaf.names if name not in found)
                remedy = "" if leaf.is_weight else "; make that buffer on the CPU, and only the parameters on 'meta'"
                raise ValueError(f"the weights have no tensor for {name}{remedy}")
            if tensors[0].is_meta:
                return leaf.like
            arrays = list(map(as_array, tensors, leaf.names))
            return arrays[0] if key == leaf.names[0] else np.stack(arrays)

        return {key: value(key, leaf) for key, leaf in self.leaves.items() if leaf.kind == kind}

    def _computed_buffers(self) -> dict[str, Any]:
        """Those that a model of Transformers on the meta device works out from its settings, and never saves."""
        saved = self._module.state_dict(keep_vars=True)
        names = [name for name, x in self._module.named_buffers() if x.is_meta and name not in saved]
        if not names or not all(x.is_meta for x in self._module.parameters()):
            return {}
        results = []
        # A buffer that nothing fills keeps what it began with, and so differs between the two.
        for filler in (0, 1):
            twin = copy.deepcopy(self._module)
            for name in names:
                holder, _, last = name.rpartition(".")
                setattr(twin.get_submodule(holder), last, torch.full_like(twin.get_buffer(name), filler, device="cpu"))
            for part in twin.modules():
                vars(part).pop("_is_hf_initialized", None)
            for part in twin.modules():
                getattr(part, "initialize_weights", lambda: None)()
            results.append(dict(twin.named_buffers()))
        return {name: results[0][name] for name in names if torch.equal(results[0][name], results[1][name])}

    def read(self, path: str | os.PathLike[str]) -> dict[str, Tensor]:
        """The tensors of a file, named as here. It may be that of a part, such as the model inside a loss."""
        if (file := safetensors_files.find(Path(path).expanduser())) is None or not file.exists():
            raise FileNotFoundError(f"{path} is not a safetensors file, an index of them, or a folder that has one")
        stored = safetensors_files.read(file, mapped=True)
        last = {name.rpartition(".")[2] for name in stored}
        prefixes = Counter(
            name[:cut]
            for name in self.own_name
            if name.rpartition(".")[2] in last
            for cut in range(len(name))
            if name[cut - 1 : cut] in ("", ".") and name[cut:] in stored
        )
        prefix = max(prefixes, key=prefixes.__getitem__, default="")
        return {prefix + name: tensor for name, tensor in stored.items()}

    def check(self, kind: str, given: Any) -> None:
        wanted = {key: leaf.like.shape for key, leaf in self.leaves.items() if leaf.kind == kind}
        if not isinstance(given, Mapping):
            raise TypeError(f"{kind} is a dict like net.{kind}, not a {type(given).__name__}")
        if odd := wanted.keys() ^ given.keys():
            verb = "lacks" if (missing := odd & wanted.keys()) else "has, unlike the module,"
            raise ValueError(f"{kind} {verb} {some_text(sorted(missing or odd), 5)}; give a dict like net.{kind}")
        for key, shape in wanted.items():
            if np.shape(given[key]) != shape:
                raise ValueError(f"{kind}[{key!r}] has the shape {np.shape(given[key])}, and the module's has {shape}")

    def write(self, given: Mapping[str, Any]) -> None:
        for key, leaf in self.leaves.items():
            whole = as_tensor(given[key])
            for name, new in zip(leaf.names, [whole] if key == leaf.names[0] else whole, strict=True):
                if not (old := self.tensor(name)).is_meta:
                    with torch.no_grad():
                        old.copy_(new)
                    continue
                new = torch.nn.Parameter(new.to(old.dtype), old.requires_grad) if leaf.is_weight else new.to(old.dtype)
                for alias in (alias for alias, own in self.own_name.items() if own == name):
                    holder, _, last = alias.rpartition(".")
                    setattr(self._module.get_submodule(holder), last, new)


def _check(name: str, tensor: Any, is_weight: bool) -> None:
    if torch.nn.parameter.is_lazy(tensor):
        raise ValueError(f"{name} has no shape yet; call the module once in PyTorch first")
    if tensor.layout != torch.strided or tensor.is_quantized:
        raise ValueError(f"{name} is sparse or quantized; make it a dense tensor of floats")
    if is_weight and tensor.dtype == torch.float64 and not jax.enable_x64.value:
        raise ValueError(f"{name} is float64; call module.float(), or jax.config.update('jax_enable_x64', True)")


def _lazy(pieces: list[Tensor], leaf: Leaf, *, is_stack: bool) -> Lazy:
    shape = leaf.like.shape[is_stack:]
    for name, piece in zip(leaf.names, pieces, strict=True):
        if piece.shape != shape:
            raise ValueError(f"{name} is stored with the shape {piece.shape}, and the module's has {shape}")
        if leaf.is_weight and (not jax.dtypes.issubdtype(piece.dtype, np.floating) or piece.dtype.itemsize < 2):
            raise ValueError(f"{name} is stored as {piece.dtype}; quantized weights cannot be loaded")

    def fill(index: Index, out: np.ndarray) -> None:
        if not is_stack:
            out[...] = pieces[0].load()[index]
        for at, piece in enumerate(pieces[index[0]] if is_stack else ()):
            out[at] = piece.load()[index[1:]]

    return Lazy(leaf.like.shape, leaf.like.dtype, fill)


def _stacks(module: Any, own_name: Mapping[str, str]) -> dict[str, tuple[str, tuple[str, ...]]]:
    """For each parameter of like blocks in a row, the name of its stack and of all that are in it."""
    uses, stacks = Counter(own_name.values()), dict[str, tuple[str, tuple[str, ...]]]()

    def outline(prefix: str, child: tuple[str, Any]) -> Any:
        weights = [(name, x.shape, x.dtype, x.requires_grad) for name, x in child[1].named_parameters()]
        names = [f"{prefix}{child[0]}.{name}" for name, *_ in weights]
        has_table = any(isinstance(x, torch.nn.Embedding | torch.nn.EmbeddingBag) for x in child[1].modules())
        is_apart = has_table or not child[0].isdigit() or any(uses[name] != 1 or name in stacks for name in names)
        return None if is_apart else (type(child[1]), weights)

    for path, holder in module.named_modules():
        prefix = f"{path}." if path else ""
        for kind, run in itertools.groupby(holder.named_children(), lambda child: outline(prefix, child)):  # noqa: B023
            if len(numbers := [number for number, _ in run]) > 1 and kind:
                for name, *_ in kind[1]:
                    names = tuple(f"{prefix}{number}.{name}" for number in numbers)
                    stacks |= dict.fromkeys(names, (f"{prefix}{numbers[0]}-{numbers[-1]}.{name}", names))
    return stacks
