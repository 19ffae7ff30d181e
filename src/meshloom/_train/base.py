"""The model that a run begins with, and its tokenizer."""

import copy
from dataclasses import fields, replace
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import numpy as np

from meshloom._base.paths import flatten_with_paths
from meshloom._layout.lazy import Index, Lazy
from meshloom._layout.mesh import Mesh
from meshloom._train.data.template import ChatTemplate
from meshloom._train.data.tokenizer import ByteTokenizer, ModelTokenizer, Tokenizer, has_tokenizer
from meshloom._train.optimizers import ELEMENTWISE
from meshloom._train.settings import DEFAULT_SIZES, PRECISIONS, Settings
from meshloom.models import GPT2
from meshloom.models._registry import family_of, model_from
from meshloom.models._sources import TOKENIZER_SUBFOLDER, Published, Source, Trained, open_source

_ROWS_AT_A_TIME = 4096


class Base:
    """Only its `config.json` is read at first, so that a mistake is found before any weights are downloaded.

    `record` is what a run that resumes has saved about its model. Such a run needs nothing more from its source.
    """

    def __init__(self, settings: Settings, record: dict[str, Any] | None = None) -> None:
        self.settings, self._record = settings, record
        self.source: Source | None = None
        self._params: Any = None
        self.model: Any
        """With the sizes that it came in."""
        if isinstance(settings.model, tuple | list):
            if len(settings.model) != 2 or not callable(getattr(settings.model[0], "logits", None)):
                raise TypeError("model is a name, a folder, or (model, params) where the model has logits(params, ids)")
            self.model, self._params = settings.model
        elif settings.model is None:
            sizes: dict[str, Any] = {name: getattr(settings, name) or size for name, size in DEFAULT_SIZES.items()}
            self.model = GPT2(self.tokenizer.size, settings.context or 32, **sizes)
        elif not isinstance(settings.model, str):
            raise TypeError(f"model is a name, a folder or (model, params), not a {type(settings.model).__name__}")
        else:
            self.source = None if record else open_source(settings.model, settings.revision)
            self.model = self._from_config(self.source.config if self.source else (record or {})["config"])

    def _from_config(self, config: dict[str, Any]) -> Any:
        def code() -> str:
            return (self.source or open_source(self.settings.model, self.settings.revision)).code_folder()

        if config.get("model_type") == "bert":
            raise ValueError(f"the model must predict the next token, but {self.name} is a BERT")
        if (self._record or {}).get("has_code") and not self.settings.trust_remote_code:
            raise ValueError(f"this run's model, {self.name}, has code of its own; give --trust-remote-code again")
        return model_from(config, code if self.settings.trust_remote_code else None)

    @property
    def name(self) -> str:
        model = self.settings.model
        return model if isinstance(model, str) else "a new model" if model is None else "the model"

    @property
    def dtype(self) -> str | None:
        """The type that the weights came in. None if an earlier release did not note it."""
        if self._record is not None:
            return self._record.get("dtype")
        return self.source.dtype if self.source else "float32"

    def is_stored_as(self, dtype: str) -> bool:
        """Whether every weight is, so that holding them in that type loses nothing."""
        if not isinstance(self.source, Published) or self.source.dtype != dtype:
            return False
        return all(
            tensor.dtype.name == dtype for tensor in self.source.tensors().values() if len(tensor.shape) in (1, 2, 3)
        )

    @cached_property
    def tokenizer(self) -> Tokenizer:
        settings, record = self.settings, self._record
        if record is not None and settings.out and has_tokenizer(own := settings.out / TOKENIZER_SUBFOLDER):
            return ModelTokenizer.load(own, self.name)
        if record is not None and record.get("end_tokens") == []:
            return ByteTokenizer()
        given = settings.tokenizer
        if given is not None and not isinstance(given, str):
            tokenizer = ModelTokenizer(copy.deepcopy(given), "tokenizer=")
        else:
            name = given or (settings.model if isinstance(settings.model, str) else None)
            source = open_source(given) if given else self.source or (name and open_source(name, settings.revision))
            folder = source.tokenizer_folder() if source else None
            # A model that was trained here on bytes is exported with no tokenizer, and goes on with bytes.
            if not name or (not given and not has_tokenizer(folder) and self.model.vocabulary == ByteTokenizer.size):
                if settings.add_tokens or settings.chat_template:
                    raise ValueError("--add-tokens and --chat-template need a tokenizer; name one with --tokenizer")
                return ByteTokenizer()
            tokenizer = ModelTokenizer.load(folder or Path(name), name)
        if given is not None and self.source and has_tokenizer(own_folder := self.source.tokenizer_folder()):
            tokenizer.check_extends(ModelTokenizer.load(own_folder or Path(), self.name))
        template = settings.chat_template and Path(settings.chat_template).read_text("utf-8-sig")
        tokenizer.extend(settings.add_tokens or (), template)
        return tokenizer

    @cached_property
    def vocabulary(self) -> int:
        """The rows of the model's tables, which grow only for tokens that the user has asked for."""
        if family_of(self.model) is None:
            return jax.eval_shape(self.model.logits, self._params, np.zeros((1, 1), np.int32)).shape[-1]
        return max(self.model.vocabulary, self.tokenizer.size if self.has_new_tokens else 0)

    @property
    def has_new_tokens(self) -> bool:
        settings = self.settings
        if self._record is not None:
            return bool(self._record.get("new_tokens"))
        outgrows = settings.tokenizer is not None and self.tokenizer.size > getattr(self.model, "vocabulary", 2**31)
        return settings.model is not None and (bool(settings.add_tokens) or outgrows)

    def end_tokens(self) -> list[int]:
        return end_tokens(self.tokenizer, getattr(self.model, "end_tokens", ()), self.vocabulary)

    def prepared(self, mesh: Mesh, dtype: str | None) -> Any:
        """The model with the run's options. A run that resumes holds its layers as its checkpoint does."""
        settings, model, stages = self.settings, self.model, mesh.shape.get("stage", 1)
        if (family := family_of(model)) is None:
            unused: dict[str, Any] = {
                "--lora": settings.lora,
                "--dropout": settings.dropout,
                "--precision": settings.precision if settings.precision in PRECISIONS else None,
            }
            unused |= {"--add-tokens": settings.add_tokens, "the mesh axis 'stage'": stages > 1 or None}
            if option := next((name for name, value in unused.items() if value is not None), None):
                raise ValueError(f"{option} is for the models of meshloom.models; build it into your own, or drop it")
            return model
        can_stack = isinstance(settings.optimizer, str) and settings.optimizer in ELEMENTWISE
        stacked = can_stack and (family.prefers_stacked(model) or stages > 1)
        if self._record is not None or self._params is not None:
            stacked = bool(self._record.get("stacked")) if self._record else model.stacked
        if stages > 1 and not can_stack:
            raise ValueError(
                "the mesh axis 'stage' splits a stack of layers, which this --optimizer may take for one matrix; "
                f"use another axis, or one of {', '.join(ELEMENTWISE)}"
            )
        if stages > 1 and not stacked:
            raise ValueError(
                "the model began with no 'stage' axis, so its layers are not stacked for one; "
                "use another mesh, or start a new run --from its folder"
            )
        if stages > model.layers:
            raise ValueError(
                f"the mesh has {stages} stages, and the model only {model.layers} layers; use fewer stages"
            )
        if mesh.shape.get("expert", 1) > 1 and not getattr(model, "experts", None):
            raise ValueError(
                f"the mesh axis 'expert' splits the experts of a mixture, and {self.name} has none; "
                "use 'data', 'seq' or 'model'"
            )
        rates = [field.name for field in fields(model) if field.name.endswith("dropout")]
        if settings.dropout and not rates:
            raise ValueError(f"{self.name} has no dropout; drop --dropout, or use --lora-dropout")
        options = {} if settings.dropout is None else dict.fromkeys(rates, settings.dropout)
        return replace(model, stacked=stacked, compute_dtype=dtype, **options)

    def weights(self, model: Any) -> Any:
        """For the `prepared` model. Those on disk stay there until a loop reads its tiles. None for a new model."""
        if (family := family_of(model)) is None or (self._params is None and self.source is None):
            return self._params
        params = self._params
        if self.source is not None:
            params = family.from_tensors(
                replace(model, vocabulary=self.model.vocabulary), self.source.tensors(), self.name
            )
        paths, leaves, structure = flatten_with_paths(params)
        tables = family.tables(model)
        are_tables = (path.rpartition("/")[0].rpartition("/")[2] in tables for path in paths)
        return structure.unflatten(
            _grown(x, model.vocabulary) if flag else x for x, flag in zip(leaves, are_tables, strict=True)
        )

    def record(self, model: Any, lora: dict[str, Any] | None) -> dict[str, Any] | None:
        """What an export needs to know, beside the arrays."""
        if family_of(model) is None:
            return None
        settings, source, earlier = self.settings, self.source, self._record or {}
        config, is_bytes = model.to_config(), isinstance(self.tokenizer, ByteTokenizer)
        if isinstance(model, GPT2):  # Transformers would take GPT-2's own.
            config |= dict.fromkeys(("bos_token_id", "eos_token_id"), None if is_bytes else self.tokenizer.end_token)
        is_changed = bool(settings.tokenizer or settings.add_tokens or settings.chat_template)
        return (
            {
                "config": config,
                "source": settings.model if isinstance(settings.model, str) else None,
                "revision": settings.revision,
                "is_from_run": isinstance(source, Trained) or bool(earlier.get("is_from_run")),
                "prefix": "params",
                "stacked": model.stacked,
                "adapters": "adapters" if lora else None,
                "lora": lora,
                "end_tokens": [] if is_bytes else self.end_tokens(),
                "own_tokenizer": is_changed,
                "new_tokens": self.has_new_tokens,
            }
            | ({"dtype": self.dtype} if self.dtype else {})
            | ({"has_code": True} if getattr(model, "code", None) else {})
        )


def end_tokens(tokenizer: Tokenizer, of_model: Any, vocabulary: int) -> list[int]:
    """All that end an answer: the template's end of turn first, and then those that the model's files name."""
    found = [*of_model, tokenizer.end_token]
    if isinstance(tokenizer, ModelTokenizer):
        found += tokenizer.listed_ends("generation_config.json")
        found.insert(0, ChatTemplate(tokenizer, date.today()).end_of_turn() if tokenizer.has_template else None)
    return [token for token in dict.fromkeys(found) if token is not None and 0 <= token < vocabulary]


def _grown(table: Any, rows: int) -> Any:
    """A new token starts as the mean of the others, and so changes what the model predicts very little."""
    own, *others = table.shape
    if own == rows:
        return table

    def read(start: int, stop: int, columns: Index) -> np.ndarray:
        index = slice(start, min(stop, own)), *columns
        return table.read(index) if isinstance(table, Lazy) else np.asarray(table[index], np.float32)

    every = tuple(slice(0, size) for size in others)
    parts = (read(start, start + _ROWS_AT_A_TIME, every) for start in range(0, own, _ROWS_AT_A_TIME))
    mean = np.sum([part.sum(0, np.float64) for part in parts], 0) / own

    def fill(index: Index, out: np.ndarray) -> None:
        out[...] = mean[index[1:]]
        if index[0].start < own:
            out[: own - index[0].start] = read(index[0].start, index[0].stop, index[1:])

    return Lazy((rows, *others), np.dtype(np.float32), fill)
