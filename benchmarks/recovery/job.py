"""What the launchers run: `meshloom train`, or a user's script. Each leaves its id, for the faults to find it."""

import argparse
import json
import os
import sys
import time
from dataclasses import replace
from pathlib import Path

ROWS = 12


def log(**values: object) -> None:
    with open("events", "a") as file:
        file.write(json.dumps({"time": time.time(), **values}) + "\n")


def counting_job(steps: int) -> tuple:
    """A regression whose state counts how often it has seen each example. Its ballast makes a snapshot take a while."""
    import jax
    import jax.numpy as jnp
    import numpy as np

    def step(state: dict, batch: dict) -> tuple:
        loss, gradient = jax.value_and_grad(lambda w: jnp.mean((jnp.tanh(batch["x"] @ w) - batch["x"]) ** 2))(
            state["w"]
        )
        return state | {"w": state["w"] - 0.05 * gradient, "seen": state["seen"].at[batch["ids"]].add(1)}, loss

    def batch(number: int) -> dict:
        return {
            "x": np.random.default_rng(number).random((ROWS, 64), np.float32),
            "ids": ROWS * number + np.arange(ROWS),
        }

    state = {"w": np.zeros((64, 64), np.float32), "seen": np.zeros(ROWS * steps, np.int32)}
    return step, state | {"ballast": np.arange(2**20, dtype=np.float32)}, batch


def reference_job(width: int, layers: int) -> tuple:
    sys.path.append(str(Path(__file__).parents[1]))
    import reference_job

    job = reference_job.Job(replace(reference_job.MODEL, width=width, layers=layers))
    return job.step, job.init, lambda number: job.batch(2, number)


def script(options: argparse.Namespace) -> None:
    import jax

    import meshloom as ml

    compilations = []
    jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: compilations.append(event))
    ml.initialize()
    step, state, batch = reference_job(*options.size) if options.size else counting_job(options.steps)
    loop, is_first = ml.Loop(step, state, mesh=ml.Mesh("data:-1")), jax.process_index() == 0
    with ml.CheckpointManager(options.out) as manager:
        began = time.time()
        saved = manager.restore(loop)
        if is_first:
            log(restored=saved and saved.step, seconds=time.time() - began, in_memory=bool(saved) and not saved.path)
        data = map(batch, range(options.steps))
        with ml.Infeed(data, mesh=loop.mesh, position=saved and saved.position) as feed:
            for done, rows in enumerate(feed, saved.step + 1 if saved else 1):
                loss = float(loop.step(rows))
                if is_first:
                    log(
                        step=done,
                        loss=loss,
                        processes=jax.process_count(),
                        compiled=sum("backend_compile" in e for e in compilations),
                    )
                if options.save_every and done % options.save_every == 0:
                    manager.save(done, loop, position=feed.position)
                elif options.snapshot_every and done % options.snapshot_every == 0:
                    Path("snapshotting").touch()
                    manager.snapshot(done, loop, position=feed.position)
                elif (
                    options.when_due and manager.snapshot(done, loop, position=feed.position, if_due=True) and is_first
                ):
                    log(snapshot=done)
                time.sleep(options.rest)
    if not options.size:
        seen = loop.state["seen"]
        log(seen=[int(seen.min()), int(seen.max())])


if __name__ == "__main__":
    Path(f"pid-{os.environ['HOST']}-{os.environ['MESHLOOM_LOCAL_RANK']}").write_text(str(os.getpid()))
    if os.environ["MESHLOOM_RANK"] == "0":
        log(started=int(os.environ["MESHLOOM_PROCESS_COUNT"]))
    if sys.argv[1] == "train":
        from meshloom._cli.main import main

        main()
    parser = argparse.ArgumentParser()
    parser.add_argument("--out")
    parser.add_argument("--size", type=int, nargs=2, help="the reference job's width and layers")
    for name in ("--steps", "--save-every", "--snapshot-every"):
        parser.add_argument(name, type=int, default=0)
    parser.add_argument("--when-due", action="store_true")
    parser.add_argument("--rest", type=float, default=0, help="seconds after each step")
    script(parser.parse_args())
