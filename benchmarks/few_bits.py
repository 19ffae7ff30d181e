"""The held-out loss of SmolLM2 after 200 steps of LoRA, in each narrow type: python benchmarks/few_bits.py [RUN...]"""

import sys
import tempfile

from tuning import jobs

import meshloom as ml

RUNS = {
    "plain": {"precision": "float32"},
    "int8": {"precision": "int8"},
    "float8": {"precision": "float8"},
    "nf4": {"precision": "float32", "quantize": "nf4"},
}
HELD_OUT = 24

if __name__ == "__main__":
    records = [x for x in jobs.records("sft", 1000) if len(str(x)) < 330]
    job = {"model": jobs.MODEL, "lora": jobs.RANK, "steps": 200, "batch": 1, "context": 128, "learning_rate": 1e-3}
    for name in sys.argv[1:] or RUNS:
        with tempfile.TemporaryDirectory() as out:
            run = ml.train(records[HELD_OUT:], eval=records[:HELD_OUT], out=out, **job, **RUNS[name])
            print(f"{name}: {run.summary['held_out_loss']:.4f}", flush=True)
