"""Make a model and its weights from a published one's files."""

import os
from typing import Any

import jax

from meshloom._base.paths import flatten_with_paths
from meshloom._checkpoint.importers.tensors import Tensor
from meshloom._layout.lazy import Lazy, as_arrays
from meshloom.models._bert import BERT
from meshloom.models._files import checked_tensor, lazy_weight
from meshloom.models._layers import Params
from meshloom.models._registry import family_for, model_from
from meshloom.models._sources import open_source


def load(
    source: str | os.PathLike[str],
    *,
    lazy: bool = False,
    revision: str | None = None,
    trust_remote_code: bool = False,
    **options: Any,
) -> tuple[Any, Params]:
    """Read a published model and its weights.

    Args:
        source: A name on the Hugging Face hub, a folder that holds `config.json` and safetensors files, or the folder
            of a training run, whose adapters are then merged.
        lazy: Whether to read nothing yet. The weights then serve only as a `Loop`'s state, and each process reads
            its own tiles straight from the checkpoint.
        revision: A branch, a tag or a commit on the hub.
        trust_remote_code: Whether to run the Python files that come with a model of a type that is not ours.
        **options: The model's keyword-only fields, such as `compute_dtype`.

    Returns:
        A `Llama`, a `GPT2`, a `BERT`, or any other causal language model of Transformers, which needs PyTorch. And its
        weights as float32 NumPy arrays, so that no device holds them before a `Loop` splits them.
        They are mapped from a temporary file, and take no memory of their own.

    Raises:
        ValueError: The config has a setting that the model does not implement, or a tensor is missing or misshapen.
        OSError: The folder, one of its files, or the name on the hub cannot be found.

    Example:
        ```python
        import jax
        import meshloom as ml

        # A tiny checkpoint stands in for a name such as "HuggingFaceTB/SmolLM2-135M-Instruct".
        model = ml.models.GPT2(vocabulary=32, context=8, width=8, layers=1, heads=2)
        ml.models.save(model, model.init(jax.random.key(0)), "tiny")

        model, params = ml.models.load("tiny", compute_dtype="bfloat16")
        assert model.logits(params, [[1, 2, 3]]).shape == (1, 3, 32)
        ```
    """
    opened = open_source(source, revision)
    config, kind = opened.config, opened.config.get("model_type")
    if kind == "bert":
        model, params = _bert(config, opened.tensors(), source, options)
    else:
        model = model_from(config, opened.code_folder if trust_remote_code else None, **options)
        params = family_for(config).from_tensors(model, opened.tensors(), source)
    leaves, structure = jax.tree.flatten(params)
    return model, params if lazy else jax.tree.unflatten(structure, as_arrays(leaves))


def _bert(
    config: dict[str, Any], tensors: dict[str, Tensor], source: object, options: dict[str, Any]
) -> tuple[BERT, Params]:
    stored = {_short_name(name): tensor for name, tensor in tensors.items()}
    parts = {"pooler": "pooler.dense.bias", "language_head": "cls.predictions.transform.dense.bias"}
    model = BERT.from_config(config, **{part: name in stored for part, name in parts.items()} | options)
    if any(name.startswith(f"encoder.layer.{model.layers}.") for name in stored):
        raise ValueError(f"{source} holds more than the {model.layers} layers that config.json gives")

    def leaf(path: str, shape: tuple[int, ...]) -> Lazy:
        name = _short_name(path.replace("/", "."))
        return lazy_weight({(): checked_tensor(stored.get(name), name, shape, source)}, shape)

    paths, leaves, structure = flatten_with_paths(jax.eval_shape(lambda: model.init(jax.random.key(0))))
    return model, structure.unflatten([leaf(path, x.shape) for path, x in zip(paths, leaves, strict=True)])


def _short_name(name: str) -> str:
    """Checkpoints differ in whether names begin with the model's, and in what they call a norm's weights."""
    name = name.removeprefix("bert.")
    return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
