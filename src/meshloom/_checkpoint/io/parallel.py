"""Work shared among threads and among processes, with no failure lost."""

import threading
from collections.abc import Callable, Iterable
from typing import Any

from meshloom import _cluster
from meshloom._checkpoint.errors import CheckpointError, DamagedError

Task = Callable[[], None]


def run_all(tasks: Iterable[Task], threads: int) -> None:
    """Run `tasks`, drawing each only when a thread is free. Stops at the first failure, and raises it."""
    # An executor would draw every task at once, and refuses work once the main thread has ended.
    remaining = iter(tasks)
    drawing = threading.Lock()
    failures: list[BaseException] = []

    def work() -> None:
        try:
            while not failures:
                with drawing:
                    task = next(remaining, None)
                if task is None:
                    return
                task()
        except BaseException as error:
            failures.append(error)

    helpers = [threading.Thread(target=work, name="meshloom-checkpoint") for _ in range(threads - 1)]
    for helper in helpers:
        helper.start()
    work()
    for helper in helpers:
        helper.join()
    if failures:
        raise failures[0]


def together(topic: str, work: Callable[[], Any]) -> list[Any]:
    """Run `work` on every process and return its JSON results by rank. If it fails on one, all raise."""
    failure = None
    try:
        with _cluster.compiling():  # Slow storage is not a stall.
            outcome = {"result": work()}
    except _cluster.HostError:
        raise
    except Exception as error:
        failure = error
        outcome = {"error": str(error) or repr(error), "damaged": isinstance(error, DamagedError)}
    outcomes = _cluster.exchange(topic, outcome)
    failed = [rank for rank, outcome in enumerate(outcomes) if "error" in outcome]
    if not failed:
        return [outcome["result"] for outcome in outcomes]
    # Damage sends a caller on to an older checkpoint, so all must draw the same conclusion.
    rank = min(failed, key=lambda rank: outcomes[rank]["damaged"])
    damaged = outcomes[rank]["damaged"]
    if failure is not None and isinstance(failure, DamagedError) == damaged:
        raise failure
    raise (DamagedError if damaged else CheckpointError)(f"on process {rank}: {outcomes[rank]['error']}")


def alone(topic: str, work: Callable[[], Any]) -> list[Any]:
    """`together`, for work that concerns no other process."""
    return [work()]
