"""One job at a time saves to a run's folder, and a job that has died is in nobody's way."""

import gc
import os
import platform
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager

import pytest
from processes import PATIENCE, python, run_all

import meshloom as ml
from meshloom._checkpoint.format.arrays import StoredArray
from meshloom._checkpoint.io import claim

# Saves each step that it reads, and answers with how that went.
JOB = """
import sys
import meshloom as ml
from meshloom._checkpoint.io import claim

claim._BEAT_SECONDS = 0.1
manager = ml.CheckpointManager(sys.argv[1], keep=None)
manager.restore()
for line in sys.stdin:
    try:
        manager.save(int(line), {"by": 0})
        manager.wait()
        print("saved", flush=True)
    except ml.CheckpointError as error:
        print(error, flush=True)
"""


@contextmanager
def other_job(folder):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*python(JOB), folder], **pipes) as job:

        def save(step):
            print(step, file=job.stdin, flush=True)
            return job.stdout.readline().strip()

        try:
            yield job, save
        finally:
            job.kill()


def save_step(folder, step):
    with ml.CheckpointManager(folder, keep=None) as manager:
        manager.restore()
        manager.save(step, {"by": 1})


def names(folder):
    return sorted(file.name.removeprefix("step-").lstrip("0") for file in folder.iterdir())


@pytest.mark.processes
def test_a_second_job_may_read_but_not_save_until_the_first_is_killed(tmp_path, monkeypatch):
    monkeypatch.setattr(claim, "_LAPSE_SECONDS", PATIENCE)
    with other_job(tmp_path) as (job, save):
        assert save(1) == "saved"
        with ml.CheckpointManager(tmp_path) as reader:
            assert reader.restore().step == 1
        with pytest.raises(ml.CheckpointError, match=f"another job is writing to .*process {job.pid} on"):
            save_step(tmp_path, 2)
        assert save(3) == "saved"
    assert names(tmp_path) == [claim.NAME, "1", "3"]
    monkeypatch.setattr(claim.time, "sleep", lambda seconds: pytest.fail("a restart on this machine waits"))
    save_step(tmp_path, 4)
    assert names(tmp_path) == ["1", "3", "4"]


@pytest.mark.processes
def test_a_job_that_stands_still_is_replaced_and_then_saves_no_more(tmp_path, monkeypatch):
    monkeypatch.setattr(claim, "_LAPSE_SECONDS", 0.3)
    with other_job(tmp_path) as (job, save):
        assert save(1) == "saved"
        job.send_signal(signal.SIGSTOP)
        os.waitpid(job.pid, os.WUNTRACED)
        with ml.CheckpointManager(tmp_path) as manager:
            manager.restore()
            manager.save(2, {"by": 1})
            job.send_signal(signal.SIGCONT)
            # It may have been stopped just before it renewed its claim, so either job may be the one to give way.
            theirs = save(3)
            try:
                manager.save(4, {"by": 1})
                ours = "saved"
            except ml.CheckpointError as error:
                ours = str(error)
            assert sorted("has taken over" in answer for answer in (ours, theirs)) == [False, True]
            assert "saved" in (ours, theirs)


@pytest.mark.processes
def test_a_job_that_just_ends_leaves_no_claim(tmp_path):
    script = "import sys, meshloom as ml; kept = ml.CheckpointManager(sys.argv[1]); kept.save(1, {'n': 1})"
    (done,) = run_all([[*python(script), tmp_path]])
    assert (done.returncode, done.stderr, names(tmp_path)) == (0, "", ["1"])


def test_a_save_under_way_is_not_committed_after_a_takeover(tmp_path, monkeypatch):
    save_step(tmp_path, 1)
    go, write = threading.Event(), StoredArray.write_chunk
    monkeypatch.setattr(StoredArray, "write_chunk", lambda *args: go.wait(PATIENCE) and write(*args))
    monkeypatch.setattr(claim, "_BEAT_SECONDS", PATIENCE)
    manager = ml.CheckpointManager(tmp_path, keep=1)
    manager.restore()
    manager.save(2, {"by": 1})
    (tmp_path / claim.NAME).write_text('{"id": "another"}')
    go.set()
    with pytest.raises(ml.CheckpointError, match="taken over"), manager:
        pass
    assert names(tmp_path) == [claim.NAME, "1"]


@pytest.mark.parametrize("finishes", [True, False])
def test_of_two_single_saves_to_one_path_the_second_is_refused(tmp_path, monkeypatch, finishes):
    """The first either ends while the second looks at its claim, or goes on renewing it."""
    begun, go, write = threading.Event(), threading.Event(), StoredArray.write_chunk
    monkeypatch.setattr(StoredArray, "write_chunk", lambda *args: begun.set() or (go.wait(PATIENCE) and write(*args)))
    monkeypatch.setattr(claim, "_BEAT_SECONDS", PATIENCE if finishes else 0.05)
    first = threading.Thread(target=ml.save, args=(tmp_path, {"by": 1}))
    first.start()
    begun.wait(PATIENCE)
    if finishes:
        monkeypatch.setattr(claim.time, "sleep", lambda seconds: (go.set(), first.join()))
    with pytest.raises(ml.CheckpointError, match="another job is writing"):
        ml.save(tmp_path, {"by": 2})
    go.set()
    first.join()
    assert ml.restore(tmp_path) == {"by": 1} and len(list(tmp_path.iterdir())) == 2


def test_of_two_single_saves_that_claim_at_once_the_earlier_gives_way(tmp_path, monkeypatch):
    write, others = StoredArray.write_chunk, [{"by": 2}]

    def interrupted(*args):
        if others:
            ml.save(tmp_path, others.pop())
        return write(*args)

    monkeypatch.setattr(claim.Claim, "_wait_until_free", lambda *_: None)
    monkeypatch.setattr(StoredArray, "write_chunk", interrupted)
    with pytest.raises(ml.CheckpointError, match="at the same time"):
        ml.save(tmp_path, {"by": 1})
    assert ml.restore(tmp_path) == {"by": 2} and len(list(tmp_path.iterdir())) == 2


def test_managers_of_one_process_share_the_folder_until_the_last_goes(tmp_path):
    first = ml.CheckpointManager(tmp_path, keep=2)
    first.save(1, {"by": 1})
    first.wait()
    save_step(tmp_path, 2)
    first.save(3, {"by": 1})
    first.wait()
    assert names(tmp_path) == [claim.NAME, "2", "3"]
    del first
    gc.collect()
    assert names(tmp_path) == ["2", "3"]


def test_a_folder_that_was_removed_is_claimed_again(tmp_path, monkeypatch):
    monkeypatch.setattr(claim, "_BEAT_SECONDS", PATIENCE)
    monkeypatch.setattr(claim, "_LAPSE_SECONDS", PATIENCE)
    with ml.CheckpointManager(tmp_path / "run") as manager:
        for step in (1, 2):
            manager.save(step, {"by": 1})
            manager.wait()
            assert names(tmp_path / "run") == [claim.NAME, str(step)]
            shutil.rmtree(tmp_path / "run")


# Has the kernel answer ENOSYS to flock and to the locking commands of fcntl, as Lustre does without `-o flock`.
NO_LOCKS = """
import ctypes, errno, fcntl, struct, sys

LOAD, EQUAL, RETURN, FLOCK, FCNTL = 0x20, 0x15, 0x06, 73, 72
commands = [fcntl.F_SETLK, fcntl.F_SETLKW, fcntl.F_OFD_SETLK, fcntl.F_OFD_SETLKW]
rules = [(LOAD, 0, 0, 0), (EQUAL, 7, 0, FLOCK), (EQUAL, 0, 5, FCNTL), (LOAD, 0, 0, 24)]
rules += [(EQUAL, 4 - index, 0, command) for index, command in enumerate(commands)]
rules += [(RETURN, 0, 0, 0x7FFF0000), (RETURN, 0, 0, 0x50000 | errno.ENOSYS)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
prctl = ctypes.CDLL(None).prctl
if prctl(38, 1, 0, 0, 0) or prctl(22, 2, struct.pack("HP", len(rules), ctypes.addressof(code)), 0, 0):
    sys.exit(77)
for lock in (fcntl.flock, fcntl.lockf):
    try:
        lock(open(sys.argv[1] + "/probe", "w"), fcntl.LOCK_EX)
        sys.exit("locks still work")
    except OSError:
        pass

import meshloom as ml

with ml.CheckpointManager(sys.argv[1] + "/run", keep=1) as manager:
    for step in (1, 2):
        manager.save(step, {"n": step})
"""


@pytest.mark.processes
@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="names x86-64 system calls")
def test_a_file_system_with_no_locks(tmp_path):
    (done,) = run_all([[*python(NO_LOCKS), tmp_path]])
    if done.returncode == 77:
        pytest.skip("needs seccomp")
    assert done.returncode == 0, done.stderr
    assert (names(tmp_path / "run"), ml.restore(tmp_path / "run")["n"]) == (["2"], 2)
