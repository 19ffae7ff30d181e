"""Compile training steps for TPU slices beside MaxText, with no TPU: python benchmarks/tpu.py [JOB...]

Run it in an environment that has both, so that they share one JAX and libtpu:

    uv pip install --resolution=lowest 'maxtext[tpu]==0.2.5' && uv pip install --no-deps -e .

Nothing is run. Cycles are the compiler's estimates for its own operations; kernels and collectives carry none.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from importlib.metadata import distribution
from pathlib import Path
from typing import NamedTuple

# Nothing may ask a cloud metadata server.
os.environ.update(TPU_SKIP_MDS_QUERY="1", NO_GCE_CHECK="true", DECOUPLE_GCLOUD="TRUE", JAX_PLATFORMS="cpu")
os.environ["ALLOW_MULTIPLE_LIBTPU_LOAD"] = "1"

import jax
import numpy as np
import optax

import meshloom as ml
from meshloom._compiler.report.hlo import find_collectives, instructions
from meshloom._planner.targets.find import find_target
from meshloom._planner.targets.tpus import count_cycles

CHIPS = 256


class Job(NamedTuple):
    model: str
    in_maxtext: str | None
    chip: str
    rows: int
    """On each chip."""
    tokens: int
    remat: object = "qkv"
    stacked: bool = True


JOBS = {
    "7b": Job("llama-2-7b", "llama2-7b", "v5e", 4, 2048),
    "7b-unrolled": Job("llama-2-7b", None, "v5e", 4, 2048, remat=True, stacked=False),
    "8b": Job("llama-3-8b", "llama3-8b", "v6e", 1, 8192),
    "mixtral": Job("mixtral-8x7b", "mixtral-8x7b", "v6e", 1, 4096),
}


def ours(job):
    """The compiled text, and the bytes of arguments and temporaries."""
    model = ml.models.Llama.named(job.model, compute_dtype="bfloat16", stacked=job.stacked, remat=job.remat)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(3e-5, b2=0.95, weight_decay=0.1))

    def state():
        params = model.init(jax.random.key(0))
        return params, optimizer.init(params)

    def step(state, batch):
        loss, grads = jax.value_and_grad(model.loss)(state[0], batch["ids"], segments=batch["segments"])
        updates, slots = optimizer.update(grads, state[1], state[0])
        return (optax.apply_updates(state[0], updates), slots), loss

    mesh = ml.Mesh({"data": CHIPS}, devices=find_target(f"{job.chip}:16x16").devices)
    rows = jax.ShapeDtypeStruct((job.rows * CHIPS, job.tokens + 1), np.int32)
    compiled = ml.Loop(step, state, mesh=mesh, update="layerwise").explain({"ids": rows, "segments": rows}).compiled
    memory = compiled.memory_analysis()
    return compiled.as_text(), memory.argument_size_in_bytes + memory.temp_size_in_bytes


def maxtext(job, folder):
    log = folder / "output.txt"
    if not log.exists():
        settings = (
            f"model_name={job.in_maxtext} compile_topology={job.chip}-{CHIPS} compile_topology_num_slices=1 "
            f"per_device_batch_size={job.rows} max_target_length={job.tokens} remat_policy=save_qkv_proj "
            "use_iota_embed=true dataset_type=synthetic enable_checkpointing=false jax_cache_dir="
        )
        base = distribution("maxtext").locate_file("maxtext/configs/base.yml")
        dump = f"--xla_dump_to={folder} --xla_dump_hlo_as_text --xla_dump_hlo_module_re=train_step"
        command = [sys.executable, "-m", "maxtext.trainers.pre_train.train_compile", base, *settings.split()]
        log.write_text(subprocess.check_output(command, env=os.environ | {"XLA_FLAGS": dump}, text=True))
    sizes = re.findall(r"\b(?:argument|temp)_size_in_bytes=(\d+)", log.read_text())
    (program,) = folder.glob("*after_codegen.txt")
    return program.read_text(), sum(map(int, sizes))


def row(job, contender, text, memory):
    cycles, kernels, sent = count_cycles(text), Counter(), Counter()
    for instruction in instructions(text):
        if "tpu_custom_call" in instruction.text:
            kernels[re.search(r"%([\w-]+)", instruction.text)[1]] += instruction.runs
    # With only a data axis, all that is not a gather of weights is counted for the gradients.
    for collective in find_collectives(text, {"data": CHIPS}):
        sent[collective.kind == "all-gather"] += collective.sent_bytes * collective.count
    figures = " | ".join(f"{figure / 1e9:.2f}" for figure in (cycles, memory, sent[False], sent[True]))
    return f"| {job} | {contender} | {figures} | {', '.join(f'{count} {name}' for name, count in kernels.items())} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"some of {', '.join(JOBS)}; by default, all")
    parser.add_argument("--keep", type=Path, help="a folder for the programs, from which MaxText's are used again")
    options = parser.parse_args()
    if unknown := set(options.jobs) - JOBS.keys():
        parser.error(f"there is no job {min(unknown)!r}")
    print("| Job | | Cycles, billions | Memory, GB | Gradients sent, GB | Weights sent, GB | Kernel calls |")
    print("| --- " * 7 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.jobs or JOBS:
            folder = (options.keep or Path(scratch)) / name
            folder.mkdir(parents=True, exist_ok=True)
            if JOBS[name].in_maxtext:
                print(row(name, "MaxText", *maxtext(JOBS[name], folder)), flush=True)
            text, memory = ours(JOBS[name])
            (folder / "meshloom.txt").write_text(text)
            print(row(name, "Meshloom", text, memory), flush=True)


if __name__ == "__main__":
    main()
