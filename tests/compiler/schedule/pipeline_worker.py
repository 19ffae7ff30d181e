"""One process of a pipeline: python pipeline_worker.py MESH DEVICES"""

import sys
from pathlib import Path

import meshloom as ml

sys.path[0] = str(Path(__file__).parents[2])
ml.initialize(cpu_devices=int(sys.argv[2]))

from oracle import assert_equal_to_one_device  # noqa: E402
from pipeline_jobs import STAGED, language_batches, language_job  # noqa: E402

stages = ml.Mesh(sys.argv[1]).shape["stage"]
for name, job in {"bubble": language_job(4, 3), "interleaved": language_job(2 * stages, stages)}.items():
    print(f"{name}={assert_equal_to_one_device(*job, language_batches(12), sys.argv[1], layouts=STAGED).bubble}")
