"""Run a two-process `meshloom train` through random faults, and compare its losses with an unbroken run's.

    python benchmarks/soak.py --faults 100 --python .venv/bin/python --python .tools/newest/bin/python

It needs Linux and the right to make a mount namespace, in which a small tmpfs is the disk that fills up.
"""

import argparse
import json
import os
import random
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path

SIGNALS = {"kill": signal.SIGKILL, "stop": signal.SIGSTOP, "SIGTERM": signal.SIGTERM, "SIGINT": signal.SIGINT}
MOMENTS = ("start-up", "training", "saving")
# What the output must say of each kind of fault.
CAUSES = {
    "kill": r"rank {rank} was killed by SIGKILL",
    "stop": r"rank {rank} stalled|rank {rank} did not (join|answer)|rank 0 of this job, or is stopped",
    "SIGTERM": r"Stopped by SIGTERM|rank {rank} was killed by SIGTERM",
    "SIGINT": r"Stopped by SIGINT|KeyboardInterrupt|rank {rank} (was killed by SIGINT|exited with status 130)",
    "full disk": r"No space left on device",
    "damage": r"rank {rank} was killed by SIGKILL",
}
# The one error from which no restart recovers. It follows damage to a run's only checkpoint.
NOTHING_WHOLE = "no checkpoint in .* is whole"
TRAIN = "--mesh data:2 --width 8 --heads 1 --layers 1 --context 8 --batch 4 --optimizer sgd --save-every 20 --json"
# Most of a restart is compilation. These keep it short, and change no collective.
QUICK_XLA = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
QUICKER_ON_0_10 = " --xla_cpu_use_fusion_emitters=false"
STALL_SECONDS = 4
HANG_SECONDS = 240


@dataclass
class Fault:
    kind: str
    moment: str
    rank: int
    fraction: float
    """How far into its moment it strikes."""
    named: bool | None = None
    seconds_to_restart: float | None = None
    seconds_to_step: float | None = None
    """None if another fault came first."""

    @classmethod
    def draw(cls, rng: random.Random) -> "Fault":
        (kind,) = rng.choices([*SIGNALS, "full disk", "damage"], [3, 2, 2, 1, 1, 1])
        moment = rng.choice(MOMENTS if kind in SIGNALS else MOMENTS[1:])
        return cls(kind, moment, rng.randrange(2), rng.random())


@cache
def jax_version(python: str) -> str:
    return subprocess.check_output([python, "-c", "import jax; print(jax.__version__)"], text=True).strip()


class Ended(Exception):
    """The launcher has exited."""


class Run:
    """One launcher, which restarts the job for as long as it is struck."""

    def __init__(self, python: str, folder: Path, out: Path, steps: int, restarts: int) -> None:
        self.out, self.folder = out, Path(tempfile.mkdtemp(dir=folder))
        self.log = self.folder / "log"
        meshloom = [python, "-m", "meshloom"]
        timeouts = f"--stall-timeout {STALL_SECONDS} --startup-timeout 30 --max-restarts {restarts}"
        leave_pid = ["sh", "-c", 'echo $$ >"pid-$MESHLOOM_RESTARTS-$MESHLOOM_RANK"; exec "$@"', "sh"]
        train = [*meshloom, "train", str(folder / "text"), *TRAIN.split(), "--steps", str(steps), "--out", str(out)]
        warm = {"XDG_CACHE_HOME": str(folder / "cache"), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
        flags = QUICK_XLA + QUICKER_ON_0_10 * jax_version(python).startswith("0.10.")
        with self.log.open("w") as log:
            self.launcher = subprocess.Popen(
                [*meshloom, "launch", "-n", "2", "--no-pin", *timeouts.split(), "--", *leave_pid, *train],
                cwd=self.folder,
                env={"XLA_FLAGS": flags, **os.environ, "JAX_PLATFORMS": "cpu", **warm},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )
        self.attempt, self.began, self.stepped = -1, 0.0, None
        self._size = 0

    def wait(self, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + HANG_SECONDS
        while True:
            self._look()
            if condition():
                return
            if self.launcher.poll() is not None:
                raise Ended
            if time.monotonic() > deadline:
                raise TimeoutError
            time.sleep(0.01)

    def _look(self) -> None:
        size = self._size
        with suppress(FileNotFoundError):
            size = (self.out / "metrics.jsonl").stat().st_size
        if all(self.pid(self.attempt + 1, rank) for rank in range(2)):
            self.attempt, self.began, self.stepped = self.attempt + 1, time.monotonic(), None
        elif size > self._size and self.stepped is None:
            self.stepped = time.monotonic()
        self._size = size

    def pid(self, attempt: int, rank: int) -> int | None:
        with suppress(FileNotFoundError, ValueError):
            return int((self.folder / f"pid-{attempt}-{rank}").read_text())
        return None

    def checkpoints(self, pattern: str = "[!.]*") -> set[Path]:
        with suppress(FileNotFoundError):  # An old one was deleted under us.
            return set((self.out / "checkpoints").glob(pattern))
        return self.checkpoints(pattern)

    def await_step(self) -> None:
        self.wait(lambda: self.stepped)

    def await_moment(self, fault: Fault, start_up_seconds: float) -> None:
        self.wait(lambda: self.attempt >= 0)
        if fault.moment == "start-up":
            self.wait(lambda: self.stepped or time.monotonic() > self.began + fault.fraction * start_up_seconds)
            return
        self.wait(lambda: self.stepped and (fault.kind != "damage" or self.checkpoints("*/manifest.json")))
        if fault.moment == "saving":
            before = self.checkpoints()
            self.wait(lambda: self.checkpoints() - before)
        time.sleep(fault.fraction * (0.02 if fault.moment == "saving" else 0.3))

    def strike(self, fault: Fault) -> float:
        """Returns when it struck, once the job has been started again."""
        attempt, said, ballast = self.attempt, self.log.stat().st_size, self.out.with_name("ballast")
        if fault.kind == "full disk":
            with suppress(OSError), ballast.open("wb", buffering=0) as file:
                while True:
                    file.write(bytes(1 << 20))
        else:
            try:
                os.kill(self.pid(attempt, fault.rank), SIGNALS.get(fault.kind, signal.SIGKILL))
            except ProcessLookupError:
                raise Ended from None
        struck = time.monotonic()
        try:
            self.wait(lambda: self.attempt > attempt)
        finally:
            ballast.unlink(missing_ok=True)
        fault.seconds_to_restart = self.began - struck
        output = self.log.read_bytes()[said:].decode(errors="replace")
        fault.named = bool(re.search(CAUSES[fault.kind].format(rank=fault.rank), output))
        if fault.kind == "damage":
            self._damage(fault.fraction)
        return struck

    def _damage(self, fraction: float) -> None:
        """Flip a byte of the newest whole checkpoint, before the new processes have imported JAX."""
        newest = max(self.checkpoints("*/manifest.json"), key=lambda path: path.stat().st_mtime_ns).parent
        files = sorted(path for path in newest.rglob("c*") if path.is_file() and path.stat().st_size)
        file = files[int(fraction * len(files))]
        data = bytearray(file.read_bytes())
        data[len(data) // 2] ^= 0xFF
        file.write_bytes(data)

    def finish(self) -> list[float] | None:
        """The losses, or None if the job failed."""
        with suppress(Ended):
            self.wait(lambda: False)
        if self.launcher.returncode:
            return None
        return [json.loads(line)["loss"] for line in (self.out / "metrics.jsonl").read_text().splitlines()]

    def failure(self) -> str:
        return "named error" if re.search(NOTHING_WHOLE, self.log.read_text().splitlines()[-1]) else "failed"


def soak(python: str, faults: list[Fault], folder: Path, options: argparse.Namespace) -> list[dict]:
    """Returns how each run ended."""
    disk = folder / "disk"
    unbroken = Run(python, folder, Path(tempfile.mkdtemp(dir=disk)), options.steps, 0)
    if (expected := unbroken.finish()) is None:
        sys.exit(f"The unbroken run failed:\n{unbroken.log.read_text()}")
    start_up_seconds = unbroken.stepped - unbroken.began
    waiting, runs = list(faults), []
    while waiting:
        run = Run(python, folder, Path(tempfile.mkdtemp(dir=disk)), options.steps, options.per_run + 2)
        dealt: list[tuple[Fault, float]] = []
        try:
            with suppress(Ended):
                while waiting and len(dealt) < options.per_run:
                    run.await_moment(waiting[0], start_up_seconds)
                    note_step(run, dealt)
                    dealt.append((waiting[0], run.strike(waiting[0])))
                    print(json.dumps(asdict(waiting.pop(0))), file=sys.stderr, flush=True)
                run.await_step()
                note_step(run, dealt)
            losses = run.finish()
            outcome = run.failure() if losses is None else "equal" if losses == expected else "wrong"
        except TimeoutError:
            outcome = "hung"
        finally:
            run.launcher.kill()
            run.launcher.wait()
        # In a run that is already failing, a fault may strike a rank on its way out.
        if outcome == "equal" and not all(fault.named for fault, _ in dealt):
            outcome = "cause not named"
        runs.append({"outcome": outcome, "faults": len(dealt), "restarts": run.attempt, "log": str(run.log)})
        print(json.dumps(runs[-1]), file=sys.stderr, flush=True)
        if not dealt:
            sys.exit(f"A run ended before its first fault. See {run.log}, or raise --steps.")
    return runs


def note_step(run: Run, dealt: list[tuple[Fault, float]]) -> None:
    if dealt and run.stepped:
        fault, struck = dealt[-1]
        fault.seconds_to_step = run.stepped - struck


def print_table(faults: list[Fault]) -> None:
    def spread(seconds: list[float | None]) -> str:
        known = [value for value in seconds if value is not None]
        return f"{statistics.median(known):.1f} ({max(known):.1f})" if known else ""

    print("| Fault | Count | Cause named | To the restart, s | Timed to a step | To the next step, s |")
    print("| --- " * 6 + "|")
    for kind in (*CAUSES, "all"):
        if some := [fault for fault in faults if kind in (fault.kind, "all")]:
            restarts, steps = [f.seconds_to_restart for f in some], [f.seconds_to_step for f in some]
            named, timed = sum(bool(fault.named) for fault in some), len(steps) - steps.count(None)
            print(f"| {kind} | {len(some)} | {named} | {spread(restarts)} | {timed} | {spread(steps)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--faults", type=int, default=100, help="shared among the interpreters")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--python", action="append", help="an interpreter with Meshloom; may be repeated")
    parser.add_argument("--per-run", type=int, default=10, help="faults in one run")
    parser.add_argument("--steps", type=int, default=600, help="steps in one run")
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.folder is None:
        folder = tempfile.mkdtemp(prefix="meshloom-soak-")
        mount = 'mkdir "$0/disk" && mount -t tmpfs -o size=64m tmpfs "$0/disk" && exec "$@" --folder "$0"'
        os.execvp("unshare", ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, folder, *sys.orig_argv])

    rng = random.Random(options.seed)
    (options.folder / "text").write_text(" ".join(str(rng.randrange(1000)) for _ in range(5000)))
    faults = [Fault.draw(rng) for _ in range(options.faults)]
    pythons, sound = [os.path.abspath(python) for python in options.python or [sys.executable]], True
    for index, python in enumerate(pythons):
        share = faults[index :: len(pythons)]
        runs = soak(python, share, options.folder, options)
        outcomes = [run["outcome"] for run in runs]
        restarts = sum(run["restarts"] for run in runs)
        print(f"\nJAX {jax_version(python)}: {len(share)} faults and {restarts} restarts")
        print("Runs:", ", ".join(f"{outcomes.count(outcome)} {outcome}" for outcome in sorted(set(outcomes))))
        print_table(share)
        sys.stdout.flush()
        sound &= set(outcomes) <= {"equal", "named error"}
    print(f"\nThe logs are in {options.folder}")
    sys.exit(0 if sound else 1)


if __name__ == "__main__":
    main()
