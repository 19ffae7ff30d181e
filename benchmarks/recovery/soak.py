"""Run jobs on three hosts through seeded faults, and compare their losses with an unbroken run's."""

import argparse
import json
import os
import random
import signal
import statistics
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from hosts import shell
from run import Ended, Run, jax_version

HOSTS = 3
SIGNALS = {"kill": signal.SIGKILL, "stop": signal.SIGSTOP, "SIGTERM": signal.SIGTERM}
KINDS = {"kill": 4, "stop": 2, "SIGTERM": 1, "lost host": 3, "cut link": 3, "frozen host": 1, "two at once": 3}
KINDS |= {"damaged snapshot": 1, "damaged checkpoint": 1, "full disk": 1}
MOMENTS = ("training", "snapshot or save", "recovery")
TRAIN = "train ../text --width 8 --heads 1 --layers 1 --context 8 --batch 6 --optimizer sgd --learning-rate 0.01"
JOBS = {"train": f"{TRAIN} --mesh data:3 --save-every 100", "script": "--save-every 45 --snapshot-every 10 --rest 0.01"}
STEPS = {"train": 2500, "script": 700}
# Most of a cold start is compilation. These keep it short, and change no collective.
QUICK_XLA = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
QUICKER_ON_0_10 = " --xla_cpu_use_fusion_emitters=false"
STALL_SECONDS = 3
ROUNDING = 1e-4


@dataclass
class Fault:
    kind: str
    moment: str
    hosts: list[int]
    fraction: float
    """How far into its moment it strikes, and how long it lasts."""
    seconds_to_step: float | None = None
    """None if another fault came first."""

    @classmethod
    def draw(cls, rng: random.Random) -> "Fault":
        (kind,) = rng.choices(list(KINDS), list(KINDS.values()))
        moment = rng.choice(MOMENTS[:2] if kind in list(KINDS)[-3:] else MOMENTS)
        return cls(kind, moment, rng.sample(range(HOSTS), 2), rng.random())


class Soaked(Run):
    def __init__(self, number: int, parent: Path, python: str, job: str, least: int | None) -> None:
        options = f"--no-pin --stall-timeout {STALL_SECONDS} --startup-timeout 60 --max-restarts 100"
        options += f" --min-processes {least}" * bool(least)
        flags = QUICK_XLA + QUICKER_ON_0_10 * jax_version(python).startswith("0.10.")
        env = {"XLA_FLAGS": flags, "JAX_PLATFORMS": "cpu", "XDG_CACHE_HOME": str(parent / "cache")}
        super().__init__(
            number, HOSTS, parent, options, python, f"{JOBS[job]} --steps {STEPS[job]} --out disk/run", env
        )
        self.job, self.disk, self._size, self.stepped_at = job, self.folder / "disk", 0, 0.0
        self.disk.mkdir()
        shell(f"mount -t tmpfs -o size=64m tmpfs {self.disk}")
        for host in range(HOSTS):
            self.hosts.launch(host)

    def steps_after(self, moment: float) -> bool:
        """Whether the newest start, which came after `moment`, has taken a step."""
        size, starts = self._size, self.events("started")
        with suppress(FileNotFoundError):
            size = (self.disk / "run/metrics.jsonl").stat().st_size if self.job == "train" else len(self.events("step"))
        if size > self._size:
            self.stepped_at = time.time()
        self._size = size
        return bool(starts) and moment < starts[-1]["time"] < self.stepped_at - 0.1

    def await_moment(self, fault: Fault, since: float) -> None:
        if fault.moment == "recovery":
            until = time.time() + 3 * STALL_SECONDS  # The last fault may have needed none.
            self.wait(lambda: [e for e in self.events("started") if e["time"] > since] or time.time() > until)
            time.sleep(1.5 * fault.fraction)
        elif fault.moment == "training":
            time.sleep(fault.fraction)
        else:
            before = self._keeping()
            self.wait(lambda: self._keeping() - before, pause=0.001)
            time.sleep(0.02 * fault.fraction)

    def _keeping(self) -> set:
        marker = self.folder / "snapshotting"
        return {marker.exists() and marker.stat().st_mtime_ns, *self._checkpoints("step-*")}

    def _checkpoints(self, pattern: str) -> list[Path]:
        with suppress(FileNotFoundError):  # An old one was deleted under us.
            return sorted((self.disk / "run" / ("checkpoints" * (self.job == "train"))).glob(pattern))
        return self._checkpoints(pattern)

    def strike(self, fault: Fault) -> None:
        """Returns once the host, the link or the disk is back."""
        hosts, (host, other), struck = self.hosts, fault.hosts, time.time()

        def last() -> None:
            until = time.time() + 1 + 4 * STALL_SECONDS * fault.fraction
            self.wait(lambda: time.time() > until)

        def lose(*lost: int) -> None:
            for each in lost:
                hosts.connect(each, fault.fraction * 1000 % 1 < 0.5)  # A machine with no power closes no connection.
                hosts.kill(each)
            last()
            for each in lost:
                hosts.connect(each, True)
                hosts.launch(each)

        match fault.kind:
            case "lost host":
                lose(host)
            case "two at once" if fault.fraction < 0.4:
                lose(host, other)
            case "two at once":
                hosts.signal_rank(other, signal.SIGKILL)
                lose(host) if fault.fraction < 0.7 else hosts.signal_rank(host, signal.SIGSTOP)
            case "cut link":
                hosts.connect(host, False)
                last()
                hosts.connect(host, True)
            case "frozen host":
                for number in (signal.SIGSTOP, signal.SIGCONT):
                    hosts.signal_rank(host, number)
                    hosts.launchers[host].send_signal(number)
                    last() if number == signal.SIGSTOP else None
            case "full disk":
                with suppress(OSError), (self.disk / "ballast").open("wb", buffering=0) as file:
                    while True:
                        file.write(bytes(1 << 20))
                self.wait(lambda: self.events("started")[-1]["time"] > struck)
                (self.disk / "ballast").unlink()
            case "damaged snapshot" | "damaged checkpoint":
                self._damage(fault)
                hosts.signal_rank(host, signal.SIGKILL)
            case _:
                hosts.signal_rank(host, SIGNALS[fault.kind])

    def _damage(self, fault: Fault) -> None:
        """Flip a byte in each part of a snapshot on one host or two, or in the newest of several checkpoints."""
        files = []
        with suppress(OSError):
            if fault.kind == "damaged snapshot":
                for host in fault.hosts[: 1 + (fault.fraction > 0.5)]:
                    held = Path(f"/proc/{self.hosts.launchers[host].pid}/fd").iterdir()
                    files += [file for file in held if "meshloom-snapshot" in os.path.realpath(file)]
            elif len(whole := self._checkpoints("*/manifest.json")) > 2:
                files = [max(filter(Path.is_file, whole[-1].parent.rglob("c*")), key=lambda file: file.stat().st_size)]
        for path in files:
            with suppress(OSError, IndexError), path.open("r+b", buffering=0) as file:
                os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, 1)[0] ^ 0xFF]), 1)

    def losses(self) -> list[tuple[int, float]]:
        """For a script, of the steps that were done twice too."""
        lines = (self.disk / "run/metrics.jsonl").read_text().splitlines() if self.job == "train" else None
        return [(row["step"], row["loss"]) for row in (map(json.loads, lines) if lines else self.events("step"))]

    def judged(self, expected: list[tuple[int, float]]) -> str:
        with suppress(Ended):
            self.wait(lambda: False)
        if any(launcher.poll() for launcher in self.hosts.launchers.values()):
            return "failed"
        losses, right = self.losses(), dict(expected)
        is_complete = (
            [step for step, _ in losses] == list(right) if self.job == "train" else dict(losses).keys() == right.keys()
        )
        if not is_complete or (self.job == "script" and {tuple(e["seen"]) for e in self.events("seen")} != {(1, 1)}):
            return "wrong"
        if all(loss == right[step] for step, loss in losses):
            return "bit for bit"
        has_changed = {event["started"] for event in self.events("started")} != {HOSTS}
        return (
            "up to rounding"
            if has_changed and all(abs(loss / right[step] - 1) < ROUNDING for step, loss in losses)
            else "wrong"
        )

    def close(self) -> None:
        super().close()
        shell(f"umount -l {self.disk}")


def lane(number: int, python: str, faults: list[Fault], expected: dict, folder: Path, per_run: int) -> list[str]:
    """Deals the faults to one run after another, and returns how each ended."""
    waiting, outcomes = list(faults), []
    while waiting:
        turn = number + len(outcomes)
        job, least = list(JOBS)[turn % 2], [2, 1, None][turn % 3]
        with closing(Soaked(number, folder, python, job, least)) as run:
            dealt, struck = [], 0.0
            try:
                with suppress(Ended):
                    while waiting and len(dealt) < per_run:
                        if waiting[0].moment != "recovery":
                            await_step(run, dealt, struck)
                        run.await_moment(waiting[0], struck)
                        dealt.append(waiting.pop(0))
                        struck = time.time()
                        run.strike(dealt[-1])
                    await_step(run, dealt, struck)
                outcomes.append(run.judged(expected[job]))
            except TimeoutError:
                outcomes.append("hung")
            kinds = [f"{fault.kind} {fault.hosts}" for fault in dealt]
            print(outcomes[-1], job, least, run.folder, len(run.events("started")), "starts:", *kinds, file=sys.stderr)
    return outcomes


def await_step(run: Soaked, dealt: list[Fault], struck: float) -> None:
    """A short cut or freeze, or a fault on a host that was left out, needs no restart."""
    settled = time.time() + 2 * STALL_SECONDS + 4
    run.wait(lambda: run.steps_after(struck) or (run.steps_after(0) and run.stepped_at > settled))
    if dealt and run.steps_after(struck):
        first = [e["time"] for e in run.events("step") if e["time"] > run.events("started")[-1]["time"]]
        dealt[-1].seconds_to_step = first[0] - struck if first else None


def soak(options: argparse.Namespace, folder: Path) -> bool:
    rng = random.Random(options.seed)
    (folder / "text").write_text(" ".join(str(rng.randrange(1000)) for _ in range(5000)))
    faults, expected = [Fault.draw(rng) for _ in range(options.faults)], {}

    def unbroken(number: int, job: str) -> None:
        with closing(Soaked(number, folder, options.python, job, None)) as run, suppress(Ended):
            try:
                run.wait(lambda: False)
            finally:
                expected[job] = list(dict(run.losses()).items())
        assert len(expected[job]) == STEPS[job], f"the unbroken run in {run.folder} failed"

    with ThreadPoolExecutor(max(options.lanes, 2)) as pool:
        list(pool.map(unbroken, range(2), JOBS))
        shares = [
            (n, options.python, faults[n :: options.lanes], expected, folder, options.per_run)
            for n in range(options.lanes)
        ]
        outcomes = Counter(outcome for ended in pool.map(lambda share: lane(*share), shares) for outcome in ended)
    print(f"JAX {jax_version(options.python)}, {len(faults)} faults. Runs:", dict(outcomes))
    print("Moments:", dict(Counter(fault.moment for fault in faults)))
    for kind in KINDS:
        seconds = [fault.seconds_to_step for fault in faults if fault.kind == kind]
        timed = [value for value in seconds if value is not None]
        spread = f"{statistics.median(timed):.1f} ({max(timed):.1f}) s of {len(timed)}" if timed else ""
        print(f"| {kind} | {len(seconds)} | {spread} |")
    return outcomes.keys() <= {"bit for bit", "up to rounding"}
