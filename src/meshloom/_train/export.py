"""A run's checkpoint as a model that is ready to serve, or as an adapter for PEFT."""

import json
from pathlib import Path
from typing import Any

from meshloom._checkpoint.convert import Export
from meshloom._checkpoint.errors import CheckpointError
from meshloom._checkpoint.importers.libraries import Opened
from meshloom._train.base import end_tokens
from meshloom._train.data.tokenizer import ModelTokenizer, has_tokenizer
from meshloom.models._files import as_json, code_files, tokenizer_files
from meshloom.models._merging import peft_settings
from meshloom.models._save import for_transformers, stored_as
from meshloom.models._sources import Trained

_GENERATION = "generation_config.json"


def export_of(opened: Opened, to: str, prefix: str | None, dtype: str | None) -> Export:
    run = Trained(opened, prefix)
    notes: tuple[str, ...] = ()
    try:
        folder = run.tokenizer_folder()
    except (OSError, ImportError) as error:
        if isinstance(error, CheckpointError):
            raise
        folder, notes = None, (f"wrote no tokenizer files: {error}",)
    files, config = tokenizer_files(folder), run.config
    try:
        ends = _end_tokens(run, folder)
    except (ValueError, ImportError) as error:
        ends, notes = [], (f"the model may not stop at the end of its turn, as the token for that is unknown: {error}",)
    if ends:
        listed: Any = ends if ends[1:] else ends[0]
        own = {name: config[name] for name in ("bos_token_id", "pad_token_id") if config.get(name) is not None}
        generation = json.loads(files[_GENERATION]) if _GENERATION in files else own
        # With that mark, Transformers takes the file for a copy of the model's settings.
        generation.pop("_from_model_config", None)
        files[_GENERATION], config = as_json(generation | {"eos_token_id": listed}), config | {"eos_token_id": listed}
    if to == "peft":
        is_quantized = any(name.endswith("/weight/codes") for name in opened.tensors)
        notes += (
            "the adapter was trained beside quantized weights; --to huggingface merges it with those",
        ) * is_quantized
        return _adapter(run, files, dtype)._replace(notes=notes)
    files |= code_files(run.code_folder() if run.record.get("has_code") else None)
    return for_transformers(config, run.tensors(), files, dtype or run.dtype)._replace(notes=notes)


def _end_tokens(run: Trained, folder: Path | None) -> list[int]:
    if "end_tokens" in run.record or folder is None or not has_tokenizer(folder):
        return run.record.get("end_tokens", [])
    model = run.family.model.from_config(run.config)  # Release 0.1.0 did not note them.
    return end_tokens(ModelTokenizer.load(folder, folder), getattr(model, "end_tokens", ()), model.vocabulary)


def _adapter(run: Trained, files: dict[str, bytes], dtype: str | None) -> Export:
    if not (adapters := run.adapters()):
        raise CheckpointError(f"{run.name} was trained without --lora, so it has no adapter. Use --to huggingface.")
    if run.record.get("is_from_run"):
        raise CheckpointError(
            f"{run.name} adapts the model of another run, which PEFT cannot load. Use --to huggingface."
        )
    settings = peft_settings(run.family, adapters)
    lora = run.record.get("lora") or {"alpha": settings["r"], "dropout": 0.0}
    settings |= {"lora_alpha": lora["alpha"], "lora_dropout": lora["dropout"]}
    settings |= {"base_model_name_or_path": run.record.get("source"), "revision": run.record.get("revision")}
    tensors = {f"base_model.model.{name}": tensor for name, tensor in adapters.items()}
    return Export(
        "adapter_model", stored_as(dtype or "float32", tensors), files | {"adapter_config.json": as_json(settings)}
    )
