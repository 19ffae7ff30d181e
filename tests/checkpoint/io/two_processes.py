"""One of two processes that save and restore together. Writes what happened to FOLDER/RANK.json."""

import json
import signal
import sys
import warnings
from pathlib import Path

import jax
import numpy as np

import meshloom as ml
from meshloom._checkpoint.format.arrays import StoredArray
from meshloom._state.variable import backing_of

ml.initialize(cpu_devices=2)
folder, rank, mesh = Path(sys.argv[1]), jax.process_index(), ml.Mesh("data:4")
seen = {"write_chunk": [], "read_chunk": []}


def record(name, method):
    def recorded(self, position, *args):
        seen[name].append(f"{self.entry.paths[0]}{list(position)}")
        return method(self, position, *args)

    setattr(StoredArray, name, recorded)


def state(fill):
    return {
        "rows": ml.Variable(np.arange(7.0, dtype="f4") + fill, mesh=mesh, layout=("data",)),
        "count": fill,
    }


def local_sum(tree):
    return sum(float(shard.data.sum()) for shard in backing_of(tree["rows"]).cell.buffer().addressable_shards)


def failure(call, *args):
    try:
        call(*args)
    except ValueError as error:
        return str(error)
    return "no error"


for name in seen:
    record(name, getattr(StoredArray, name))
manager = ml.CheckpointManager(folder / "run")
manager.save(1, state(1))
manager.restore(state(0))
report = {name: sorted(set(chunks)) for name, chunks in seen.items()}

manager.save(2, state(2))
manager.wait()
if rank == 0:
    next((folder / "run" / "step-00000002").rglob("c.3")).unlink()
target = state(0)
report["damage"] = failure(ml.restore, folder / "run" / "step-00000002", target)
report["after damage"] = local_sum(target)
with warnings.catch_warnings(record=True):
    report["fell back to"] = manager.restore(target).step
report["after falling back"] = local_sum(target)

report["other trees"] = failure(ml.save, folder / "bad", {"w": np.zeros(2 + rank)})
report["one bad leaf"] = failure(ml.save, folder / "bad", {"w": "text" if rank else 1})
report["other folders"] = failure(ml.save, folder / f"own-{rank}", state(1))

with ml.CheckpointManager(folder.with_name("preempted")) as manager:
    step = 0
    while step < 9 and not (stop := manager.stop_requested()):
        step += 1
        if (rank, step) == (1, 3):
            signal.raise_signal(signal.SIGTERM)
    manager.save(step, state(step))
report["stopped"] = [stop, step]

frozen = ml.Variable(np.arange(40_001, dtype="f4"), mesh=mesh, layout=("data",))
own = jax.device_put(np.ones(20_000, "f4"))
report["rewritten"] = []
with ml.CheckpointManager(folder.with_name("frozen"), keep=None) as manager:
    for step in range(1, 7):
        if step == 4 and rank == 1:
            own = jax.device_put(np.ones(20_000, "f4"))
        if step == 5 and rank == 0:
            # A chunk that the other process checks.
            next((folder.with_name("frozen") / "step-00000003").glob("*/0/c.1")).write_bytes(b"damaged")
        seen["write_chunk"].clear()
        manager.save(step, {"frozen": frozen, "own": own, "step": step})
        manager.wait()
        report["rewritten"].append(sorted(chunk for chunk in seen["write_chunk"] if chunk != "step[]"))
(folder / f"{rank}.json").write_text(json.dumps(report))
