"""A script that needs only `snapshot` and `restore`. It goes on until the file `enough` exists."""

import json
import os
import sys
import time
from pathlib import Path

was_imported = "jax" in sys.modules

import jax  # noqa: E402
import worker  # noqa: E402

import meshloom as ml  # noqa: E402
from meshloom import _cluster  # noqa: E402

events = []
jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: events.append(event))
ml.initialize()
folder, rank = Path(sys.argv[1]), jax.process_index()
(folder / f"pid-{rank}").write_text(str(os.getpid()))
loop = ml.Loop(worker.step, worker.first_state(width=20_000), mesh=ml.Mesh("data:-1"))
with ml.CheckpointManager(folder / "run") as manager:
    saved = manager.restore(loop)
    done, events[:] = saved.step if saved else 0, []
    while not any(_cluster.exchange("enough", (folder / "enough").exists())):
        loss = float(loop.step(worker.batch_at(done)))
        done += 1
        compiled = sum("backend_compile" in event for event in events)
        if rank == 0:
            with (folder / "steps").open("a") as file:
                start = json.loads(os.environ["MESHLOOM_ATTEMPT"])["number"]
                file.write(json.dumps([start, done, loss, jax.process_count(), was_imported, compiled]) + "\n")
        if done % 3 == 1:
            manager.snapshot(done, loop)
        time.sleep(0.2 * (rank == 1))
