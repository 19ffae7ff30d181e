import random
import subprocess
import sys
from pathlib import Path

import pytest

import meshloom as ml

pytestmark = pytest.mark.processes


@pytest.mark.filterwarnings("ignore:skipping the checkpoint.*interrupted")
@pytest.mark.slow
def test_killed_at_50_moments_the_newest_commit_restores_and_saving_goes_on(tmp_path):
    rng = random.Random(0)
    script = Path(__file__).with_name("killed_writer.py")
    step = torn = 0
    with subprocess.Popen([sys.executable, script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as writer:
        for _ in range(50):
            print(tmp_path, step + 1, rng.random(), file=writer.stdin, flush=True)
            committed = int(writer.stdout.readline())
            torn += len(list(tmp_path.rglob("arrays-*"))) > 2
            saved = ml.CheckpointManager(tmp_path / "run").restore()
            step = saved.step
            assert step in (committed, committed + 1)
            assert saved.state["frozen"].tolist() == list(range(20_000))
            for restored, steps in (
                (saved.state, [step]),
                (ml.restore(tmp_path / "overwritten"), [committed, step]),
            ):
                values = [sorted(set(restored[name].tolist())) for name in "abc"]
                assert values in [[[n * 10], [n * 10 + 1], [n * 10 + 2]] for n in steps]
    assert torn >= 10, "too few kills landed inside a save for this test to mean anything"


def test_a_program_that_ends_without_waiting_still_commits(tmp_path):
    program = "import sys, meshloom as ml; ml.CheckpointManager(sys.argv[1]).save(1, list(range(40)))"
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True, timeout=120)
    assert ml.restore(tmp_path, [0] * 40) == list(range(40))
