"""Transformers' architectures at tiny sizes through `ml.from_torch`: the loss and every gradient against PyTorch's.

    python benchmarks/architectures.py [MODEL_TYPE ...]

Each runs in training mode with no dropout, on one device, and with `net.layouts` on a mesh that divides no size.
"""

import collections
import re
import sys
import warnings

import jax
import numpy as np
import torch
import transformers
from transformers.models.auto import modeling_auto

import meshloom as ml

MESH = "data:2,model:3"
ROWS, TOKENS, VOCABULARY, LAYERS = 5, 11, 67, 4
MOST_WEIGHTS = 3_000_000
SIZES = {
    "vocab_size.*|decoder_vocab_size": VOCABULARY,
    "hidden_size|d_model|n_embd|dim|emb_dim|embed_dim|embedding_size|word_embed_proj_dim|lru_width|hidden_dim": 32,
    ".*intermediate_size.*|.*ffn_dim|d_ff|dff|n_inner|ffn_hidden_size|.*expert_ffn_hidden_size": 40,
    "num_hidden_layers|n_layers?|num_layers|(en|de)coder_layers|num_decoder_layers": LAYERS,
    "num_attention_heads|n_heads?|num_heads|(en|de)coder_attention_heads|linear_num_(key|value)_heads": 4,
    "num_key_value_heads": 2,
    "head_dim|d_kv|v_head_dim|qk_(no|ro)pe_head_dim|(kv|q)_lora_rank|linear_(key|value)_head_dim|mamba_d_head": 8,
    "hidden_size_per_layer_input|global_head_dim|index_head_dim": 8,
    "mamba_n_heads|mamba_num_heads": 8,
    "num_experts|num_local_experts|n_routed_experts|moe_num_experts|rotary_dim|sliding_window|state_size": 4,
    "mamba_d_state|(mamba_)?chunk_size|attention_chunk_size|index_n_heads": 4,
    # Every token. Among fewer there are equal scores, and PyTorch does not say which of those topk takes.
    "index_topk": 16,
    "num_experts_per_tok|moe_k|moe_topk": 2,
    "n_group|topk_group|n_groups|mamba_n_groups|first_k_dense_replace": 1,
    "max_position_embeddings|n_positions|max_seq_len": 64,
    "num_kv_shared_layers|(pad|decoder_start)_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
ZEROED = ".*(dropout|pdrop|drop_path|layerdrop|jitter|mask_time_prob|drop_connect).*"
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 2], "num_stages": 2, "image_size": 32}
PICTURES = {"image_size": 32, "patch_size": 8}
WAVES = {"conv_dim": [8, 8], "conv_stride": [5, 2], "conv_kernel": [10, 3], "num_conv_pos_embeddings": 8}
WAVES |= {"num_conv_pos_embedding_groups": 2, "classifier_proj_size": 8}
DEFAULTS = {}
ENCODERS = "albert bert convbert deberta deberta-v2 distilbert electra ernie esm fnet modernbert mpnet roberta"
OTHERS = {
    "AutoModelForMaskedLM": dict.fromkeys(ENCODERS.split(), DEFAULTS),
    "AutoModelForSeq2SeqLM": dict.fromkeys(
        ["bart", "m2m_100", "marian", "mbart", "mt5", "pegasus", "t5", "umt5"], DEFAULTS
    ),
    "AutoModelForImageClassification": {
        **dict.fromkeys(["beit", "data2vec-vision", "dinov2", "ijepa", "vit"], PICTURES),
        **dict.fromkeys(["convnext", "convnextv2", "resnet"], STAGES),
        "regnet": STAGES | {"groups_width": 4},
        "mobilenet_v1": {"depth_multiplier": 0.125},
        "swin": {"image_size": 32, "embed_dim": 8, "depths": [2, 2], "num_heads": [2, 2], "window_size": 2},
        "swinv2": {"image_size": 32, "embed_dim": 8, "depths": [2, 2], "num_heads": [2, 2], "window_size": 2},
    },
    "AutoModelForAudioClassification": dict.fromkeys(["hubert", "unispeech", "wav2vec2", "wavlm"], WAVES),
    "AutoModelForSpeechSeq2Seq": {
        "whisper": {"num_mel_bins": 8, "max_source_positions": 10},
        "speech_to_text": {"input_feat_per_channel": 8, "conv_channels": 16},
    },
}
MORE = {
    "dots1": {"n_shared_experts": 1},
    "esm": {"vocab_size": VOCABULARY, "pad_token_id": 0},
    "falcon_h1": {"mamba_d_ssm": 64},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]], "window_size": 4},
    "hunyuan_v1_dense": {"head_dim": 8},
    "hunyuan_v1_moe": {"head_dim": 8},
    "t5": {"decoder_start_token_id": 0},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}
CAUSAL = "AutoModelForCausalLM"
CASES = [(CAUSAL, name) for name in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES]
CASES += [(task, name) for task, names in OTHERS.items() for name in names]


def shrunk(config):
    """The settings that make it tiny."""
    settings = {}
    for name, value in vars(config).items():
        size = next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, name)), None)
        if isinstance(value, transformers.PreTrainedConfig):
            settings[name] = type(value)(**shrunk(value))
        elif size is not None and (type(value) is int or (value is None and re.search("expert|token_id|rank", name))):
            settings[name] = size
        elif re.fullmatch(ZEROED, name) and isinstance(value, float):
            settings[name] = 0.0
    if "kv_lora_rank" in settings:
        settings |= {"num_key_value_heads": 4}
    return settings | {name: flag for name, flag in {"use_cache": False}.items() if hasattr(config, name)}


def tiny(task, name):
    torch.manual_seed(0)
    kind = transformers.CONFIG_MAPPING[name]
    config = kind(**shrunk(kind()) | OTHERS.get(task, {}).get(name, {}) | MORE.get(name, {}))
    if task == CAUSAL and hasattr(config, "is_decoder"):
        config.is_decoder = True
    make = getattr(transformers, task).from_config
    with torch.device("meta"):
        if sum(x.numel() for x in make(config).parameters()) > MOST_WEIGHTS:
            raise ValueError("it is still large")
    model = make(config, dtype=torch.float32).train()
    # As they begin, many weights are zero or one, and a wrong use of them would not show.
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.05 * torch.randn_like(weight)
    return model


def batch_for(task, name):
    random = np.random.default_rng(0)
    ids, classes = random.integers(3, VOCABULARY, (ROWS, TOKENS)), np.arange(ROWS) % 2
    if task == "AutoModelForImageClassification":
        return {"pixel_values": random.normal(size=(ROWS, 3, 32, 32)).astype("f"), "labels": classes}
    if task == "AutoModelForAudioClassification":
        return {"input_values": random.normal(size=(ROWS, 200)).astype("f"), "labels": classes}
    if task == "AutoModelForSpeechSeq2Seq":
        shape = (ROWS, 8, 20) if name == "whisper" else (ROWS, 20, 8)
        return {"input_features": random.normal(size=shape).astype("f"), "labels": ids}
    if task == CAUSAL:
        return {"input_ids": ids, "labels": ids.copy()}
    is_real = np.arange(TOKENS) < np.arange(TOKENS - ROWS + 1, TOKENS + 1)[:, None]
    return {"input_ids": ids, "attention_mask": is_real.astype(int), "labels": np.where(is_real, ids, -100)}


def disagreement(expected, found):
    """Each gradient must be within 0.2% of its norm, apart from noise at 1e-5 of the largest one's."""
    if not np.isclose(found[0], expected[0], rtol=1e-4):
        return f"the loss is {found[0]}, not {expected[0]}"
    noise = 1e-5 * max(map(np.linalg.norm, expected[1].values()))
    for name, gradient in expected[1].items():
        if not (error := np.linalg.norm(found[1][name] - gradient)) <= 2e-3 * np.linalg.norm(gradient) + noise:
            return f"the gradient of {name} is off by {error:.3g} in {np.linalg.norm(gradient):.3g}"
    return None


def outcome(task, name):
    """One of a few words, and the reason."""
    try:
        model, batch = tiny(task, name), batch_for(task, name)
        net = ml.from_torch(model)
        loss = model(**{key: torch.tensor(x) for key, x in batch.items()}).loss
        loss.backward()
        weights = {key: model.get_parameter(key) for key in net.params}
        expected = (
            loss.item(),
            {k: (torch.zeros_like(x) if x.grad is None else x.grad).numpy() for k, x in weights.items()},
        )
        if not all(np.isfinite(x).all() for x in jax.tree.leaves(expected)):
            raise ValueError("PyTorch's own gradient is not finite")
    except Exception as error:
        return "not built", repr(error)

    def step(state, batch):
        loss, gradients = jax.value_and_grad(lambda params: net.apply(params, state[1], **batch)[0].loss)(state[0])
        return (gradients, state[1]), loss

    try:
        state = net.params, net.buffers
        (gradients, _), loss = jax.jit(step)(state, batch)
        if wrong := disagreement(expected, (loss, gradients)):
            return "WRONG", wrong
        loop = ml.Loop(step, state, mesh=ml.Mesh(MESH), layouts=net.layouts)
        loss = loop.step(batch)
        if wrong := disagreement(expected, (loss, loop.state[0])):
            return "WRONG", f"on the mesh, {wrong}"
    except Exception as error:
        try:
            torch.export.export(model, (), {key: torch.tensor(x) for key, x in batch.items()})
        except Exception:
            return "not exported", str(error)
        return "refused" if isinstance(error, NotImplementedError) else "failed", repr(error)
    return "equal", ""


def main(names):
    ml.initialize(cpu_devices=6)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    found = collections.defaultdict(list)
    for task, name in CASES:
        if not names or name in names:
            word, reason = outcome(task, name)
            print(task.removeprefix("AutoModelFor"), name, word, " ".join(reason.split())[:400], sep=" | ", flush=True)
            found[task, word].append(name)
            jax.clear_caches()
    for (task, word), each in sorted(found.items()):
        print(f"\n{task}, {word}, {len(each)}: {', '.join(each)}")
    return any(word in ("WRONG", "failed") for _, word in found)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
