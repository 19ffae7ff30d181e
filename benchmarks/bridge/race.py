"""A step of AdamW in float32, in turns: through `from_torch`, under DDP and FSDP2, and with our own Llama."""

import copy
import tempfile
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import optax
import torch
from bridge import jobs
from speed.race import take_turns
from speed.torch_peers import process_group
from torch.distributed.fsdp import fully_shard

import meshloom as ml
from meshloom._cluster import exchange

RATE, DECAY = 1e-5, 0.01
SHAPES = {"smollm2": (4, 128), "bert": (4, 128), "resnet": (16, 1)}


def ours(name, loss_of, params, buffers, batch):
    optimizer = optax.adamw(RATE, weight_decay=DECAY)
    step, update = jobs.training(loss_of, optimizer), "replicated" if name == "replicated" else "sharded"
    loop = ml.Loop(step, lambda: (params, buffers, optimizer.init(params)), update=update)
    loss, sizes = float(loop.step(batch)), loop.explain().compiled.memory_analysis()
    peak = sizes.argument_size_in_bytes + sizes.output_size_in_bytes + sizes.temp_size_in_bytes
    note = f"peak {(peak - sizes.alias_size_in_bytes) / 2**20:.0f} MiB"
    return SimpleNamespace(peer=name, run=lambda steps: loop.run([batch] * steps), loss=loss, note=note)


def own_llama(batch):
    model, params = ml.models.load(jobs.SMOLLM2, lazy=True)
    return ours("llama", lambda params, _, batch: (model.loss(params, batch["input_ids"]), {}), params, {}, batch)


def theirs(name, module, batch):
    model = copy.deepcopy(module)
    if name == "DDP":
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    else:  # As one unit, which is its quickest form here.
        fully_shard(
            model, mesh=torch.distributed.init_device_mesh("cpu", (jax.process_count(),)), reshard_after_forward=False
        )
    optimizer = torch.optim.AdamW(model.parameters(), RATE, weight_decay=DECAY, fused=True)
    own = {key: torch.tensor(x).chunk(jax.process_count())[jax.process_index()] for key, x in batch.items()}

    def run(steps):
        for _ in range(steps):
            optimizer.zero_grad()
            (loss := model(**own).loss).backward()
            optimizer.step()
        return loss.item()

    # Each rank takes its own mean, and its own batch statistics, so this is only near ours.
    return SimpleNamespace(peer=name, run=run, loss=np.mean(exchange("the loss", run(1))), note="")


def main(name, rounds="5", *forms):
    ml.initialize()
    module, batch = jobs.published(name, *SHAPES[name], side=128)
    runners = []
    with tempfile.TemporaryDirectory() as scratch, process_group(Path(exchange("a folder", scratch)[0], "torch")):
        for form in forms or ("stacked", "default", "llama", "DDP", "FSDP2"):
            if form in ("DDP", "FSDP2"):
                runners.append(theirs(form, module, batch))
            elif form == "llama" and name == "smollm2":
                runners.append(own_llama(batch))
            elif form in ("default", "replicated") or (form == "stacked" and name != "resnet"):
                net = ml.from_torch(module, stacked=form == "stacked")
                runners.append(ours(form, jobs.loss_of(net), net.params, net.buffers, batch))
        for runner in runners:
            runner.step_seconds = []
        take_turns(runners, int(rounds), 1)
    for runner in runners * (jax.process_index() == 0):
        ratio = np.median(np.divide(runner.step_seconds, runners[0].step_seconds))
        print(
            f"{runner.peer}: {np.median(runner.step_seconds):.2f} s, {ratio:.2f} of the first; loss {runner.loss:.4f}",
            runner.note,
        )
