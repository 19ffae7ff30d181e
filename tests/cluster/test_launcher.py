"""`meshloom launch`, with children that need no JAX."""

import os
import pty
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import pytest
from processes import LAUNCH, MESHLOOM, PATIENCE, is_gone, launch, python, records, run_all, wait_until

pytestmark = pytest.mark.processes


def shell(script):
    return ["--", "sh", "-c", script]


def test_output_is_tagged_by_rank_and_keeps_its_stream():
    script = 'printf "I am "; sleep 0.1; echo $MESHLOOM_RANK of $MESHLOOM_PROCESS_COUNT; printf unfinished >&2'
    result = launch("-n", 2, *shell(script))
    assert result.returncode == 0
    assert sorted(result.stdout.splitlines()) == ["[rank 0] I am 0 of 2", "[rank 1] I am 1 of 2"]
    assert sorted(result.stderr.splitlines()) == ["[rank 0] unfinished", "[rank 1] unfinished"]


def test_no_output_is_lost():
    lines = launch("-n", 2, "--", "seq", 50_000).stdout.splitlines()
    for rank in range(2):
        tag = f"[rank {rank}] "
        assert [line for line in lines if line.startswith(tag)] == [f"{tag}{i + 1}" for i in range(50_000)]


def test_ranks_are_numbered_across_hosts():
    place = ["--hosts", 3, "--host-index", 2, "--coordinator", "127.0.0.1:7070"]
    result = launch(
        "-n", 2, *place, *shell("echo $MESHLOOM_LOCAL_RANK $MESHLOOM_PROCESS_COUNT"), env={"MESHLOOM_SECRET": "s"}
    )
    assert sorted(result.stdout.splitlines()) == ["[rank 4] 0 6", "[rank 5] 1 6"]


def test_python_and_meshloom_are_found_in_an_environment_that_is_not_activated():
    script = 'python -c "import sys; print(sys.prefix)" && meshloom launch --help >/dev/null'
    result = launch(*shell(script), env={"PATH": os.defpath})
    assert (result.returncode, result.stdout) == (0, f"[rank 0] {sys.prefix}\n")


def test_the_launcher_imports_no_jax():
    result = run_all([[sys.executable, "-X", "importtime", *LAUNCH[1:], "true"]])[0]
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "meshloom._cluster.launch.ranks" in imported
    assert not imported & {"jax", "numpy"}


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_ranks_get_disjoint_cores_unless_told_otherwise():
    child = python("import os; print(f'cores={sorted(os.sched_getaffinity(0))}')")
    first, second = records(launch("-n", 2, "--", *child).stdout, "cores")
    assert len(first) == len(second) > 0
    assert not set(first) & set(second)
    unpinned = records(launch("-n", 2, "--no-pin", "--", *child).stdout, "cores")
    assert unpinned == [sorted(os.sched_getaffinity(0))] * 2


def test_the_allocator_is_set_for_the_cpu_but_the_user_has_the_last_word():
    script = shell("echo $MALLOC_MMAP_MAX_ $MALLOC_ARENA_MAX")
    assert launch(*script, env={"JAX_PLATFORMS": "cpu", "MALLOC_ARENA_MAX": 4}).stdout == "[rank 0] 0 4\n"


def test_a_failure_ends_the_rest_and_their_children_and_sets_the_status(tmp_path):
    script = f"""
    sleep 600 & echo pid=$!; touch {tmp_path}/$MESHLOOM_RANK
    if [ $MESHLOOM_RANK = 0 ]; then wait; fi
    until [ -e {tmp_path}/0 ]; do sleep 0.02; done; exit 7
    """
    result = launch("-n", 2, *shell(script))
    assert result.returncode == 7
    assert result.stderr == "meshloom launch: the job failed: rank 1 exited with status 7\n"
    first, second = records(result.stdout, "pid")
    wait_until(lambda: is_gone(first) and is_gone(second))


def test_the_last_line_has_the_error_of_a_meshloom_command():
    result = launch("-n", 2, "--", *MESHLOOM, "train", "--optimizer", "guess")
    assert "exited with status 1: --optimizer must be one of" in result.stderr.splitlines()[-1]


def test_restarts_run_out():
    result = launch("--max-restarts", 2, *shell("echo attempt=$MESHLOOM_RESTARTS; exit 5"))
    assert (result.returncode, records(result.stdout, "attempt")) == (5, [0, 1, 2])


def test_a_transient_failure_to_start_is_retried_and_costs_no_restart(tmp_path):
    child = f"""
import os, pathlib
from meshloom._cluster import faults
marker = pathlib.Path({str(tmp_path)!r}, "tried")
if not marker.exists():
    marker.touch()
    faults.report(faults.Fault("transient", [0], "the port is in use"))
    raise SystemExit(1)
print("restarts=" + os.environ["MESHLOOM_RESTARTS"])
"""
    result = launch("--", *python(child))
    assert (result.returncode, records(result.stdout, "restarts")) == (0, [0])
    assert "the port is in use" in result.stderr


def test_a_rank_that_exits_while_others_wait_to_start_is_named():
    child = """
import os, time
from meshloom._cluster import faults
if os.environ["MESHLOOM_RANK"] == "0":
    with faults.joining():
        time.sleep(600)
"""
    result = launch("-n", 2, "--", *python(child))
    assert result.returncode == 1
    assert "rank 1 exited without joining the others" in result.stderr


def test_a_stopped_rank_that_no_other_can_report_is_noticed():
    result = launch("--stall-timeout", 0.1, *shell("kill -STOP $$"))
    assert result.returncode == 1
    assert "rank 0 stalled" in result.stderr


def test_a_script_that_forgets_to_initialize_is_told():
    result = launch("-n", 2, "--", *python("from meshloom import _cluster; _cluster.agree('program', {})"))
    assert result.returncode == 1
    assert "Call meshloom.initialize()" in result.stderr


@contextmanager
def running(setup, *options):
    """A launcher whose two ranks have run `setup` and started a child each, and those children's ids."""
    command = [
        *LAUNCH,
        "-n",
        "2",
        *options,
        *shell(f"{setup}; sleep 600 & echo pid=$!; while :; do wait; sleep 1; done"),
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as launcher:
        try:
            children = [records(launcher.stdout.readline(), "pid")[0] for _ in range(2)]
            yield launcher
            wait_until(lambda: all(map(is_gone, children)))
        finally:
            launcher.kill()


@pytest.mark.parametrize("name", ["TERM", "INT"])
def test_a_signal_is_passed_on_and_the_ranks_have_time_to_save(name):
    with running(f"trap 'sleep 0.5; echo saved; exit 0' {name}") as launcher:
        launcher.send_signal(signal.Signals[f"SIG{name}"])
        output, _ = launcher.communicate(timeout=PATIENCE)
    assert (launcher.returncode, sorted(output.splitlines())) == (0, ["[rank 0] saved", "[rank 1] saved"])


def test_ranks_that_ignore_a_signal_are_killed_and_not_restarted():
    with running("trap '' TERM", "--grace", "0.2", "--max-restarts", "3") as launcher:
        launcher.terminate()
        _, errors = launcher.communicate(timeout=PATIENCE)
    assert launcher.returncode == 128 + signal.SIGKILL
    assert errors.splitlines()[-1] == "meshloom launch: killed rank 0 and rank 1, still running after the signal"


def test_no_child_outlives_a_killed_launcher():
    with running("trap '' TERM HUP") as launcher:
        launcher.kill()
    assert launcher.returncode == -signal.SIGKILL


def test_on_a_terminal_rank_0_draws_a_bar_that_other_lines_do_not_break(tmp_path):
    script = f"""
    if [ -t 2 ]; then
        printf '\\033[?25l[Gloo] Rank 0 is'; sleep 0.1; echo ' connected to 1 peer ranks. Expected is : 1'
        printf '\\r10%%' >&2; until [ -e {tmp_path}/seen ]; do sleep 0.02; done
        printf '\\r\\033[2K100%%\\n' >&2
    else
        until [ -e {tmp_path}/drawn ]; do sleep 0.02; done; echo no terminal
    fi
    """
    ours, theirs = pty.openpty()
    screen = b""
    with subprocess.Popen([*LAUNCH, "-n", "2", *shell(script)], stdout=theirs, stderr=theirs) as launcher:
        os.close(theirs)
        with suppress(OSError):
            while data := os.read(ours, 1024):
                screen += data
                for text, name in [(b"10%", "drawn"), (b"no terminal", "seen")]:
                    if text in screen:
                        (tmp_path / name).touch()
    os.close(ours)
    assert launcher.returncode == 0
    assert screen.split(b"\r\n") == [
        b"\x1b[?25l\r[rank 0] 10%\r\x1b[2K[rank 1] no terminal",
        b"[rank 0] 10%\r\x1b[2K[rank 0] 100%",
        b"\x1b[?25h",
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--coordinator", "node0", "true"], "must be HOST:PORT"),
        (["--hosts", 2, "true"], "--hosts 2 needs --coordinator"),
        (["--hosts", 2, "--coordinator", "127.0.0.1:7070", "true"], "set MESHLOOM_SECRET"),
        (["--min-processes", 1, "true"], "needs --max-restarts"),
        (["--max-restarts", 1, "--min-processes", 2, "true"], "has only 1 in all"),
        (["--host-index", 1, "true"], "must be below --hosts"),
        (["--stall-timeout", 0, "true"], "must be a positive number of seconds"),
        (["-n", 2, "no-such-program"], "cannot run 'no-such-program'"),
    ],
)
def test_a_mistake_gets_one_plain_line(arguments, message):
    result = launch(*arguments)
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert message in line
