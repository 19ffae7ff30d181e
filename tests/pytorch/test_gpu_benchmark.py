"""The race for GPUs, at a size for a processor. It fails if the contenders' losses differ."""

import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("peft")
pytestmark = pytest.mark.pytorch


def test_every_contender_runs():
    command = [sys.executable, Path(__file__).parents[2] / "benchmarks" / "gpu.py", "--tiny"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("times as fast") == 4 and "plain blocks" in done.stdout
