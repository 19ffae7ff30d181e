"""A causal language model of Transformers, with the methods of our own."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from meshloom._base.paths import flatten_with_paths
from meshloom._checkpoint.importers.tensors import Tensor
from meshloom._torch.net import Net, operations_of, require_torch
from meshloom._torch.program import read_from_outside
from meshloom.models import _generation
from meshloom.models._family import NO_LIMIT, UNTRAINED, Family
from meshloom.models._layers import Dropout, Params, Patterns, Rows, check_ids
from meshloom.models._tokens import Tokens, as_rows, shifted

STACK = re.compile(r"(?<=[./])(\d+)-(\d+)(?=[./])")
_PREFIX = "model."
Adapters = tuple[tuple[str, int, float], ...]
"""For each adapted layer: its path, the rank, and the rate of dropout."""


class _Facts(NamedTuple):
    packs: bool
    used: frozenset[str]
    """The parameters that a text goes through. A model of text and pictures has others."""


@dataclass(frozen=True)
class CausalLM:
    """A model that Transformers defines and `from_torch` translates. Its weights nest by their names there."""

    config: str = field(repr=False)
    """As JSON."""
    vocabulary: int
    _: KW_ONLY
    stacked: bool = False
    remat: bool = False
    compute_dtype: DTypeLike = "float32"
    dropout: float | None = None
    """In place of each of the config's rates."""
    code: str | None = None
    """The folder of the model's own code, if the user trusts it."""

    def __post_init__(self) -> None:
        if not isinstance(self.remat, bool):
            raise ValueError(f"for this model remat is True or False, not {self.remat!r}")

    @classmethod
    def from_config(cls, config: Mapping[str, Any], **options: Any) -> "CausalLM":
        text, kind = config.get("text_config") or config, config.get("model_type")
        if not isinstance(kind, str) or not isinstance(text, Mapping):
            raise ValueError("config.json has no model_type, so it is not that of a model of Transformers")
        if config.get("quantization_config"):
            raise ValueError(f"this {kind} is quantized; use the weights that it was made from")
        if text.get("output_router_logits"):
            raise ValueError(
                f"a {kind} is trained with no balance loss; set output_router_logits to false in config.json"
            )
        model = cls(json.dumps(config), text.get("vocab_size", 0), **options)
        return model if model.vocabulary else replace(model, vocabulary=model._text_config.vocab_size)

    def to_config(self) -> dict[str, Any]:
        config = json.loads(self.config)
        if self.vocabulary:
            (config.get("text_config") or config)["vocab_size"] = self.vocabulary
        return config

    @property
    def _text_config(self) -> Any:
        return _config(json.dumps(self.to_config()), self.code).get_text_config()

    @property
    def context(self) -> int:
        sizes = (getattr(self._text_config, name, None) for name in ("max_position_embeddings", "max_seq_len"))
        return min(next((size for size in sizes if size and size > 0), NO_LIMIT), NO_LIMIT)

    @property
    def width(self) -> int:
        return _module(_plain(self)).get_input_embeddings().weight.shape[1]

    @property
    def layers(self) -> int:
        return getattr(self._text_config, "num_hidden_layers", 1)

    @property
    def experts(self) -> bool:
        return any("expert" in spec for spec in self.layouts.values())

    @property
    def end_tokens(self) -> tuple[int, ...]:
        given = getattr(self._text_config, "eos_token_id", None)
        return tuple(int(x) for x in np.atleast_1d([] if given is None else given) if 0 <= x < self.vocabulary)

    @property
    def layouts(self) -> Patterns:
        return _nested_layouts(self, _net(self, (), False).layouts)

    def logits(self, params: Params, input_ids: Rows, *, key: jax.Array | None = None) -> jax.Array:
        """Float32 scores for the token after each. A `key` turns dropout on."""
        ids = check_ids(input_ids, vocabulary=self.vocabulary, shortest=1, longest=self.context)
        return _apply(self, params, key, as_rows(ids), None, None, None, 1).reshape(*ids.shape, -1)

    def loss(
        self, params: Params, input_ids: Rows, *, segments: Rows | None = None, key: jax.Array | None = None
    ) -> jax.Array:
        """The mean cross-entropy of each token after the first of its text. `segments` numbers a row's texts."""
        ids = check_ids(input_ids, vocabulary=self.vocabulary, shortest=2, longest=self.context + 1)
        tokens, targets = shifted(ids, segments)
        return -_score(self, params, tokens, key, None, targets, 1)[0].sum() / jnp.maximum((targets >= 0).sum(), 1)

    def generate(self, params: Params, input_ids: Rows, tokens: int, **options: Any) -> jax.Array:
        """As a `Llama`'s. It keeps no cache, and reads the whole text again for each token."""
        ids = check_ids(input_ids, vocabulary=self.vocabulary, shortest=1, longest=self.context)
        given: dict[str, Any] = {
            "key": None,
            "temperature": 1.0,
            "top_k": None,
            "mask": None,
            "samples": None,
        } | options
        given["end_tokens"] = self.end_tokens if given.get("end_tokens") is None else given["end_tokens"]
        return _generation.generate(_logits_at, self, params, ids, tokens, **given)


def _logits_at(model: CausalLM, params: Params, ids: jax.Array, places: jax.Array) -> jax.Array:
    return _apply(model, params, None, ids, None, places, None, 1)


@lru_cache(maxsize=8)
def _config(text: str, code: str | None) -> Any:
    require_torch(f"a model of the type {json.loads(text)['model_type']!r}")
    from meshloom.models._transformers import modules

    return modules.config_of(text, code)


def _plain(model: CausalLM) -> CausalLM:
    return CausalLM(model.config, model.vocabulary, code=model.code)


def _new_module(model: CausalLM) -> Any:
    config = _config.__wrapped__(json.dumps(model.to_config()), model.code)
    from meshloom.models._transformers import modules

    if model.dropout is not None:
        config.get_text_config().update(dict.fromkeys(modules.dropout_rates(config), model.dropout))
    return modules.without_weights(config, jnp.dtype(model.compute_dtype).name, model.code is not None)


_module = lru_cache(maxsize=8)(_new_module)


@lru_cache(maxsize=16)
def _net(model: CausalLM, adapters: Adapters, drops: bool, stored: Any = None) -> Net:
    module = _new_module(model)
    from meshloom.models._transformers import modules

    for adapter in adapters:
        modules.adapt(module, *adapter)
    return Net(modules.Scorer(module).train(drops), stored, model.stacked, model.remat, {})


@lru_cache(maxsize=8)
def _facts(model: CausalLM) -> _Facts:
    """From a trace of the `_plain` model."""
    net = _net(model, (), False)
    from meshloom.models._transformers.packing import keeps_texts_apart

    sizes = {size for x in (net.params | net.buffers).values() for size in x.shape}
    tokens = next(prime for prime in (13, 17, 19, 23, 29, 31, 37) if all(size % prime for size in sizes))
    ids = np.zeros((1, tokens), np.int32)
    ops = operations_of(net, ids, None, None, None, 1)
    if any(op.name == "attention" and op.others["band"].least is None for op in ops):
        raise ValueError(
            f"this {model.to_config()['model_type']} lets a token see later ones, so it cannot predict them"
        )
    try:
        packs = keeps_texts_apart(operations_of(net, ids, ids, None, None, 1), tokens)
    except (NotImplementedError, TypeError, ValueError):  # It takes no positions.
        packs = False
    sources = (value.source for value in read_from_outside(ops))
    return _Facts(packs, frozenset(str(source.name) for source in sources if source and source.kind == "params"))


def _names_in(key: str) -> list[str]:
    """Those of a stack's tensors, or the one of any other."""
    if not (found := STACK.search(key)):
        return [key]
    return [f"{key[: found.start()]}{n}{key[found.end() :]}" for n in range(int(found[1]), int(found[2]) + 1)]


def _path_of(model: CausalLM, key: str) -> list[str]:
    name = key.removeprefix(_PREFIX)
    return name.split(".") if _names_in(key)[0] in _facts(_plain(model)).used else [UNTRAINED, name]


def _nested_layouts(model: CausalLM, layouts: Patterns) -> Patterns:
    return {"/".join(_path_of(model, key)): spec for key, spec in layouts.items()}


def _nested(model: CausalLM, net: Net) -> Params:
    """What a checkpoint holds. The buffers that the module works out from its config stay with the module."""
    saved = _module(_plain(model)).state_dict()
    tree: Params = {UNTRAINED: {}}
    for key, array in (net.params | net.buffers).items():
        if _names_in(key)[0].removeprefix(_PREFIX) not in saved:
            continue
        if not jnp.issubdtype(array.dtype, jnp.floating):
            raise ValueError(f"the model keeps integers among its weights, in {key}; use ml.from_torch for it")
        *outer, last = _path_of(model, key)
        holder = tree
        for part in outer:
            holder = holder.setdefault(part, {})
        holder[last] = array
    return tree


def _shapes(model: CausalLM) -> Params:
    tree = _nested(model, _net(model, (), False))
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, np.float32), tree)


def _from_tensors(model: CausalLM, tensors: Mapping[str, Tensor], source: object) -> Params:
    module = _module(_plain(model))
    from meshloom.models._transformers.tensors import for_module

    stored = {_PREFIX + name: tensor for name, tensor in for_module(module, tensors, source).items()}
    return _nested(model, _net.__wrapped__(replace(model, compute_dtype="float32"), (), False, stored))


def _tensor_names(model: CausalLM, path: str) -> dict[str, tuple[int, ...]]:
    key = path.removeprefix(f"{UNTRAINED}/").replace("/", ".")
    return {name: (at,) * (name != key) for at, name in enumerate(_names_in(key))}


def _as_saved(model: CausalLM, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    if model.code is not None:
        return tensors
    module = _module(_plain(model))
    from meshloom.models._transformers.tensors import for_checkpoint

    return for_checkpoint(module, tensors)


def _apply(model: CausalLM, params: Params, key: jax.Array | None, *args: Any) -> jax.Array:
    paths, leaves, _ = flatten_with_paths(params, lambda x: isinstance(x, Dropout))
    flat = {path.removeprefix(f"{UNTRAINED}/").replace("/", "."): x for path, x in zip(paths, leaves, strict=True)}
    noise = {
        name.removesuffix(".lora_dropout"): flat.pop(name) for name in list(flat) if name.endswith(".lora_dropout")
    }
    ranks = {name.removesuffix(".lora_A.weight"): x.shape[-2] for name, x in flat.items() if ".lora_A." in name}
    adapters = tuple(
        (name, rank, noise[path].rate if path in noise else 0.0)
        for path, rank in ranks.items()
        for name in _names_in(path)
    )
    net = _net(model, adapters, key is not None and _has_dropout(model))
    if key is None and noise:
        path, first = next(iter(noise.items()))
        key = first.key[0] if STACK.search(path) else first.key
    given = {_PREFIX + name: x for name, x in flat.items()}
    buffers = {name: given.pop(name, own) for name, own in net.buffers.items()}
    result, after = net.apply(given, buffers, *args, key=key)
    if changed := [name for name in buffers if after[name] is not buffers[name]]:
        raise ValueError(f"the model changes its buffer {changed[0]} as it runs; use ml.from_torch for it")
    return result


def _score(
    model: CausalLM,
    params: Params,
    tokens: Tokens,
    key: jax.Array | None,
    places: jax.Array | None,
    targets: jax.Array,
    temperature: float,
) -> tuple[jax.Array, None]:
    positions = None if tokens.segments is None else tokens.positions
    if positions is not None and not _facts(_plain(model)).packs:
        raise ValueError("this model cannot keep the texts of a row apart; give each text a row, and no segments")
    return _apply(model, params, key, tokens.ids, positions, places, jnp.maximum(targets, -1), temperature), None


def _has_dropout(model: CausalLM) -> bool:
    config = model._text_config  # noqa: SLF001
    from meshloom.models._transformers.modules import dropout_rates

    rates = dropout_rates(config)
    if model.dropout and not rates:
        raise ValueError("the model's config has no dropout to set; leave it out")
    return any(rates.values()) if model.dropout is None else model.dropout > 0


def _tables(model: CausalLM) -> Sequence[str]:
    module = _module(_plain(model))
    tables = module.get_input_embeddings(), module.get_output_embeddings()
    return [path.rpartition(".")[2] for path, part in module.named_modules() if any(part is x for x in tables)]


def _can_stack(model: CausalLM) -> bool:
    try:
        return bool(_net(replace(_plain(model), stacked=True), (), False))
    except ValueError:
        return False


FAMILY = Family(
    model=CausalLM,
    model_types=(),
    shapes=_shapes,
    from_tensors=_from_tensors,
    tensor_names=_tensor_names,
    as_saved=_as_saved,
    score=_score,
    # It is a guess for a block like Llama's, with attention's scores on top where no kernel is known to serve.
    kept_values=lambda model, tokens: 20 * model.width + (not _facts(_plain(model)).packs) * tokens * model.width // 32,
    projections=(),
    tables=_tables,
    staged_layouts=lambda model: _nested_layouts(model, _net(model, (), False).staged_layouts),
    packs=lambda model: _facts(_plain(model)).packs,
    shares_openings=False,
    has_dropout=_has_dropout,
    prefers_stacked=_can_stack,
)
