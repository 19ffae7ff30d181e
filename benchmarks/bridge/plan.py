"""Gemma 3's 27B, on the meta device: float32 weights, bfloat16 arithmetic and AdamW, on 8 rows of 4,096 tokens."""

import resource
import time

import jax
import numpy as np
import optax
import torch
import transformers
from bridge import jobs

import meshloom as ml

SIZES = {"vocab_size": 262_208, "hidden_size": 5376, "intermediate_size": 21_504, "num_hidden_layers": 62}
SIZES |= {"num_attention_heads": 32, "num_key_value_heads": 16, "head_dim": 128, "sliding_window": 1024}


def main():
    started, optimizer = time.perf_counter(), optax.adamw(1e-5)
    with torch.device("meta"):
        config = transformers.Gemma3TextConfig(**SIZES, query_pre_attn_scalar=168, use_cache=False)
        module = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    net = ml.from_torch(module, stacked=True, remat=True)
    params = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, np.float32), net.params)
    state, ids = (
        (params, net.buffers, jax.eval_shape(optimizer.init, params)),
        jax.ShapeDtypeStruct((8, 4096), np.int32),
    )
    step = jobs.training(jobs.loss_of(net), optimizer)
    print(ml.plan(step, state, {"input_ids": ids, "labels": ids}, target="h100:8", layouts=net.layouts, compiles=1))
    weights, peak = sum(x.size for x in params.values()), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"{weights / 1e9:.1f}B weights, planned in {time.perf_counter() - started:.0f} s and {peak / 1e6:.2f} GB")
