"""Where a model comes from: the hub, a folder that Transformers reads, or a training run."""

import os
from functools import cached_property
from pathlib import Path

from meshloom._checkpoint.convert import open_any, under
from meshloom._checkpoint.errors import CheckpointError
from meshloom._checkpoint.format import manifest
from meshloom._checkpoint.importers import safetensors_files
from meshloom._checkpoint.importers.libraries import Opened
from meshloom._checkpoint.importers.tensors import Tensor
from meshloom._checkpoint.run.runs import TRAINING_SUBFOLDER
from meshloom.models._files import TOKENIZER_FILES, fetch, fetch_config
from meshloom.models._merging import merged, published
from meshloom.models._registry import family_for

TOKENIZER_SUBFOLDER = "tokenizer"
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"


class Published:
    """Only `config.json` is downloaded at first. All else then comes from the same commit."""

    def __init__(self, name: str | os.PathLike[str], revision: str | None = None) -> None:
        self.name, folder = name, fetch(name, "config.json", revision=revision)
        # The hub's client names a snapshot's folder by its commit.
        self.revision = None if Path(name).expanduser().is_dir() else folder.name
        self.config = fetch_config(folder, name)
        self.dtype: str = self.config.get("dtype") or self.config.get("torch_dtype") or "float32"
        """The type that the model came in."""

    def tokenizer_folder(self) -> Path | None:
        return fetch(self.name, "config.json", *TOKENIZER_FILES, revision=self.revision)

    def code_folder(self) -> str:
        return str(fetch(self.name, "config.json", "*.py", revision=self.revision))

    def tensors(self) -> dict[str, Tensor]:
        return safetensors_files.read(self._weights_file, mapped=True)

    @cached_property
    def _weights_file(self) -> Path:
        folder = fetch(self.name, _INDEX, "model*.safetensors", revision=self.revision)
        file = next((folder / name for name in (_WEIGHTS, _INDEX) if (folder / name).exists()), None)
        if file is None:
            raise FileNotFoundError(f"{folder} has no {_WEIGHTS}; save the model in the safetensors format")
        return file.absolute()


class Trained:
    """The model in a checkpoint of `meshloom train`. `record` is what the run saved about it."""

    revision = None

    def __init__(self, opened: Opened, prefix: str | None = None) -> None:
        record = opened.huggingface
        config = record.get("config") if isinstance(record, dict) else None
        if record is None or not isinstance(config, dict):
            raise CheckpointError(
                f"{opened.path} records no model configuration, as those of `meshloom train` do. "
                "Use `meshloom checkpoint convert --to safetensors` for the arrays alone."
            )
        self.name, self.record, self.config, self.family = opened.path, record, config, family_for(config)
        self._leaves, self._prefix = opened.tensors, prefix or record.get("prefix")
        self._model = self.family.model.from_config(config, stacked=bool(record.get("stacked")))

    @cached_property
    def dtype(self) -> str:
        """Release 0.1.0 left it to the base model."""
        if "dtype" in self.record or not self.record.get("source"):
            return self.record.get("dtype", "float32")
        try:
            return Published(self.record["source"]).dtype
        except (OSError, ImportError):
            return "float32"

    def tokenizer_folder(self) -> Path | None:
        """The run's own copy, or for a checkpoint that has left its run, the base model's."""
        checkpoints = Path(self.name).absolute().parent
        own = checkpoints.with_name(TOKENIZER_SUBFOLDER) if checkpoints.name == TRAINING_SUBFOLDER else None
        if own and own.is_dir():
            return own
        if self.record.get("own_tokenizer"):
            raise CheckpointError(
                f"{self.name} was trained with a tokenizer of its own, which is in its run's folder "
                f"{TOKENIZER_SUBFOLDER}/; put the checkpoint back in {TRAINING_SUBFOLDER}/ beside that"
            )
        if not (source := self.record.get("source")):
            return None
        if is_run(source):
            return open_source(source).tokenizer_folder()
        return fetch(source, "config.json", *TOKENIZER_FILES, revision=self.record.get("revision"))

    def code_folder(self) -> str:
        return open_source(self.record["source"], self.record.get("revision")).code_folder()

    def adapters(self) -> dict[str, Tensor]:
        """With the weights, if any, that were trained beside them."""
        name = self.record.get("adapters")
        return published(self.family, self._model, under(self._leaves, name)) if name else {}

    def tensors(self) -> dict[str, Tensor]:
        weights = published(self.family, self._model, under(self._leaves, self._prefix))
        lora = self.record.get("lora")
        tensors = merged(self.family, weights | self.adapters(), lora["alpha"] / lora["rank"] if lora else 1.0)
        return tensors if self.record.get("has_code") else self.family.as_saved(self._model, tensors)


Source = Published | Trained


def is_run(name: str | os.PathLike[str]) -> bool:
    folder = Path(name).expanduser()
    has_state = (folder / TRAINING_SUBFOLDER).is_dir() or (folder / manifest.NAME).is_file()
    return has_state and not (folder / "config.json").exists()


def open_source(name: str | os.PathLike[str], revision: str | None = None) -> Source:
    if revision is not None and Path(name).expanduser().is_dir():
        raise ValueError(f"a revision is for a model on the hub, and {name} is a folder; drop it")
    return Trained(open_any(str(Path(name).expanduser()))) if is_run(name) else Published(name, revision)
