"""A run's folder: what an earlier start left there, and the files that make the run stand alone."""

import itertools
import os
import re
import shutil
import warnings
from dataclasses import dataclass, field, replace
from datetime import date
from pathlib import Path
from typing import Any

import jax

from meshloom import _cluster
from meshloom._checkpoint.convert import write_files
from meshloom._checkpoint.io.parallel import together
from meshloom._checkpoint.run.manager import CheckpointManager
from meshloom._checkpoint.run.runs import TRAINING_SUBFOLDER
from meshloom._cluster.recovery.attempt import current_attempt
from meshloom._cluster.recovery.shelf_calls import DistantShelf
from meshloom._train.settings import Settings, as_plain, as_toml, flag, read_settings
from meshloom.models._sources import TOKENIZER_SUBFOLDER

SETTINGS_FILE = "run.toml"
_HEADING = "# Written by meshloom train at each start. Give it, or a copy, to --config.\n"

_FIXED = (
    *("model", "revision", "tokenizer", "chat_template", "add_tokens", "width", "layers", "heads"),
    *("lora", "lora_alpha", "lora_targets", "quantize", "objective", "optimizer", "seed"),
)
"""A change to one of these would make it another run."""
_OF_ONE_START = ("mesh", "check", "profile", "out", "trust_remote_code")
"""The next start may be on another machine, and a folder must not be able to grant trust."""
_UNSAID = ("data", "encoding", "microbatches", "update", "save_every", "eval_every", "keep", "tensorboard")

_runs = itertools.count()


@dataclass(frozen=True)
class Earlier:
    """`notes` are what a run saved beside its newest state, and are empty for a new one."""

    notes: dict[str, Any] = field(default_factory=dict)
    began: date = field(default_factory=date.today)

    @property
    def record(self) -> dict[str, Any] | None:
        return self.notes.get("huggingface")

    @property
    def is_as_released(self) -> bool:
        """Whether it was begun by release 0.1.0, and reads its data as that did."""
        return "train" in self.notes


def read_earlier(out: Path | None) -> Earlier:
    def read() -> Any:
        with warnings.catch_warnings(action="ignore"):  # Resuming gives them again.
            latest = CheckpointManager(out / TRAINING_SUBFOLDER).latest() if out and not jax.process_index() else None
        if latest and not (isinstance(latest.extra, dict) and latest.extra.keys() & {"train", "settings"}):
            raise ValueError(f"{latest.path} was not saved by `meshloom train`; choose another --out")
        return latest.extra if latest else {}

    notes = together("the run's notes", read)[0]
    began = _cluster.exchange("the run's first day", notes.get("began") or date.today().isoformat())[0]
    return Earlier(notes, date.fromisoformat(began))


def kept_settings(settings: Settings) -> dict[str, Any]:
    """For a checkpoint. One of the user's own objects is noted by its name, as a dict."""
    plain = as_plain(settings)
    kept = {name: plain.get(name, {"object": _name_of(value)}) for name, value in settings.given().items()}
    return {name: value for name, value in kept.items() if name not in _OF_ONE_START}


def resumed(settings: Settings, saved: dict[str, Any]) -> tuple[Settings, list[str]]:
    """The run's own settings wherever none is given, and the changes."""
    given = kept_settings(settings)
    for name in saved.keys() - given.keys():
        if isinstance(saved[name], dict):
            raise ValueError(
                f"the run in {settings.out} was given a Python object as {name}; pass it to ml.train again"
            )
    changes = {
        name: f"{flag(name)} was {_shown(saved.get(name))} and is now {_shown(value)}"
        for name, value in given.items()
        if saved.get(name, {"objective": "sft"}.get(name)) != value and name not in _UNSAID
    }
    if not re.fullmatch("[0-9a-f]{40}", settings.revision or ""):  # A branch may have moved. The run stays.
        changes.pop("revision", None)
    is_new = saved.get("model") is None
    fixed = [*_FIXED, *["context"] * is_new, *["eval"] * (saved.get("eval") is None)]
    refuse_changes(settings.out, [change for name, change in changes.items() if name in fixed])
    own = Settings(**{name: value for name, value in saved.items() if not isinstance(value, dict)})
    return Settings(revision=own.revision).over(settings).over(own), list(changes.values())


def restarted(settings: Settings) -> Settings:
    """A run that ended before its first checkpoint starts again as it was, if only its folder is named."""
    file = settings.out and settings.out / SETTINGS_FILE
    if not (file and settings.data is None and settings.model is None and _is_ours(file)):
        return settings
    if "was a Python object" in file.read_text("utf-8"):
        raise ValueError(f"the run in {settings.out} was given Python objects; pass them to ml.train again")
    return settings.over(replace(read_settings({}, file), **dict.fromkeys(_OF_ONE_START)))


def refuse_changes(out: Path | None, changes: list[str]) -> None:
    if changes:
        raise ValueError(f"cannot resume the run in {out}, as {changes[0]}. Change it back, or choose another --out")


def new_folder(model: Any) -> Path:
    """`runs/NAME-1`, or the first such name that is free."""

    def make() -> str | None:
        name = Path(model).name if isinstance(model, str) else type(model[0]).__name__ if model else "model"
        for number in itertools.count(1) if jax.process_index() == 0 else ():
            try:
                (folder := Path("runs", f"{name}-{number}")).mkdir(parents=True)
            except FileExistsError:
                if folder.exists():
                    continue
                raise
            return str(folder)
        return None

    return Path(together("a folder for the run", make)[0])


def folder_of_job(model: Any) -> Path:
    """A new folder at the job's first start, and the same one at each restart. The launchers remember it."""
    attempt = current_attempt()
    assert attempt is not None
    shelf, name = DistantShelf(attempt.shelf, attempt), f"the folder of run {next(_runs)}"
    known = next(filter(None, _cluster.exchange("the run's folder", os.fsdecode(shelf.noted(name)))), None)
    folder = Path(known) if known else new_folder(model)
    shelf.note(name, os.fsencode(folder))
    return folder


def write_settings(out: Path, settings: Settings) -> None:
    """A file of that name which the user wrote stays as it is."""
    file, draft = out / SETTINGS_FILE, out / f".{SETTINGS_FILE}"
    draft.write_text(_HEADING + as_toml(settings), "utf-8")
    draft.replace(file if _is_ours(file) or not file.exists() else file.with_suffix(".used.toml"))


def _is_ours(file: Path) -> bool:
    return file.is_file() and file.read_bytes().startswith(_HEADING.encode())


def write_tokenizer(out: Path, files: dict[str, bytes]) -> None:
    """A copy, so that the run resumes and exports whatever becomes of its source."""
    folder, draft = out / TOKENIZER_SUBFOLDER, out / f".{TOKENIZER_SUBFOLDER}"
    shutil.rmtree(draft, ignore_errors=True)
    if folder.exists():
        present = {
            file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()
        }
        if present == files:
            return
        if not _is_ours(out / SETTINGS_FILE):
            raise ValueError(
                f"{folder} is where the run would keep its tokenizer; move it away, or choose another --out"
            )
        shutil.rmtree(folder)  # That of a start which saved no checkpoint.
    if files:
        draft.mkdir()
        write_files(draft, files)
        draft.replace(folder)


def _name_of(value: Any) -> str:
    """Files and objects that hold the same data are told apart by its fingerprint, and not here."""
    first = value[0] if isinstance(value, list | tuple) and not hasattr(value, "_fields") and value else value
    return getattr(first, "__name__", type(first).__name__)


def _shown(value: Any) -> object:
    return "not given" if value is None else value["object"] if isinstance(value, dict) else value
