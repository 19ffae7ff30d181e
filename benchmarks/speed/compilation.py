"""How long Meshloom takes before the first step."""

import gc
import time
from dataclasses import replace
from functools import partial

import jax
from jax.sharding import NamedSharding, PartitionSpec
from speed.jax_peers import compile_step

import meshloom as ml
from meshloom._compiler.collectives import Replicas
from meshloom._compiler.sharding import shard_step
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
    return {"seconds": _take_turns(work, rounds), "limit": 2.0}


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
        Format(x.shape, x.dtype, mesh.jax_mesh, leaf.layout)
        for x, leaf in zip(jax.tree.leaves(state), leaves, strict=True)
    ]
    return partial(
        shard_step,
        jax.make_jaxpr(job.step)(state, batch),
        [*stored, Format(batch.shape, batch.dtype, mesh.jax_mesh, (("data",), ()))],
        [*[False] * len(stored), True],
        [*stored, None],
        Replicas(mesh.jax_mesh, "data"),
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
