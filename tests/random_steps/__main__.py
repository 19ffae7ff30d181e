"""Run many random steps, in processes of their own so that an abort is counted too."""

import argparse
import gc
import os
import subprocess
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SEEDS_A_PROCESS = 100


def run_here(seeds):
    sys.path[0] = str(Path(__file__).parents[1])
    import conftest  # noqa: F401
    import jax

    from random_steps.case import Case
    from random_steps.pipeline import Pipeline

    # Both only save time.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    gc.set_threshold(200_000)
    for seed in seeds:
        try:
            (Pipeline if arguments.pipelines else Case)(seed, arguments.dtype).run(arguments.records)
        except Exception:
            print(f"Seed {seed} fails:\n{traceback.format_exc(-2, chain=False)}", file=sys.stderr)
            print("fails", flush=True)
        else:
            print("agrees", flush=True)


def run_apart(seeds):
    """The seeds that fail."""
    if not seeds:
        return []
    command = [sys.executable, os.path.dirname(__file__), str(len(seeds)), "--first", str(seeds[0]), "--here"]
    command += ["--records", arguments.records] if arguments.records else []
    command += ["--dtype", arguments.dtype] + ["--pipelines"] * arguments.pipelines
    verdicts = subprocess.run(command, stdout=subprocess.PIPE, text=True).stdout.split()
    failed, left = [seed for seed, x in zip(seeds, verdicts, strict=False) if x != "agrees"], seeds[len(verdicts) :]
    print(f"Seeds {seeds[0]} to {seeds[0] + len(verdicts) - 1}: {len(failed)} fail", flush=True)
    return failed + list(left[:1]) + run_apart(left[1:])


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("count", type=int)
parser.add_argument("--first", type=int, default=0, help="the first seed")
parser.add_argument("--jobs", type=int, default=1, help="how many processes run at once")
parser.add_argument("--pipelines", action="store_true", help="run steps with layers on stages")
parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
parser.add_argument("--here", action="store_true", help="run in this process")
parser.add_argument(
    "--records", type=Path, help="a folder that keeps one device's results, for a later run on a slower version of JAX"
)
arguments = parser.parse_args()
chosen = range(arguments.first, arguments.first + arguments.count)
if arguments.here:
    run_here(chosen)
else:
    with ThreadPoolExecutor(arguments.jobs) as pool:
        groups = [chosen[start : start + SEEDS_A_PROCESS] for start in range(0, len(chosen), SEEDS_A_PROCESS)]
        failures = [seed for failed in pool.map(run_apart, groups) for seed in failed]
    print(f"{len(chosen) - len(failures)} of {len(chosen)} agree with one device.", *failures)
    sys.exit(bool(failures))
