"""The PyTorch module of a config, with no weights, and with adapters where they are wanted."""

import json
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers


def config_of(text: str, code: str | None) -> Any:
    """`code` is the folder of the model's own Python files, which the user trusts."""
    # A config may name kernels to download and run.
    given = json.loads(text, object_hook=lambda x: {k: v for k, v in x.items() if "_implementation" not in k})
    if code is not None:
        config = transformers.AutoConfig.from_pretrained(code, trust_remote_code=True)
        config.get_text_config().vocab_size = (given.get("text_config") or given)["vocab_size"]
        return config
    if given.get("model_type") not in transformers.CONFIG_MAPPING:
        remedy = "upgrade Transformers"
        if "auto_map" in given:
            remedy = "it has code of its own, which runs only with --trust-remote-code, or trust_remote_code=True"
        raise ValueError(
            f"Transformers {transformers.__version__} has no model_type {given.get('model_type')!r}; {remedy}"
        )
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(given), "utf-8")
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError(f"the model_type {config.model_type!r} is not a causal language model; use ml.from_torch")
    return config


def dropout_rates(config: Any) -> dict[str, float]:
    settings = vars(config.get_text_config()).items()
    return {name: x for name, x in settings if ("dropout" in name or "pdrop" in name) and type(x) in (int, float)}


def without_weights(config: Any, dtype: str, is_trusted: bool) -> Any:
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=getattr(torch, dtype), trust_remote_code=is_trusted
        )
    wide = set(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
    for name, tensor in model.state_dict(keep_vars=True).items():
        if any(part in name for part in wide) and tensor.is_floating_point():
            tensor.data = tensor.data.float()
    return model


def adapt(model: Any, path: str, rank: int, dropout: float) -> None:
    layer = model.get_submodule(path)
    if not isinstance(layer, torch.nn.Linear):
        raise ValueError(f"{path} is no Linear, and takes no adapter; name other targets, as with --lora-targets")
    like = {"bias": False, "device": "meta", "dtype": layer.weight.dtype}
    layer.lora_A = torch.nn.Linear(layer.in_features, rank, **like)
    layer.lora_B = torch.nn.Linear(rank, layer.out_features, **like)

    def add(layer: Any, inputs: Any, result: Any) -> Any:
        return result + layer.lora_B(layer.lora_A(torch.nn.functional.dropout(inputs[0], dropout)))

    layer.register_forward_hook(add)


class Scorer(torch.nn.Module):
    """Logits, or the log-probabilities of targets. With `places`, only those tokens reach the head."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Any, positions: Any, places: Any, targets: Any, temperature: float) -> Any:
        picked = []

        def pick(x: Any) -> Any:
            picked.append(True)
            return x.gather(1, places[..., None].expand(-1, -1, x.shape[-1]))

        head = None if places is None else self.model.get_output_embeddings()
        hook = head and head.register_forward_pre_hook(lambda _, inputs: pick(inputs[0]))
        try:
            more = {} if positions is None else {"position_ids": positions}
            logits = self.model(input_ids=ids, use_cache=False, **more).logits
        finally:
            if hook:
                hook.remove()
        logits = (logits if places is None or picked else pick(logits)).float()
        if targets is None:
            return logits
        flat = (logits / temperature).flatten(0, 1)
        losses = torch.nn.functional.cross_entropy(flat, targets.flatten(), ignore_index=-1, reduction="none")
        return -losses.view(targets.shape)
