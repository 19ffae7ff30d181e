"""The families of language models. A new one is a `Family` in this list."""

from collections.abc import Callable, Mapping
from typing import Any

from meshloom.models._family import Family
from meshloom.models._gpt2 import model as _gpt2
from meshloom.models._llama import model as _llama
from meshloom.models._transformers import model as _transformers

FAMILIES = (_gpt2.FAMILY, _llama.FAMILY, _transformers.FAMILY)


def family_of(model: object) -> Family | None:
    """None for a subclass too, which may compute something else."""
    return next((family for family in FAMILIES if type(model) is family.model), None)


def family_for(config: Mapping[str, Any]) -> Family:
    """A model that has no family of ours goes through PyTorch."""
    own = (family for family in FAMILIES if config.get("model_type") in family.model_types)
    return next(own, _transformers.FAMILY)


def model_from(config: Mapping[str, Any], code: Callable[[], str] | None, **options: Any) -> Any:
    """`code` fetches the model's own Python files, if the user trusts them."""
    family = family_for(config)
    if code is not None and "auto_map" in config and family is _transformers.FAMILY:
        options["code"] = code()
    return family.model.from_config(config, **options)
