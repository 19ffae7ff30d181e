"""PyTorch modules through `ml.from_torch`.

python benchmarks/bridge published [NAME ...]    three updates of published weights, against PyTorch's
python benchmarks/bridge depth                   the first step of 32 layers, over that of 4
python benchmarks/bridge plan                    a Gemma of 27B, planned for 8 H100s with no weights
meshloom launch -n 2 -- python benchmarks/bridge race smollm2 | bert | resnet
"""

import os
import sys
from importlib import import_module
from pathlib import Path

if __name__ == "__main__":
    if sys.argv[1:2] not in (["published"], ["depth"], ["plan"], ["race"]):
        sys.exit(__doc__)
    if sys.argv[1] == "race" and hasattr(os, "sched_getaffinity"):
        # One core of this rank's share. JAX sizes its thread pools by it, so it comes before the imports.
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    sys.path[0] = str(Path(__file__).parents[1])
    sys.exit(import_module(f"bridge.{sys.argv[1]}").main(*sys.argv[2:]))
