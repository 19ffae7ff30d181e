"""Published models with a batch for each, and the step that trains them."""

import jax
import numpy as np
import optax
import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def resnet18():
    """timm's weights, in Transformers' module of the same layers."""
    sizes = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "num_labels": 1000}
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(layer_type="basic", **sizes))

    def place(name):
        parts = name.split(".")
        if parts[0] == "fc":
            return f"classifier.1.{parts[-1]}"
        kind = "convolution" if "conv" in parts[-2] or parts[-3:-1] == ["downsample", "0"] else "normalization"
        if len(parts) == 2:
            return f"resnet.embedder.embedder.{kind}.{parts[-1]}"
        layer = "shortcut" if "downsample" in parts else f"layer.{int(parts[2][-1]) - 1}"
        return f"resnet.encoder.stages.{int(parts[0][-1]) - 1}.layers.{parts[1]}.{layer}.{kind}.{parts[-1]}"

    stored = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    model.load_state_dict({place(name): x for name, x in stored.items()})
    return model


def published(name, rows, tokens, side=224):
    """The module, in training mode but for its dropout, and a batch."""
    random = np.random.default_rng(0)
    ids = random.integers(1000, 20_000, (rows, tokens))
    pictures = {"pixel_values": random.normal(size=(rows, 3, side, side)).astype("f"), "labels": ids[:, 0] % 1000}
    is_real = (np.arange(tokens) < tokens - np.arange(rows)[:, None]).astype(int)
    texts = {"input_ids": ids, "attention_mask": is_real, "labels": np.where(is_real, ids, -100)}
    speech = {"input_features": random.normal(size=(rows, 80, 3000)).astype("f"), "labels": ids}
    task, source, batch = {
        "resnet": (None, None, pictures),
        "vit": ("ImageClassification", "google/vit-base-patch16-224", pictures),
        "whisper": ("SpeechSeq2Seq", "openai/whisper-tiny", speech),
        "t5": ("Seq2SeqLM", "google-t5/t5-small", texts),
        "distilbert": ("MaskedLM", "distilbert/distilbert-base-uncased", texts),
        "bert": ("MaskedLM", "google-bert/bert-base-uncased", texts),
        "smollm2": ("CausalLM", SMOLLM2, {"input_ids": ids, "labels": ids.copy()}),
    }[name]
    if task is None:
        return resnet18().train(), batch
    config = transformers.AutoConfig.from_pretrained(source)
    config.update({key: 0.0 for key, x in vars(config).items() if "dropout" in key and x} | {"use_cache": False})
    kind = getattr(transformers, f"AutoModelFor{task}")
    return kind.from_pretrained(source, config=config, dtype=torch.float32).train(), batch


def training(loss_of, optimizer):
    """`loss_of` gives the loss and the buffers. The state is the parameters, the buffers and the slots."""

    def step(state, batch):
        params, buffers, slots = state
        (loss, buffers), gradients = jax.value_and_grad(loss_of, has_aux=True)(params, buffers, batch)
        updates, slots = optimizer.update(gradients, slots, params)
        return (optax.apply_updates(params, updates), buffers, slots), loss

    return step


def loss_of(net):
    def loss(params, buffers, batch):
        result, buffers = net.apply(params, buffers, **batch)
        return result.loss, buffers

    return loss
