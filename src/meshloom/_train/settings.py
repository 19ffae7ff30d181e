"""What the user asked for, by flag, keyword or TOML file. It is checked before JAX loads."""

import codecs
import difflib
import json
import math
import os
import re
import tomllib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields, replace
from numbers import Integral, Real
from pathlib import Path
from typing import Any

# Peak learning rates for a new model.
LEARNING_RATES = {
    "adamw": 3e-3,
    "adam": 3e-3,
    "adafactor": 3e-2,
    "lamb": 3e-2,
    "lion": 5e-4,
    "muon": 1e-2,
    "sgd": 0.2,
}
PRECISIONS = {"float32": "float32", "fp32": "float32", "bfloat16": "bfloat16", "bf16": "bfloat16"}
NARROW = {"int8": "int8", "float8": "float8", "fp8": "float8"}
"""For the large products alone."""
QUANTIZATIONS = ("int8", "nf4")
SCHEDULES = ("cosine", "linear", "constant")
UPDATES = ("sharded", "replicated", "layerwise")
DEFAULT_SIZES = {"width": 128, "layers": 2, "heads": 4}

MOST = {
    "steps": 10**9,
    "lora": 2**10,
    "width": 2**14,
    "layers": 256,
    "heads": 256,
    "context": 2**20,
    "batch": 2**16,
    "microbatches": 2**10,
    "samples": 2**10,
    "max_tokens": 2**20,
    "save_every": 10**9,
    "eval_every": 10**9,
    "keep": 10**4,
}
"""The counts, which start at 1."""


@dataclass(frozen=True)
class Settings:
    """None is what was not given. docs/train.md says what each means."""

    data: Any = None
    eval: Any = None
    encoding: str | None = None
    model: Any = None
    revision: str | None = None
    trust_remote_code: bool | None = None
    tokenizer: Any = None
    chat_template: str | None = None
    add_tokens: list[str] | None = None
    width: int | None = None
    layers: int | None = None
    heads: int | None = None
    dropout: float | None = None
    lora: int | None = None
    lora_alpha: float | None = None
    lora_dropout: float | None = None
    lora_targets: list[str] | None = None
    quantize: str | None = None
    objective: Any = None
    beta: float | None = None
    reward: list[Any] | None = None
    samples: int | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    epochs: float | None = None
    steps: int | None = None
    seed: int | None = None
    context: int | None = None
    batch: int | None = None
    optimizer: Any = None
    learning_rate: float | None = None
    warmup: float | None = None
    schedule: str | None = None
    weight_decay: float | None = None
    clip: float | None = None
    mesh: Any = None
    microbatches: int | None = None
    precision: str | None = None
    update: str | None = None
    check: bool | None = None
    out: Path | None = None
    save_every: int | None = None
    eval_every: int | None = None
    keep: int | None = None
    tensorboard: bool | None = None
    profile: str | None = None

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def over(self, others: "Settings") -> "Settings":
        """With `others` where these are silent. Either way of giving the length replaces both."""
        others = replace(others, steps=None, epochs=None) if self.steps or self.epochs else others
        return Settings(**others.given() | self.given())

    def with_defaults(self, **defaults: Any) -> "Settings":
        return Settings(**defaults | self.given())

    def check_together(self) -> None:
        """Refuse what would be ignored."""
        is_new, given = self.model is None, self.given()
        rules = [
            (self.steps and self.epochs, "--steps and --epochs both say when to stop; give one"),
            (
                is_new and self.lora,
                "--lora adapts a model that is already trained; name one with --from, or drop --lora",
            ),
            (
                self.revision and not isinstance(self.model, str),
                "--revision is for a model on the hub; name one with --from",
            ),
            (
                self.trust_remote_code and not isinstance(self.model, str),
                "--trust-remote-code is for a published model; name one with --from",
            ),
            (self.eval_every and is_none(self.eval), "--eval-every has nothing to score with --eval none; drop either"),
            *(
                (not is_new, f"--{x} sizes a new model, and the one in --from has its own; drop either")
                for x in DEFAULT_SIZES
                if x in given
            ),
            *((not self.lora, f"{flag(x)} needs --lora") for x in given if x.startswith("lora_")),
            (self.quantize and not self.lora, "--quantize is for weights that are not trained, so it needs --lora"),
            *((is_new and not self.out, f"{flag(x)} needs --out, to write into") for x in _OF_A_FOLDER if given.get(x)),
        ]
        if self.optimizer is not None and not isinstance(self.optimizer, str):
            rules += [(x in given, f"your own optimizer is used as it is, so put {x} into it") for x in OF_AN_OPTIMIZER]
        if self.batch and self.microbatches and self.batch % self.microbatches:
            raise ValueError(f"--batch must be a multiple of --microbatches {self.microbatches}, not {self.batch}")
        if message := next((message for is_broken, message in rules if is_broken), None):
            raise ValueError(message)
        if (
            self.out
            and isinstance(self.data, list)
            and str(self.out.resolve()) in [x for x in self.data if isinstance(x, str)]
        ):
            raise ValueError(f"--out {self.out} is also the text to learn from; give it a folder of its own")


OF_AN_OPTIMIZER = ("learning_rate", "warmup", "schedule", "weight_decay", "clip")
_OF_A_FOLDER = ("keep", "save_every", "tensorboard", "profile")
_NAMES = [field.name for field in fields(Settings)]
_IN_FILES = {"model": "from", "data": "files"}


def flag(name: str) -> str:
    return "the data" if name == "data" else f"--{_IN_FILES.get(name, name).replace('_', '-')}"


def is_none(value: object) -> bool:
    return isinstance(value, str) and value == "none"


def read_settings(options: Mapping[str, Any], config: str | os.PathLike[str] | None = None) -> Settings:
    """`options` replace those of the file `config`."""
    if config is None:
        return _checked(options)
    try:
        table = tomllib.loads(Path(config).expanduser().read_text("utf-8-sig"))
        renamed = {key: name for name, key in _IN_FILES.items()}
        from_file = _checked({renamed.get(key, key.replace("-", "_")): value for key, value in table.items()})
    except ValueError as error:
        raise ValueError(f"in {config}: {error}") from None
    return _checked(options).over(from_file)


def as_plain(settings: Settings) -> dict[str, Any]:
    """The settings that JSON and TOML can hold. The user's own objects are left out."""

    def is_plain(value: Any) -> bool:
        return isinstance(value, str | int | float) or (type(value) is list and all(type(x) is str for x in value))

    given = settings.given() | ({"out": str(settings.out.resolve())} if settings.out else {})
    return {name: value for name, value in given.items() if is_plain(value)}


def as_toml(settings: Settings) -> str:
    plain = as_plain(settings)
    lines = [f"# {name} was a Python object." for name in settings.given() if name not in plain]
    lines += [
        f"{_IN_FILES.get(name, name).replace('_', '-')} = {json.dumps(value, ensure_ascii=False)}"
        for name, value in plain.items()
    ]
    return "".join(f"{line}\n" for line in lines)


def choose(option: str, value: str, choices: Iterable[str]) -> str:
    if not isinstance(value, str) or value.lower() not in choices:
        raise ValueError(f"{option} must be one of {', '.join(choices)}, not {value!r}")
    return value.lower()


def parse_steps(text: str | None) -> range:
    if text is None:
        return range(0)
    match = re.fullmatch(r"\s*(\d{1,10})\s*(?:[-:]\s*(\d{1,10})\s*)?", text)
    steps = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
    if not steps or steps[0] < 1:
        raise ValueError(f"--profile takes a step or a range of steps from 1 up, such as 10-12, not {text!r}")
    return steps


def _checked(options: Mapping[str, Any]) -> Settings:
    for name in options:
        if name not in _NAMES:
            hint = "".join(f"; did you mean {near!r}?" for near in difflib.get_close_matches(name, _NAMES, 1))
            raise ValueError(f"there is no setting {name!r}{hint}")
    return Settings(**{name: _READERS[name](flag(name), x) for name, x in options.items() if x is not None})


_Reader = Callable[[str, Any], Any]


def _count(least: int, most: int) -> _Reader:
    def read(option: str, value: Any) -> int:
        if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
            raise ValueError(f"{option} must be a whole number from {least} to {most:,}, not {value!r}")
        return int(value)

    return read


def _number(wanted: str, is_allowed: Callable[[float], bool]) -> _Reader:
    def read(option: str, value: Any) -> float:
        if (
            isinstance(value, bool)
            or not isinstance(value, Real)
            or not math.isfinite(value)
            or not is_allowed(float(value))
        ):
            raise ValueError(f"{option} must be {wanted}, not {value!r}")
        return float(value)

    return read


def _of_type(kind: Any, wanted: str) -> _Reader:
    def read(option: str, value: Any) -> Any:
        if not isinstance(value, kind):
            raise ValueError(f"{option} must be {wanted}, not {value!r}")
        return value

    return read


def _words(separators: str) -> _Reader:
    def read(option: str, value: Any) -> list[str]:
        texts = value if isinstance(value, list | tuple) else [value]
        words = [word for text in texts for word in re.split(separators, _text(option, text)) if word]
        if not words:
            raise ValueError(f"{option} is empty")
        return words

    return read


def _path(value: str | os.PathLike[str]) -> str:
    """Absolute, so that a run resumes from any working folder."""
    return str(Path(value).expanduser().resolve())


def _files(option: str, value: Any) -> Any:
    names = [value] if isinstance(value, str | os.PathLike) else value
    if isinstance(names, list | tuple) and all(isinstance(name, str | os.PathLike) for name in names):
        if not names:
            raise ValueError(f"{option} is empty")
        # Not resolved: a link's own name says how to read it, and a pipe has no other.
        return [os.path.abspath(Path(name).expanduser()) for name in names]
    if isinstance(value, int | float):
        raise ValueError(f"{option} must be files, not {value!r}")
    return value


def _source(option: str, value: Any) -> Any:
    is_folder = isinstance(value, os.PathLike) or (isinstance(value, str) and Path(value).expanduser().is_dir())
    return _path(value) if is_folder else value


def _in_a_file(option: str, value: Any) -> Any:
    file, _, name = value.rpartition(":") if isinstance(value, str) else ("", "", value)
    return f"{_path(file)}:{name}" if file else value.lower() if isinstance(value, str) else value


def _encoding(option: str, value: Any) -> str:
    try:
        codecs.getincrementaldecoder(_text(option, value))
        b"text".decode(value, errors="replace")
    except LookupError:
        raise ValueError(f"--encoding {value} is unknown; try cp1252 or shift_jis") from None
    return str(value)


def _out(option: str, value: Any) -> Path:
    if re.match(r"(s3|gs|https?):/", str(value)):
        raise ValueError("--out must be a local or mounted folder, not a URL")
    out = Path(_any_path(option, value)).expanduser()
    if out.exists() and not out.is_dir():
        raise ValueError(f"--out must be a folder, but {out} is a file")
    return out


def _optimizer(option: str, value: Any) -> Any:
    return value if hasattr(value, "init") and hasattr(value, "update") else choose(option, value, LEARNING_RATES)


def _profile(option: str, value: Any) -> str:
    parse_steps(str(value))
    return str(value)


_text, _any_path = _of_type(str, "a string"), _of_type(str | os.PathLike, "a path")
_READERS: dict[str, _Reader] = {
    **{name: _count(1, most) for name, most in MOST.items()},
    **dict.fromkeys(
        ("epochs", "learning_rate", "lora_alpha", "temperature"), _number("a positive number", lambda x: x > 0)
    ),
    **dict.fromkeys(("beta", "weight_decay", "clip"), _number("0 or more", lambda x: x >= 0)),
    **dict.fromkeys(("dropout", "lora_dropout"), _number("from 0 to less than 1", lambda x: 0 <= x < 1)),
    **dict.fromkeys(("check", "tensorboard", "trust_remote_code"), _of_type(bool, "true or false")),
    "seed": _count(0, 2**32 - 1),
    "warmup": _number("a number of steps, or a share of them below 1", lambda x: 0 <= x < 1 or (x > 0 and x % 1 == 0)),
    "data": _files,
    "eval": lambda option, x: "none" if is_none(x) or (isinstance(x, list) and x == ["none"]) else _files(option, x),
    "encoding": _encoding,
    "model": _source,
    "tokenizer": _source,
    "revision": _text,
    "chat_template": lambda option, x: _path(_any_path(option, x)),
    "add_tokens": _words(r"\s"),
    "lora_targets": _words(r"[\s,]"),
    "objective": _in_a_file,
    "reward": lambda option, x: [_in_a_file(option, each) for each in (x if isinstance(x, list | tuple) else [x])],
    "optimizer": _optimizer,
    "schedule": lambda option, x: choose(option, x, SCHEDULES),
    "precision": lambda option, x: (PRECISIONS | NARROW)[choose(option, x, PRECISIONS | NARROW)],
    "quantize": lambda option, x: choose(option, x, QUANTIZATIONS),
    "update": lambda option, x: choose(option, x, UPDATES),
    "mesh": lambda option, x: x if hasattr(x, "jax_mesh") else _text(option, x),
    "out": _out,
    "profile": _profile,
}
