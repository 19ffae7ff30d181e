"""From a Llama of Transformers to the end of its first step, each in a new process."""

import subprocess
import sys
import time


def first_step(layers, stacked):
    import numpy as np
    import optax
    import transformers
    from bridge import jobs

    import meshloom as ml

    ml.initialize(cpu_devices=2)
    import jax

    jax.config.update("jax_enable_compilation_cache", False)
    sizes = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    module = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=layers, use_cache=False, **sizes))
    ids, optimizer, started = np.zeros((4, 32), int), optax.adamw(1e-3), time.perf_counter()
    net = ml.from_torch(module, stacked=stacked)
    step = jobs.training(jobs.loss_of(net), optimizer)
    loop = ml.Loop(step, lambda: (net.params, net.buffers, optimizer.init(net.params)), mesh=ml.Mesh("data:2"))
    float(loop.step({"input_ids": ids, "labels": ids}))
    return time.perf_counter() - started


def main(*case):
    if case:
        return print(first_step(int(case[0]), case[1] == "True"))
    for stacked in ("True", "False"):
        few, many = (float(subprocess.check_output([sys.executable, *sys.argv, n, stacked])) for n in ("4", "32"))
        print(f"stacked={stacked}: {few:.1f} s for 4 layers, {many:.1f} s for 32, {many / few:.2f} times", flush=True)
    return None
