"""Reads "FOLDER STEP FRACTION" lines, and for each forks a writer and kills it that far into a save.

Forking spares each trial the imports. Replies with the last step that the writer saw committed.
"""

import os
import signal
import sys
import time

import jax
import numpy as np

from meshloom import CheckpointManager, save


def state(step):
    return {name: np.full(20_000, step * 10 + index, np.int32) for index, name in enumerate("abc")}


def write(folder, step, report):
    manager = CheckpointManager(f"{folder}/run", keep=1)
    manager.restore()
    frozen = jax.device_put(np.arange(20_000, dtype=np.int32))
    while True:
        manager.save(step, state(step) | {"frozen": frozen})
        manager.wait()
        save(f"{folder}/overwritten", state(step))
        os.write(report, b"%d\n" % step)
        step += 1


def trial(folder, step, fraction):
    reader, report = os.pipe()
    child = os.fork()
    if child == 0:
        write(folder, step, report)
    os.close(report)
    with open(reader) as commits:
        commits.readline()
        start = time.perf_counter()
        last = commits.readline()
        time.sleep(fraction * (time.perf_counter() - start))
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        return int([last, *commits][-1])


if __name__ == "__main__":
    for line in sys.stdin:
        folder, step, fraction = line.rsplit(maxsplit=2)
        print(trial(folder, int(step), float(fraction)), flush=True)
