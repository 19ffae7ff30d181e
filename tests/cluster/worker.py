"""A small training run for the tests to start as real processes, with faults on request."""

import argparse
import json
import os
import signal
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental import multihost_utils

import meshloom as ml

STEPS = 8
OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(0.05))
SHORT_TIMEOUT = 3


def first_state(width=11):
    rng = np.random.default_rng(0)
    params = {"up": rng.normal(size=(5, width)), "down": rng.normal(size=(width, 3))}
    params = jax.tree.map(np.float32, params)
    return params, jax.tree.map(np.asarray, OPTIMIZER.init(params))


def batch_at(index):
    rng = np.random.default_rng(index + 1)
    return rng.normal(size=(12, 5)).astype(np.float32), rng.normal(size=(12, 3)).astype(np.float32)


def step(state, batch):
    params, slots = state
    loss, grads = jax.value_and_grad(lambda p: jnp.mean((jnp.tanh(batch[0] @ p["up"]) @ p["down"] - batch[1]) ** 2))(
        params
    )
    updates, slots = OPTIMIZER.update(grads, slots, params)
    return (optax.apply_updates(params, updates), slots), loss


def show(name, value):
    print(f"{name}={json.dumps(value)}", flush=True)


def misbehave(fault, index):
    """`fault` is "what:rank:step"."""
    what, rank, when = fault.split(":")
    if index != int(when):
        return
    if what in ("stop", "sleep"):
        # Shortened only now, so that a slow start on a loaded machine is not taken for the fault.
        multihost_utils.sync_global_devices("ready")
        ml.initialize(stall_timeout=SHORT_TIMEOUT)
    if what == "kill-in-collective":
        multihost_utils.process_allgather(np.int32(0))
    if jax.process_index() != int(rank):
        if what == "kill-in-collective":
            multihost_utils.process_allgather(np.int32(0))
    elif what == "sleep":
        time.sleep(10**6)
    elif what == "exit":
        sys.exit(3)
    else:
        os.kill(os.getpid(), signal.SIGSTOP if what == "stop" else signal.SIGKILL)


def train(options):
    loop = ml.Loop(step, first_state(), mesh=ml.Mesh("data:-1"))
    manager = options.folder and ml.CheckpointManager(options.folder)
    saved = manager and manager.restore(loop)
    restarts = int(os.environ.get("MESHLOOM_RESTARTS", 0))
    for index in range(saved.step if saved else 0, STEPS):
        for fault in options.faults[restarts : restarts + 1]:
            misbehave(fault, index)
        show("loss", [index, float(loop.step(batch_at(index)))])
        if index + 1 in options.save_at:
            manager.save(index + 1, loop)
            manager.wait()
    show("weights", loop.state[0]["up"].tolist())
    show("devices", [jax.process_count(), jax.device_count()])
    if hasattr(os, "SCHED_BATCH"):
        show("batch_policy", os.sched_getscheduler(0) == os.SCHED_BATCH)


def make_mistakes(folder):
    rank = jax.process_index()

    def attempt(name, action):
        try:
            action()
        except (ValueError, ConnectionError) as error:
            show(name, str(error))

    def first_step(step=step, width=11, mesh="data:4"):
        ml.Loop(step, first_state(width), mesh=ml.Mesh(mesh)).step(batch_at(0))

    attempt("mesh", lambda: first_step(mesh=["data:4", "data:2,model:2"][rank]))
    attempt("state", lambda: first_step(width=11 + rank))
    attempt("program", lambda: first_step(lambda state, batch: step(state, (batch[0] * (2 + rank), batch[1]))))

    def keeping(state):
        return ml.Loop(lambda state, _: (state, None), state, mesh=ml.Mesh("data:4"))

    unseeded = keeping({"same": jnp.ones(3, jnp.bfloat16), "key": jax.random.key(0), "w": np.full(8, rank)})
    attempt("values", unseeded.step)
    attempt("seed", lambda: keeping(lambda: jax.random.normal(jax.random.key(rank), (8,))).run(None, steps=1))
    ml.save(folder, {"w": np.arange(8, dtype=np.int32)})
    unseeded.restore(folder, partial=True)
    unseeded.step()

    loop = ml.Loop(step, first_state(), mesh=ml.Mesh("data:4"))
    show("loss", [0, float(loop.step(batch_at(0)))])
    if rank == 0:
        attempt("read", lambda: loop.state)
    with loop.profile(os.path.join(folder, "traces")):
        show("loss", [1, float(loop.step(batch_at(1)))])
    multihost_utils.sync_global_devices("traced")
    show("traces", sorted(path.relative_to(folder).parts[1] for path in Path(folder).rglob("perfetto_trace.json.gz")))

    def slow_to_trace(state, batch):
        time.sleep(rank * (SHORT_TIMEOUT + 2))
        return step(state, batch)

    loop = ml.Loop(slow_to_trace, first_state(), mesh=ml.Mesh("data:4"))
    batch = batch_at(0)
    multihost_utils.sync_global_devices("ready")
    ml.initialize(stall_timeout=SHORT_TIMEOUT)
    loss = loop.step(batch)
    ml.initialize(stall_timeout=300)
    show("slow", float(loss))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--folder")
    parser.add_argument("--save-at", type=int, nargs="*", default=[])
    parser.add_argument("--faults", nargs="*", default=[], help="one for each attempt")
    parser.add_argument("--mistakes", action="store_true")
    parser.add_argument("--join", nargs=2, metavar=("ADDRESS", "RANK"), help="join with JAX alone")
    options = parser.parse_args()
    if options.join:
        address, rank = options.join
        jax.distributed.initialize(
            address, 2, int(rank), cluster_detection_method="deactivate", coordinator_bind_address=address
        )
    else:
        ml.initialize(cpu_devices=options.devices)
    make_mistakes(options.folder) if options.mistakes else train(options)
