"""Real launchers and ranks through faults. Hosts are launchers on loopback."""

import json
import os
import signal
import subprocess
import sys
from collections import namedtuple
from contextlib import ExitStack, contextmanager
from pathlib import Path

import jax
import numpy as np
import pytest
from cluster import worker
from processes import LAUNCH, MESHLOOM, PATIENCE, free_address, is_gone, launch, python, records, run_all, wait_until

pytestmark = pytest.mark.processes

HEALING = [sys.executable, str(Path(__file__).with_name("healing_worker.py"))]
Step = namedtuple("Step", "start number loss processes was_imported compiled")


@contextmanager
def launcher(folder, name, *arguments):
    with (folder / f"log-{name}").open("a") as log:
        command, env = [*LAUNCH, *map(str, arguments)], os.environ | {"MESHLOOM_SECRET": "ours", "TMPDIR": str(folder)}
        with subprocess.Popen(command, stdout=log, stderr=log, env=env, cwd=folder) as process:
            try:
                yield process
            finally:
                process.kill()


def lines(file):
    whole = file.read_text().splitlines(keepends=True) if file.exists() else []
    return [json.loads(line) for line in whole if line.endswith("\n")]


def steps(folder, start=None):
    return [step for line in lines(folder / "steps") if start in (None, (step := Step(*line)).start)]


def check_losses(found):
    state, losses, step = worker.first_state(width=20_000), [], jax.jit(worker.step)
    for index in range(max(each.number for each in found)):
        state, loss = step(state, worker.batch_at(index))
        losses.append(float(loss))
    assert {each.number for each in found} == set(range(1, len(losses) + 1))
    np.testing.assert_allclose([each.loss for each in found], [losses[each.number - 1] for each in found], rtol=2e-3)


def children(pid):
    return [int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


@pytest.mark.slow
def test_a_killed_rank_goes_on_from_memory_in_a_spare_that_compiles_nothing(tmp_path):
    with launcher(tmp_path, 0, "-n", 2, "--max-restarts", 2, "--", *HEALING, tmp_path) as process:
        wait_until(lambda: len(steps(tmp_path)) >= 36 and steps(tmp_path)[-1].number % 3 == 0)
        os.kill(int((tmp_path / "pid-1").read_text()), signal.SIGKILL)
        wait_until(lambda: len(steps(tmp_path, 1)) > 3)
        left = children(process.pid)
        (tmp_path / "enough").touch()
        assert process.wait(PATIENCE) == 0
    before, after = steps(tmp_path, 0), steps(tmp_path, 1)
    assert after[0].number > before[-1].number - 6
    assert (before[-1].compiled > 0, before[-1].was_imported) == (True, False)
    assert (after[-1].compiled, after[-1].was_imported) == (0, True)
    assert all(step.loss == before[step.number - 1].loss for step in after if step.number <= len(before))
    check_losses(before + after)
    assert not list((tmp_path / "run").iterdir())
    assert all(map(is_gone, left))
    summary = (tmp_path / "log-0").read_text().partition("summary: ")[2]
    assert "went to training, with 1 fault" in summary
    lost = before[-1].number - after[0].number + 1
    assert any(f"rank 1 was killed by SIGKILL: lost {count} step" in summary for count in (lost, lost + 1))
    assert "rank 1 is steadily slower than the rest: between steps" in summary


@pytest.mark.slow
def test_the_first_host_is_lost_and_taken_back(tmp_path):
    job = ["--hosts", 2, "--coordinator", free_address(), "--max-restarts", 1, "--min-processes", 1]
    with ExitStack() as stack:

        def host(index):
            return stack.enter_context(launcher(tmp_path, index, *job, "--host-index", index, "--", *HEALING, tmp_path))

        first, second = host(0), host(1)
        wait_until(lambda: len(steps(tmp_path)) > 5)
        first.kill()
        wait_until(lambda: steps(tmp_path, 1))
        first = host(0)
        wait_until(lambda: len(steps(tmp_path, 2)) > 1)
        (tmp_path / "enough").touch()
        assert [first.wait(PATIENCE), second.wait(PATIENCE)] == [0, 0]
    starts = [steps(tmp_path, start) for start in range(3)]
    assert [start[0].processes for start in starts] == [2, 1, 2]
    assert starts[1][0].number > 1
    assert starts[2][0].number == starts[1][-1].number + 1, "no step is done again"
    check_losses(steps(tmp_path))
    assert "host 0 (rank 0) was lost: lost" in (tmp_path / "log-0").read_text()


@pytest.mark.slow
def test_train_heals_with_no_further_flag(tmp_path, monkeypatch):
    train = ["train", "--width", 8, "--heads", 1, "--layers", 1, "--context", 8, "--batch", 4, "--mesh", "data:2"]
    train += ["--steps", 1500, "--eval", "none", "--json"]
    metrics = tmp_path / "runs" / "model-1" / "metrics.jsonl"
    # The unbroken run comes first, so that the job finds its programs in JAX's cache.
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    subprocess.run([*MESHLOOM, *map(str, train), "--out", "unbroken"], cwd=tmp_path, capture_output=True, check=True)
    with launcher(tmp_path, 0, "--max-restarts", 1, "--", "meshloom", *train) as process:
        wait_until(lambda: len(lines(metrics)) > 160)
        os.kill(children(process.pid)[0], signal.SIGKILL)
        assert process.wait(PATIENCE) == 0, (tmp_path / "log-0").read_text()
    assert "Resuming runs/model-1 from step" in (log := (tmp_path / "log-0").read_text())
    assert "imports again" not in log
    assert lines(metrics) == lines(tmp_path / "unbroken" / "metrics.jsonl")


STEPPING = """
import os, sys, time
from meshloom._cluster.recovery import journal
place, count = os.environ["MESHLOOM_LOCAL_RANK"], os.environ["MESHLOOM_PROCESS_COUNT"]
"""


def test_a_process_that_keeps_failing_is_left_out():
    script = STEPPING + "journal.stepped(1); print(f'places={[int(place), int(count)]}'); sys.exit(5 * (place == '1'))"
    result = launch("-n", 3, "--max-restarts", 3, "--min-processes", 2, "--", "sh", "-c", '"$@"', "sh", *python(script))
    assert result.returncode == 0, result.stderr
    assert sorted(records(result.stdout, "places")[-2:]) == [[0, 2], [2, 2]]
    assert "going on with 2 of 3 processes" in result.stderr


def test_a_spare_does_not_stand_in_for_a_script_that_sets_what_a_library_reads(tmp_path):
    script = f"""
import os, pathlib, time
os.environ["JAX_ENABLE_X64"] = "1"
import jax
from meshloom._cluster.recovery import journal
print(f"wide={{int(jax.config.jax_enable_x64)}}")
journal.stepped(1)
while "imports again" not in pathlib.Path({str(tmp_path / "log-0")!r}).read_text():
    time.sleep(0.05)
raise SystemExit(os.environ["MESHLOOM_RESTARTS"] == "0")
"""
    with launcher(tmp_path, 0, "--max-restarts", 1, "--", *python(script)) as process:
        assert process.wait(PATIENCE) == 0
    assert records(log := (tmp_path / "log-0").read_text(), "wide") == [1, 1]
    assert "the script changes JAX_ENABLE_X64" in log


@pytest.mark.parametrize(
    ("options", "secret", "message"),
    [(["-n", 2], "ours", "give every host the same -n"), ([], "theirs", "not a launcher of this job")],
)
def test_a_launcher_that_does_not_match_is_refused(tmp_path, options, secret, message):
    job = ["--hosts", 2, "--coordinator", free_address(), "--max-restarts", 1]
    with launcher(tmp_path, 0, *job, "--", "true") as first:
        (refused,) = run_all(
            [[*LAUNCH, *job, "--host-index", 1, *options, "--", "true"]], [{"MESHLOOM_SECRET": secret}]
        )
        assert (refused.returncode, message in refused.stderr) == (1, True), refused.stderr
        with launcher(tmp_path, 1, *job, "--host-index", 1, "--", "true") as second:
            assert [first.wait(PATIENCE), second.wait(PATIENCE)] == [0, 0]
