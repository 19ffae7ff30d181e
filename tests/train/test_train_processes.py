"""`meshloom train` as a user starts it, alone and under the launcher."""

import json
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from processes import MESHLOOM

from meshloom._train.devices import plan_devices
from meshloom._train.plot import draw_losses

TRAIN = [*MESHLOOM, "train", "--width", "16", "--layers", "1", "--context", "8", "--batch", "4", "--json"]


def logged(out):
    file = out / "metrics.jsonl"
    lines = file.read_text().splitlines(keepends=True) if file.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


@pytest.mark.processes
@pytest.mark.slow
def test_a_second_command_is_refused_a_signal_to_one_process_stops_both_and_one_process_resumes(tmp_path):
    out = tmp_path / "run"
    (tmp_path / "home").touch()  # A home in which nothing can be made.
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "home")}
    leave_pid = ["sh", "-c", 'echo $$ > "pid-$MESHLOOM_RANK"; exec "$@"', "sh"]
    train = [*TRAIN, "--mesh", "data:4", "--out", str(out)]
    launch = [*MESHLOOM, "launch", "-n", "2", "--", *leave_pid, *train, "--steps", "100000"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(launch, cwd=tmp_path, env=environment, **pipes) as launcher:
        try:
            deadline = time.monotonic() + 300
            while not logged(out) and launcher.poll() is None and time.monotonic() < deadline:
                time.sleep(0.05)
            assert logged(out), launcher.poll() is not None and launcher.stdout.read()
            second = subprocess.run(train, env=environment, capture_output=True, text=True, timeout=300)
            os.kill(int((tmp_path / "pid-1").read_text()), signal.SIGTERM)
            output = launcher.communicate(timeout=300)[0]
        finally:
            launcher.terminate()
    step = len(logged(out))
    assert output.count("Training ") == output.count(f"Stopped by SIGTERM after step {step};") == 1, output
    assert "Traceback" not in output
    assert second.returncode == 1 and second.stderr.startswith("error: another job is writing to"), second.stderr

    environment["XDG_CACHE_HOME"] = str(tmp_path / "cache")
    environment["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    resumed = subprocess.run([*train, "--steps", str(step + 2)], env=environment, capture_output=True, text=True)
    assert resumed.returncode == 0, resumed.stderr
    assert json.loads(resumed.stdout)["resumed_from"] == step
    assert [row["step"] for row in logged(out)] == list(range(1, step + 3))
    assert list((tmp_path / "cache" / "meshloom" / "compiled").iterdir())


@pytest.mark.parametrize(
    ("mesh", "processes", "cores", "axes", "devices"),
    [
        (None, 1, 1, {"data": -1}, 2),
        (None, 1, 3, {"data": -1}, 3),
        (None, 1, 64, {"data": -1}, 4),
        (None, 3, 2, {"data": -1}, 1),
        ("data:7", 1, 2, {"data": 7}, 7),
        ("data:2,model:2", 2, 2, {"data": 2, "model": 2}, 2),
        ("data:-1,model:3", 2, 2, {"data": -1, "model": 3}, 3),
        ("model:2", 1, 2, {"data": 1, "model": 2}, 2),
    ],
)
def test_each_process_makes_its_share_of_the_devices(monkeypatch, mesh, processes, cores, axes, devices):
    monkeypatch.setenv("MESHLOOM_PROCESS_COUNT", str(processes))
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(cores), raising=False)
    assert plan_devices(mesh) == (axes, devices)


def test_a_mesh_that_processes_cannot_share_is_refused(monkeypatch):
    monkeypatch.setenv("MESHLOOM_PROCESS_COUNT", "2")
    with pytest.raises(ValueError, match="3 devices, which 2 processes cannot share"):
        plan_devices("data:3")


@pytest.mark.lowest
@pytest.mark.processes
def test_the_cache_drops_what_was_used_least_lately(tmp_path):
    folder = tmp_path / "meshloom" / "compiled"
    folder.mkdir(parents=True)
    with (folder / "old-cache").open("wb") as file:
        file.truncate(2**30)
    code = "from meshloom._cli import cache; import jax; cache.cache_compilations(); jax.jit(abs)(1)"
    settings = {"XDG_CACHE_HOME": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    subprocess.run([sys.executable, "-c", code], env=os.environ | settings, check=True)
    assert [file.name.partition("-")[0] for file in folder.glob("*-cache")] == ["jit_abs"]


@pytest.mark.parametrize("losses", [[2.0], [3.0, 3.0], np.linspace(5, 1, 50_000)], ids=["one", "flat", "long"])
def test_any_run_can_be_plotted_in_a_small_file(losses, tmp_path):
    draw_losses(tmp_path / "loss.svg", range(1, len(losses) + 1), losses, [])
    plot = (tmp_path / "loss.svg").read_text()
    assert "nan" not in plot
    assert f"{losses[-1]:.3f} at the last step" in plot
    assert len(plot) < 40_000


@pytest.mark.processes
@pytest.mark.slow
def test_two_processes_sample_and_learn_as_one_does_and_only_the_first_is_asked_for_rewards(tmp_path):
    (tmp_path / "r.py").write_text(
        "import os\ndef mean(completion_ids, **_):\n    assert os.environ.get('MESHLOOM_RANK', '0') == '0'\n"
        "    return [sum(ids) / len(ids) for ids in completion_ids]\n"
    )
    (tmp_path / "a.csv").write_text("prompt\na\nbb\nc\ndd\ne\n")
    train = [*TRAIN, "a.csv", "--objective", "grpo", "--reward", "r.py:mean", "--max-tokens", "3", "--steps", "3"]
    for starter, out in (([], "one"), ([*MESHLOOM, "launch", "-n", "2", "--"], "two")):
        done = subprocess.run([*starter, *train, "--mesh", "data:2", "--out", out], cwd=tmp_path, capture_output=True)
        assert done.returncode == 0, done
    assert logged(tmp_path / "two") == [pytest.approx(row, rel=1e-4, abs=1e-6) for row in logged(tmp_path / "one")]
