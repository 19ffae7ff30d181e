"""How long the reference job takes to recover, and what its snapshots cost. Each host has one process and one core."""

import os
import signal
import statistics
import sys
import time
from contextlib import closing
from itertools import pairwise
from pathlib import Path

from run import Run

SIZES = {"reference": "384 4", "tenfold": "960 9"}


def started(folder: Path, job: str, size: str = "reference") -> Run:
    job = f"--size {SIZES[size]} --steps 100000 --out run {job}"
    run = Run(0, 2, folder, "--max-restarts 100", sys.executable, job, {"JAX_PLATFORMS": "cpu"})
    for host, core in enumerate(sorted(os.sched_getaffinity(0))[:2]):
        run.hosts.launch(host, {core})
    return run


def first_step_after(run: Run, moment: float) -> dict:
    def found() -> list[dict]:
        starts = [event["time"] for event in run.events("started") if event["time"] > moment]
        return [event for event in run.events("step") if starts and event["time"] > starts[0]]

    run.wait(found, pause=0.2)
    return found()[0]


def restart(folder: Path, size: str, rounds: int) -> None:
    """Kills come at three points between snapshots. Then a host is replaced by one with empty memory."""
    began = time.time()
    with closing(started(folder, "--when-due", size)) as run:
        cold = first_step_after(run, began)["time"] - began
        print(f"{size}: a cold start takes {cold:.1f} s")
        for delay in [0.5, 2, 3.5] * rounds + [None]:
            taken = len(run.events("snapshot"))
            run.wait(lambda: len(run.events("snapshot")) > taken + 1, pause=0.1)  # noqa: B023
            time.sleep((delay or 1) + 2 * (size == "tenfold"))
            struck, reached = time.time(), run.events("step")[-1]["step"]
            if delay:
                run.hosts.signal_rank(taken % 2, signal.SIGKILL)
            else:
                run.hosts.kill(1)
                run.hosts.launch(1, {sorted(os.sched_getaffinity(0))[1]})
            first = first_step_after(run, struck)
            run.wait(lambda: any(e["step"] > reached and e["time"] >= first["time"] for e in run.events("step")), 0.2)  # noqa: B023
            new = next(e for e in run.events("step") if e["step"] > reached and e["time"] >= first["time"])
            restored = run.events("restored")[-1]
            assert restored["in_memory"] and not list(run.folder.glob("run/step-*"))
            print(
                f"  {f'a kill {delay} s after a snapshot' if delay else 'a new host'}: "
                f"{restored['seconds']:.2f} s to restore, "
                f"{first['time'] - struck:.1f} s to a step, {first['compiled']} compilations, "
                f"{reached - restored['restored']} steps again, {new['time'] - struck:.1f} s to a new one, "
                f"{(new['time'] - struck) / cold:.2f} of a cold start",
                flush=True,
            )


def cost(folder: Path, seconds: float) -> None:
    """A snapshot's cost is the time of the steps round it, over that of those before. The machine's drift cancels."""
    with closing(started(folder, "--when-due")) as run:
        first_step_after(run, 0)
        time.sleep(seconds)
        took = {b["step"]: b["time"] - a["time"] for a, b in pairwise(run.events("step"))}
        taken = [event for event in run.events("snapshot")[1:] if event["snapshot"] + 6 in took]
    costs = [sum(took[e["snapshot"] + n] - took[e["snapshot"] + 1 - n] for n in range(1, 7)) for e in taken]
    gaps = [b["time"] - a["time"] for a, b in pairwise(taken)]
    share = statistics.median(costs) / statistics.median(gaps)
    print(
        f"{len(costs)} snapshots, at most {max(gaps):.1f} s apart, "
        f"cost {statistics.median(costs):.3f} s each: {share:.1%}"
    )


def useful(folder: Path, job: str, minutes: int) -> None:
    """The share of the time, from the first step on, that goes to steps which are kept."""
    with closing(started(folder, job)) as run:
        first = first_step_after(run, 0)
        for minute in range(minutes):
            time.sleep(max(first["time"] + 60 * minute + 30 + 1.7 * minute - time.time(), 0))
            run.hosts.signal_rank(minute % 2, signal.SIGKILL)
        time.sleep(max(first["time"] + 60 * minutes - time.time(), 0))
        steps, starts = run.events("step"), [event["time"] for event in run.events("started")]
    took = {b["step"]: b["time"] - a["time"] for a, b in pairwise(steps) if b["step"] == a["step"] + 1}
    for moment in starts:  # The first step of a start has the recovery in it.
        took.pop(next(event["step"] for event in steps if event["time"] > moment), None)
    total, kept = steps[-1]["time"] - first["time"], steps[-1]["step"] - first["step"]
    print(
        f"{job}: {len(starts) - 1} kills, {kept} new steps in {total:.0f} s; "
        f"they took {sum(took.values()) / total:.1%} of it, "
        f"and {kept * statistics.median(took.values()) / total:.1%} at the median step's time"
    )
