"""Start real processes, on loopback, and collect what they print."""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryFile

from meshloom._cluster import wire

WORKER = [sys.executable, str(Path(__file__).parent / "cluster" / "worker.py")]
MESHLOOM = [sys.executable, "-m", "meshloom"]
LAUNCH = [*MESHLOOM, "launch"]
# Only a hang reaches this, however loaded the machine.
PATIENCE = 240


def python(code):
    return [sys.executable, "-c", code]


def free_address():
    return f"127.0.0.1:{wire.free_port('127.0.0.1')}"


def run_all(commands, environments=None):
    """Run the commands at once, and return a `CompletedProcess` for each."""
    with ExitStack() as stack:
        started = []
        for command, extra in zip(commands, environments or [{}] * len(commands), strict=True):
            files = [stack.enter_context(TemporaryFile("w+")) for _ in range(2)]
            env = os.environ | {name: str(value) for name, value in extra.items()}
            process = subprocess.Popen(
                list(map(str, command)), env=env, stdin=subprocess.DEVNULL, stdout=files[0], stderr=files[1]
            )
            stack.callback(process.wait)
            stack.callback(process.kill)
            started.append((process, files))
        results = []
        for process, files in started:
            process.wait(PATIENCE)
            for file in files:
                file.seek(0)
            results.append(subprocess.CompletedProcess(process.args, process.returncode, *(f.read() for f in files)))
        return results


def launch(*arguments, env=None):
    return run_all([[*LAUNCH, *arguments]], [env or {}])[0]


def by_hand(command, count=2):
    """A job with no launcher."""
    shared = {"MESHLOOM_PROCESS_COUNT": count, "MESHLOOM_COORDINATOR": free_address()}
    return run_all([command] * count, [shared | {"MESHLOOM_RANK": rank} for rank in range(count)])


def records(output, name):
    """The values that the processes printed as `name=JSON`."""
    return [json.loads(line.partition(f"{name}=")[2]) for line in output.splitlines() if f"{name}=" in line]


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_gone(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except OSError:
        return True
