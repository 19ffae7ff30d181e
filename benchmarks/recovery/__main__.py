"""Faults and recovery, with hosts as network namespaces. It needs Linux, `ip`, and the right to make namespaces.

python benchmarks/recovery soak --faults 200
python benchmarks/recovery restart [--size tenfold]
python benchmarks/recovery cost
python benchmarks/recovery useful [--disk]
"""

import argparse
import os
import sys

import timing
from hosts import isolate
from soak import soak

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("what", choices=["soak", "restart", "cost", "useful"])
parser.add_argument("--faults", type=int, default=200)
parser.add_argument("--per-run", type=int, default=10, help="the most faults in one run of the soak test")
parser.add_argument("--lanes", type=int, default=3, help="its runs at a time")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--python", type=os.path.abspath, default=sys.executable, help="its interpreter")
parser.add_argument("--size", choices=timing.SIZES, default="reference")
parser.add_argument("--rounds", type=int, default=2)
parser.add_argument("--minutes", type=int, default=3)
parser.add_argument("--disk", action="store_true", help="save every 150 steps, and take no snapshot")
options, folder = parser.parse_args(), isolate()
print(f"The logs are in {folder}", file=sys.stderr)
if options.what == "soak":
    sys.exit(0 if soak(options, folder) else 1)
elif options.what == "restart":
    timing.restart(folder, options.size, options.rounds)
elif options.what == "cost":
    timing.cost(folder, 60 * options.minutes)
else:
    timing.useful(folder, "--save-every 150" if options.disk else "--when-due", options.minutes)
