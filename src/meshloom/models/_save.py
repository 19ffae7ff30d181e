"""Write a model as a folder that Transformers loads."""

import os
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from meshloom._base.paths import flatten_with_paths
from meshloom._checkpoint.convert import Export, write_export
from meshloom._checkpoint.importers.tensors import Tensor
from meshloom.models._bert import BERT
from meshloom.models._files import as_json, code_files, tokenizer_files
from meshloom.models._layers import Params
from meshloom.models._merging import merged, published
from meshloom.models._quantized import is_quantized
from meshloom.models._registry import FAMILIES
from meshloom.models._sources import open_source

_DTYPES = ("float32", "bfloat16", "float16")


def save(
    model: Any,
    params: Params,
    folder: str | os.PathLike[str],
    *,
    dtype: DTypeLike = "float32",
    tokenizer: str | os.PathLike[str] | None = None,
) -> None:
    """Write a model for Transformers, and for `load`. In a job of several processes, call it on one.

    Args:
        model: A `Llama`, a `GPT2`, a `BERT`, or what `load` has made.
        params: Its weights, such as those in `loop.state`. Adapters that `LoRA.apply` has put in are merged.
        folder: Where to write. No file in it is replaced.
        dtype: What to store the weights as: "float32", "bfloat16" or "float16".
        tokenizer: A model, on the hub or in a folder, whose tokenizer and generation settings are copied.

    Raises:
        ValueError: The weights are not this model's, or `dtype` is another type.
        CheckpointError: The folder holds a model already.

    Example:
        ```python
        import jax
        import meshloom as ml

        model = ml.models.Llama(vocabulary=32, context=8, width=8, layers=1, heads=2)
        ml.models.save(model, model.init(jax.random.key(0)), "tiny")
        assert ml.models.load("tiny")[0] == model
        ```
    """
    family = next((family for family in FAMILIES if isinstance(model, family.model)), None)
    if family is None and not isinstance(model, BERT):
        raise TypeError(f"save takes a model of meshloom.models, not a {type(model).__name__}; use meshloom.save")
    given = _leaves(params)
    wanted = _leaves(family.shapes(model) if family else jax.eval_shape(lambda: model.init(jax.random.key(0))))
    held = dict(zip(*flatten_with_paths(params, is_quantized)[:2], strict=True))
    for path in (*wanted, *held):
        shapes = [tree[path].shape if path in tree else "nothing" for tree in (held, wanted)]
        if shapes[0] != shapes[1] and not path.endswith(("/lora_A/weight", "/lora_B/weight")):
            raise ValueError(f"params has {shapes[0]} at {path}, where the model has {shapes[1]}")
    if family is None:
        tensors = {path.replace("/", "."): leaf for path, leaf in given.items()}
    else:
        tensors = family.as_saved(model, merged(family, published(family, model, given)))
    files = {} if tokenizer is None else tokenizer_files(open_source(tokenizer).tokenizer_folder())
    files |= code_files(getattr(model, "code", None))
    write_export(for_transformers(model.to_config(), tensors, files, dtype), os.fspath(folder))


def for_transformers(
    config: dict[str, Any], tensors: dict[str, Tensor], files: dict[str, bytes], dtype: DTypeLike
) -> Export:
    config = {key: value for key, value in config.items() if key != "torch_dtype"} | {"dtype": _name(dtype)}
    return Export("model", stored_as(dtype, tensors), files | {"config.json": as_json(config)})


def stored_as(dtype: DTypeLike, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: _stored_as(np.dtype(_name(dtype)), name, tensor) for name, tensor in tensors.items()}


def _name(dtype: DTypeLike) -> str:
    name = dtype if isinstance(dtype, str) else np.dtype(dtype).name
    if name not in _DTYPES:
        raise ValueError(f"a model is stored as one of {', '.join(_DTYPES)}, not {name!r}")
    return name


def _stored_as(dtype: np.dtype, name: str, tensor: Tensor) -> Tensor:
    def load() -> np.ndarray:
        try:
            with np.errstate(over="raise"):
                return tensor.load().astype(dtype)
        except FloatingPointError:
            raise ValueError(f"{name} has values too large for {dtype}; store it as bfloat16 or float32") from None

    return Tensor(tensor.shape, dtype, load)


def _leaves(tree: Params) -> dict[str, Tensor]:
    paths, leaves, _ = flatten_with_paths(tree)
    return {path: Tensor(x.shape, x.dtype, partial(np.asarray, x)) for path, x in zip(paths, leaves, strict=True)}
