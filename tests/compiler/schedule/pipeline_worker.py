"""One process of a pipeline: python pipeline_worker.py MESH DEVICES"""

import runpy
import sys
from pathlib import Path

import meshloom as ml

sys.path[0] = str(Path(__file__).parents[2])
ml.initialize(cpu_devices=int(sys.argv[2]))
tests = runpy.run_path(str(Path(__file__).with_name("test_pipelines.py")))
step, state = tests["language_job"](4, 3)
batches = tests["language_batches"](12)
report = tests["assert_equal_to_one_device"](step, state, batches, sys.argv[1], layouts=tests["STAGED"])
print(f"bubble={report.bubble}")
