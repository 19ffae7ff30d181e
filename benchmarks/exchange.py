"""What it costs two processes to agree before a step: the side channel against a device collective.

python benchmarks/exchange.py [--quick]
"""

import os
import statistics
import subprocess
import sys
import time


def measure(rounds):
    import jax
    import numpy as np
    from jax.experimental import multihost_utils

    import meshloom as ml
    from meshloom import _cluster

    ml.initialize()
    ways = {
        "side channel": lambda: _cluster.exchange("step", [1, "int32[8, 64]", None, 1]),
        "process_allgather": lambda: multihost_utils.process_allgather(np.arange(4)),
    }
    seconds = {name: [] for name in ways}
    for _ in range(rounds):
        for name, way in ways.items():
            way()
            start = time.perf_counter()
            for _ in range(20):
                way()
            seconds[name].append((time.perf_counter() - start) / 20)
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    if jax.process_index() == 0:
        for name, median in medians.items():
            print(f"{name:18} {median * 1e6:7.0f} us  {median / medians['process_allgather']:.2f}x")


if __name__ == "__main__":
    if "MESHLOOM_RANK" in os.environ:
        measure(3 if "--quick" in sys.argv else 100)
    else:
        launcher = [sys.executable, "-m", "meshloom", "launch", "-n", "2", "--"]
        sys.exit(subprocess.call([*launcher, sys.executable, *sys.argv], env=os.environ | {"JAX_PLATFORMS": "cpu"}))
