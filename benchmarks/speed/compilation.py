"""How long Meshloom takes before the first step."""

import gc
import time
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from speed.jax_peers import compile_step

import meshloom as ml
from meshloom._compiler.axes import MeshAxes
from meshloom._compiler.driver import shard_step
from meshloom._compiler.module import Port
from meshloom._layout.formats import Format


def compile_times(job, mesh, rounds):
    """From the Python function to an executable. Ours also writes its report."""
    whole, split = (NamedSharding(mesh.jax_mesh, PartitionSpec(*spec)) for spec in ((), ("data",)))
    batch = job.batch(mesh.size)
    state = jax.tree.map(lambda x: x.update(sharding=whole), jax.eval_shape(job.init))
    rows = jax.ShapeDtypeStruct(batch.shape, batch.dtype, sharding=split)
    work = {
        "plain jit": lambda: partial(compile_step, job.step, state, rows, whole),
        "Meshloom": lambda: partial(ml.Loop(job.step, job.init, mesh=mesh).explain, batch),
    }
    return {"seconds": _take_turns(work, rounds), "limit": 1.5}


def first_steps(job, mesh, rounds):
    """Leaves of 8 KiB, which are split, with a clipped update. Placing the state is not timed."""

    def step(leaves, x):
        gradients = jax.grad(lambda leaves: sum(jnp.tanh(x @ leaf).mean() for leaf in leaves))(leaves)
        norm = jnp.sqrt(sum(jnp.square(gradient).sum() for gradient in gradients))
        return [leaf - gradient / jnp.maximum(norm, 1) for leaf, gradient in zip(leaves, gradients, strict=True)], norm

    def wait_for(fn, *arguments):
        return lambda: jax.block_until_ready(fn(*arguments))

    state, x = [np.full((32, 64), i / 1000, np.float32) for i in range(1000)], np.ones((16, 32), np.float32)
    whole, split = (NamedSharding(mesh.jax_mesh, PartitionSpec(*spec)) for spec in ((), ("data",)))
    work = {
        "plain jit": lambda: wait_for(jax.jit(step), jax.device_put(state, whole), jax.device_put(x, split)),
        "Meshloom": lambda: wait_for(ml.Loop(step, state, mesh=mesh).step, x),
    }
    return {"seconds": _take_turns(work, rounds), "limit": 3.0}


def pass_times(job, mesh, rounds):
    """The limit is linear growth, and a fifth more for noise."""
    depths = job.model.layers, 10 * job.model.layers
    jobs = {f"{layers} layers": replace(job, model=replace(job.model, layers=layers)) for layers in depths}
    work = {name: partial(_prepare_pass, deep, mesh) for name, deep in jobs.items()}
    return {"seconds": _take_turns(work, rounds), "limit": 12.0}


def _prepare_pass(job, mesh):
    leaves = ml.Loop(job.step, job.init, mesh=mesh).explain().leaves
    state, batch = jax.eval_shape(job.init), job.batch(mesh.size)
    stored = [
        Port(Format(x.shape, x.dtype, mesh.jax_mesh, leaf.layout), leaf.path, frozenset(["data"]))
        for x, leaf in zip(jax.tree.leaves(state), leaves, strict=True)
    ]
    return partial(
        shard_step,
        jax.make_jaxpr(job.step)(state, batch),
        MeshAxes.of(mesh.jax_mesh, ["data"]),
        [*stored, Port(Format(batch.shape, batch.dtype, mesh.jax_mesh, (("data",), ())), is_batch=True)],
        [*stored, None],
    )


def _take_turns(work, rounds):
    """Each entry of `work` prepares, untimed, the function to time."""
    seconds = {name: [] for name in work}
    for number in range(rounds):
        for name in list(work)[:: -1 if number % 2 else 1]:
            jax.clear_caches()
            timed = work[name]()
            gc.collect()
            started = time.perf_counter()
            timed()
            seconds[name].append(time.perf_counter() - started)
    return seconds
