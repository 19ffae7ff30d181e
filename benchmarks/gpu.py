"""Race Meshloom on one GPU against plain `jit`, and against Transformers with PEFT under `torch.compile`:

    python benchmarks/gpu.py            # a Llama of 1.1B weights; needs about 45 GB
    python benchmarks/gpu.py --tiny     # the same code at a size for any processor

Nothing is downloaded. All start from the same random weights, compute in bfloat16, and use AdamW in float32.
"""

import argparse
import os

# PyTorch needs its part of the card.
os.environ.update(XLA_PYTHON_CLIENT_ALLOCATOR="cuda_async", XLA_PYTHON_CLIENT_PREALLOCATE="false", HF_HUB_OFFLINE="1")

import gc
import tempfile
from functools import partial
from importlib.util import find_spec
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
from speed.race import take_turns

import meshloom as ml
from meshloom._ops.attention import cudnn, plain
from meshloom._ops.attention.band import Band
from meshloom._ops.attention.choice import fused_for, has_cudnn
from meshloom._ops.attention.operands import Operands
from meshloom._ops.attention.trial import both_passes

RATE, DECAY, RANK = 1e-4, 0.01, 16
FULL = SimpleNamespace(sizes=(32000, 2048, 2048, 22, 32), options={"kv_heads": 4, "hidden": 5632}, rounds=7, steps=4)
TINY = SimpleNamespace(sizes=(64, 16, 32, 1, 2), options={"kv_heads": 1, "hidden": 48}, rounds=1, steps=1)


def runner(name, step):
    """`step` gives a loss that may still be on its way. The second shows that the first update was the same."""
    run = lambda steps: float([step() for _ in range(steps)][-1])  # noqa: E731
    return SimpleNamespace(peer=name, run=run, losses=[run(1), run(1)], step_seconds=[])


def in_jax(name, folder, ids, is_lora):
    model, params = ml.models.load(folder, compute_dtype="bfloat16")
    optimizer, lora = optax.adamw(RATE, weight_decay=DECAY), ml.models.LoRA(RANK)
    frozen = jax.tree.map(lambda x: x.astype(jnp.bfloat16), params) if is_lora else None
    trained = lora.init(params) if is_lora else params

    def step(state, ids):
        frozen, trained, slots = state
        loss, grads = jax.value_and_grad(lambda x: model.loss(lora.apply(frozen, x) if is_lora else x, ids))(trained)
        updates, slots = optimizer.update(grads, slots, trained)
        return (frozen, optax.apply_updates(trained, updates), slots), loss

    if name == "Meshloom":
        loop = ml.Loop(step, lambda: (frozen, trained, optimizer.init(trained)), mesh=ml.Mesh("data:1"))
        return runner(name, partial(loop.step, ids))
    held, compiled = [jax.device_put((frozen, trained, optimizer.init(trained)))], jax.jit(step, donate_argnums=0)

    def once():
        held[0], loss = compiled(held[0], ids)
        return loss

    return runner(name, once)


def in_pytorch(name, folder, ids, is_lora):
    import peft
    import torch
    import transformers

    device, dtype = "cuda" if jax.default_backend() == "gpu" else "cpu", torch.bfloat16 if is_lora else torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation="sdpa")
    if is_lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules="all-linear"))
    trained = [weight for weight in model.to(device).train().parameters() if weight.requires_grad]
    optimizer, ids = torch.optim.AdamW(trained, RATE, weight_decay=DECAY, fused=True), torch.tensor(ids, device=device)
    # Inductor takes minutes to write code for a processor.
    compiled = torch.compile(model, backend="inductor" if device == "cuda" else "eager")

    def once():
        with torch.autocast(device, torch.bfloat16):
            loss = compiled(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return runner(name, once)


def race_steps(size, folder, is_lora):
    """One peer at a time shares the card with us."""
    ids = np.random.default_rng(0).integers(0, size.sizes[0], (2, size.sizes[1]))
    ours, peers = in_jax("Meshloom", folder, ids, is_lora), {"plain jit": in_jax, "torch.compile": in_pytorch}
    for name, make in peers.items():
        if make is in_pytorch and not find_spec("peft"):
            print(f"  {name}: not run, since PEFT is not installed; the `benchmarks` extra has it")
            continue
        peer, ours.step_seconds = make(name, folder, ids, is_lora), []
        np.testing.assert_allclose(peer.losses, ours.losses, rtol=0.02, err_msg="The losses differ")
        take_turns([ours, peer], size.rounds, size.steps)
        ratio, rate = (
            np.median(np.divide(peer.step_seconds, ours.step_seconds)),
            ids.size / np.median(ours.step_seconds),
        )
        print(f"  {name}: Meshloom is {ratio:.2f} times as fast, at {rate:,.0f} tokens a second", flush=True)
        del peer
        gc.unfreeze()
        gc.collect()
        if make is in_pytorch:
            import torch

            torch.cuda.empty_cache()


def time_attention(size):
    _, tokens, width, _, heads = size.sizes
    shapes = [(2, tokens, count, width // heads) for count in (heads, *[size.options["kv_heads"]] * 2)]
    operands = Operands(*(jax.random.normal(jax.random.key(i), x, jnp.bfloat16) for i, x in enumerate(shapes)))
    kernels, band, platform = {"plain blocks": plain}, Band(0, None), jax.default_backend()
    kernels |= {"cuDNN": cudnn} if has_cudnn(platform, operands, band) else {}
    kernels |= {"our own kernel": own.load()} if (own := fused_for(platform, operands)) else {}

    def summed(kernel, operands):
        return sum(x.sum() for x in both_passes(kernel, band, 0.1, operands, operands.q))

    runners = [runner(name, partial(jax.jit(partial(summed, each)), operands)) for name, each in kernels.items()]
    take_turns(runners, size.rounds, 5 * size.steps)
    for each in runners:
        print(f"  {each.peer}: {1e3 * np.median(each.step_seconds):.2f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tiny", action="store_true")
    size = TINY if parser.parse_args().tiny else FULL
    if size is FULL and jax.default_backend() != "gpu":
        raise SystemExit("JAX finds no GPU. Give --tiny to try the command on a processor.")
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}\nCausal attention, forwards and backwards")
    time_attention(size)
    with tempfile.TemporaryDirectory() as folder:
        model = ml.models.Llama(*size.sizes, **size.options)
        ml.models.save(model, jax.device_get(model.init(jax.random.key(0))), folder, dtype="bfloat16")
        for is_lora in (False, True):
            print("LoRA" if is_lora else "All weights")
            race_steps(size, folder, is_lora)


if __name__ == "__main__":
    main()
