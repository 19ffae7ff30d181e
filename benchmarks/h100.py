"""Compile what `meshloom train` would run on H100s, with no GPU: python benchmarks/h100.py [JOB...]

It needs the extra `gpu-compiler`. Nothing is run: the figures are from the compiler's memory analysis and schedule.
"""

import math
import os
import re
import sys
import tempfile
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from unittest import mock

os.environ.update(TPU_SKIP_MDS_QUERY="1", NO_GCE_CHECK="true", JAX_PLATFORMS="cpu")

import jax
import numpy as np

import meshloom as ml
from meshloom._compiler.report.hlo import instructions
from meshloom._loop.loop import Loop
from meshloom._loop.steps import Steps
from meshloom._planner.targets.find import find_target
from meshloom._train import memory
from meshloom._train.folder import Earlier
from meshloom._train.settings import Settings
from meshloom._train.trainer import Trainer
from meshloom.models._llama.grouped import block_sizes, by_expert

FULL, LORA = {"batch": 8, "context": 4096}, {"batch": 1, "context": 2048, "lora": 16}
JOBS = {
    "overlap": ("llama-3-8b", "data:2,model:4", FULL | {"batch": 2}),
    "overlap-layerwise": ("llama-3-8b", "data:2,model:4", FULL | {"batch": 2, "update": "layerwise"}),
    "full": ("llama-3-8b", "data:8", FULL),
    "float8": ("llama-3-8b", "data:8", FULL | {"precision": "float8"}),
    "lora": ("llama-3-8b", "data:1", LORA),
    "lora-layerwise": ("llama-3-8b", "data:1", LORA | {"update": "layerwise"}),
    "nf4": ("llama-3-8b", "data:1", LORA | {"quantize": "nf4"}),
    "nf4-layerwise": ("llama-3-8b", "data:1", LORA | {"quantize": "nf4", "update": "layerwise"}),
    "mixtral": ("mixtral-8x7b", "data:1,expert:8", LORA | {"batch": 8}),
    "70b": ("llama-3-70b", "data:1", LORA | {"quantize": "nf4"}),
}


def trainer_of(stack, name, axes, options):
    """As for a run that resumes, which reads no weights."""
    mesh = ml.Mesh(axes, devices=find_target(f"h100:{math.prod(map(int, re.findall(r'[0-9]+', axes)))}").devices)
    text = Path(stack.enter_context(tempfile.TemporaryDirectory()), "text.txt")
    text.write_text("some text\n" * 100_000)
    record = {"config": ml.models.Llama.named(name).to_config(), "dtype": "bfloat16", "stacked": True, "end_tokens": []}
    earlier = Earlier({"huggingface": record, "narrow": True, "activations": "bfloat16", "at_random": False})
    # JAX takes three quarters of a card unless it is told otherwise.
    with mock.patch.object(memory, "device_bytes", lambda mesh: 0.75 * 80 * 2**30):
        return Trainer(Settings(data=[str(text)], model=name, mesh=axes, **options), mesh, earlier, stack, print)


def products(text):
    """The arithmetic of the compiled program's products, by the type and the shape of their factors."""
    shapes = dict(re.findall(r"%([\w.\-]+) = (\w+\[[\d,]*\])", text))
    for line, _, runs, *_ in instructions(text):
        if "__cublas" in line:
            out = re.search(r"= \(?\w+\[([\d,]*)\]", line)[1]
            factors = [shapes[name] for name in re.findall(r"%([\w.\-]+)", line.split("custom-call(")[1])[:2]]
            sizes = [[int(size) for size in re.findall(r"\d+", x.split("[")[-1])] for x in (out, *factors)]
            yield factors[0].split("[")[0], sizes, 2 * runs * math.sqrt(math.prod(map(math.prod, sizes)))


def sample_bytes(trainer):
    """The closing sample is stopped where its program would run."""
    compiled = []

    def stop(steps, batch):
        compiled.append(steps.compiled()[0].memory_analysis())
        raise InterruptedError

    with mock.patch.object(Steps, "prepare", stop), mock.patch.object(Loop, "_begin"), suppress(InterruptedError):
        trainer.sample()
    state = trainer.loop.explain().compiled.memory_analysis().argument_size_in_bytes
    return state + compiled[0].temp_size_in_bytes


def show_experts():
    """The rows that Mixtral's experts multiply for 4,096 tokens, as the router grows more uneven."""
    rows, draw = [], np.random.default_rng(0)

    def expert(weights, block, scales):
        jax.debug.callback(lambda: rows.append(len(block)))
        return block

    run = jax.jit(partial(by_expert, expert, block_sizes(1024, 4096), [np.zeros(8)], *np.zeros((2, 8192, 1))))
    for name, evenness in [("even", 1e6), ("uneven", 20), ("very uneven", 1)]:
        ratios = []
        for _ in range(100):
            rows.clear()
            run(draw.multinomial(8192, draw.dirichlet([evenness] * 8)))
            jax.effects_barrier()
            ratios.append(sum(rows) / 8192)
        print(f"experts, {name}: {np.mean(ratios):.2f} times the rows that are needed, at most {max(ratios):.2f}")


def show(job):
    if job == "experts":
        return show_experts()
    with ExitStack() as stack:
        trainer = trainer_of(stack, *JOBS[job])
        report = trainer.loop.explain(trainer.batch(1, 0)[0])
        line = f"{job}: {report.peak_bytes / 2**30:.1f} GiB, and {sample_bytes(trainer) / 2**30:.1f} for the sample"
    if report.collectives:
        hidden = sum(each.sent_bytes * each.count for each in report.collectives if each.hidden)
        line += f", {hidden / report.sent_bytes:.1%} of {report.sent_bytes / 2**30:.1f} GiB sent beside a product"
    if job == "float8":
        # The head is in no block.
        found = [x for x in products(report.compiled.as_text()) if not any(128256 in shape for shape in x[1])]
        narrow, total = sum(flops for kind, _, flops in found if kind.startswith("f8")), sum(x[2] for x in found)
        # Causal attention makes two products, again for the backward pass, and five in that.
        attention = 32 * 9 * FULL["context"] ** 2 * 4096
        line += f", {narrow / total:.1%} of the blocks' products in float8"
        line += f", {narrow / (total + attention):.1%} of their arithmetic with attention"
    print(line, flush=True)
    return trainer, report


if __name__ == "__main__":
    for each in sys.argv[1:] or [*JOBS, "experts"]:
        show(each)
