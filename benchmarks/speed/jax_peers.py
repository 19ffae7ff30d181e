"""Meshloom, and the ways to run the same step with JAX alone. Each function yields a peer's forms."""

import math
import time
from dataclasses import replace
from functools import partial
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.flatten_util import ravel_pytree
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from reference_job import ADAMW, CLIP
from speed import jobs
from speed.runner import CHECKED_STEPS, Runner, take
from speed.settings import COMPILER_OPTIONS

import meshloom as ml

_WAIT_EVERY = 12


def meshloom(track, forms):
    mesh = ml.Mesh(track.mesh.shape, devices=track.mesh.devices)
    for form in forms:
        yield (
            _planned(track)
            if form == "plan"
            else _looping("meshloom", form, ml.Loop(track.job.step, track.state, mesh=mesh), track)
        )


def _planned(track):
    started = time.perf_counter()
    plan = ml.plan(track.job.step, track.state, track.batches[0])
    seconds, best = time.perf_counter() - started, plan.best
    form = _joined(*(f"{axis}:{size}" for axis, size in best.mesh.items()), best.update)
    form += f", {best.microbatches} microbatches" * ((best.microbatches or 1) > 1)
    form += f", recompute {best.recompute}" * bool(best.recompute)
    form += f", interleave {best.interleave}" * bool(best.interleave)
    runner = _looping("meshloom", form, ml.Loop(track.job.step, track.state, plan=plan), track)
    return replace(runner, compile_seconds=seconds, estimated_seconds=best.estimated_step_seconds)


def by_hand(track):
    for form, (job, options) in jobs.by_hand(track.job).items():
        yield _looping("by_hand", form, ml.Loop(job.step, track.state, **options), track)


def _looping(peer, form, loop, track):
    run = partial(_through_step if form == "step" else _through_run, loop, track.batches)
    started = time.perf_counter()
    if form == "step":
        loop.explain(track.batches[0])
    seconds = time.perf_counter() - started if form == "step" else None
    losses = [float(loss) for loss in run(CHECKED_STEPS)]
    report = loop.explain()
    return Runner(peer, form, run, losses, report.device_bytes, report.peak_bytes, seconds)


def _through_run(loop, batches, steps):
    return loop.run(take(batches, steps))


def _through_step(loop, batches, steps):
    return jax.block_until_ready([loop.step(batch) for batch in take(batches, steps)])


def plain_jit(track):
    specs = jax.tree.map(lambda leaf: P(), track.state)
    yield from _forms("jit", track, {"": track.job.step}, track.state, specs)


def annotated_jit(track):
    """The weights are replicated, and each slot is split on its first divisible dimension."""

    def split(leaf):
        dims = [dim for dim, size in enumerate(leaf.shape) if size % track.mesh.size == 0]
        return P(*[None] * dims[0], "data") if dims else P()

    specs = jax.tree.map(lambda leaf: P(), track.state[0]), *jax.tree.map(split, track.state[1:])
    yield from _forms("annotated", track, {"": track.job.step}, track.state, specs)


def hand_written(track):
    """ZeRO on flat buffers, which is right for clipping and AdamW only because it is written for them."""
    gather = partial(lax.all_gather, axis_name="data", tiled=True)
    scatters = {
        "psum_scatter": lambda rows: lax.psum_scatter(rows, "data"),
        "all_to_all": lambda rows: lax.all_to_all(rows, "data", 0, 0).sum(0),
    }
    yield from _zero("shard_map", track, gather, scatters, partial(lax.psum, axis_name="data"))


def floor(track):
    """The hand-written step with local stand-ins for its collectives. Its losses mean nothing."""
    gather = partial(jnp.tile, reps=track.mesh.size)
    for runner in _zero("floor", track, gather, {"": lambda rows: rows.sum(0)}, lambda local: local):
        runner.losses = None
        yield runner


def _zero(peer, track, gather, scatters, total):
    count, params = track.mesh.size, track.state[0]
    leaves, structure = jax.tree.flatten(params)
    for packing, groups in (("one buffer", lambda xs: [xs]), ("a buffer a leaf", lambda xs: xs)):
        sizes, unravels = zip(
            *((flat.size, unravel) for flat, unravel in map(ravel_pytree, groups(leaves))), strict=True
        )

        def pack(tree, groups=groups):
            flats = [ravel_pytree(group)[0] for group in groups(jax.tree.leaves(tree))]
            return [jnp.pad(flat, (0, -flat.size % count)) for flat in flats]

        def step(scatter, state, batch, sizes=sizes, unravels=unravels, pack=pack):
            shards, slots = state
            whole = [f(gather(shard)[:n]) for f, shard, n in zip(unravels, shards, sizes, strict=True)]
            loss, gradients = track.job.loss_and_gradients(structure.unflatten(jax.tree.leaves(whole)), batch)
            gradients = [scatter(flat.reshape(count, -1)) / count for flat in pack(gradients)]
            loss, squares = total(jnp.stack([loss / count, sum(jnp.vdot(g, g) for g in gradients)]))
            scale = CLIP / jnp.maximum(jnp.sqrt(squares), CLIP)
            updates, slots = ADAMW.update([g * scale for g in gradients], slots, shards)
            return (optax.apply_updates(shards, updates), slots), loss

        buffers = jax.jit(pack)(params)
        state = jax.device_get((buffers, jax.jit(ADAMW.init)(buffers)))
        specs = jax.tree.map(lambda leaf: P("data") if leaf.ndim else P(), state)
        steps = {
            _joined(packing, name): jax.shard_map(
                partial(step, scatter),
                mesh=track.mesh.jax_mesh,
                in_specs=(specs, P("data")),
                out_specs=(specs, P()),
                check_vma=False,
            )
            for name, scatter in scatters.items()
        }
        yield from _forms(peer, track, steps, state, specs)


def _forms(peer, track, steps, first_state, specs):
    """Each step, donated and not, with each set of options. They take turns on one state."""
    named = partial(NamedSharding, track.mesh.jax_mesh)
    shardings = jax.tree.map(named, specs)
    # Unlike Meshloom, the peers find their batches on the devices.
    batches = [_place(batch, named(P("data"))) for batch in track.batches]
    state = None

    def run(compiled, count):
        nonlocal state
        losses = []
        for batch in take(batches, count):
            state, loss = compiled(state, batch)
            losses.append(loss)
            # XLA's CPU runtime deadlocks when 32 calls are queued.
            if len(losses) % _WAIT_EVERY == 0:
                losses[-_WAIT_EVERY].block_until_ready()
        jax.block_until_ready(state)
        return losses

    for (name, step), donated, options in product(steps.items(), (True, False), COMPILER_OPTIONS):
        state = jax.tree.map(_place, first_state, shardings)
        started = time.perf_counter()
        compiled = compile_step(step, state, batches[0], (shardings, named(P())), donated, options)
        seconds = time.perf_counter() - started
        yield Runner(
            peer,
            _joined(name, "donated" if donated else "not donated", *(f"{k}={v}" for k, v in options.items())),
            partial(run, compiled),
            [float(loss) for loss in run(compiled, CHECKED_STEPS)],
            sum(math.prod(x.sharding.shard_shape(x.shape)) * x.itemsize for x in jax.tree.leaves(state)),
            _peak_bytes(compiled.memory_analysis()),
            seconds,
        )


def compile_step(step, state, batch, out_shardings, donated=True, options=None):
    # A new function each time, so that no form is spared its tracing by another's.
    jitted = jax.jit(partial(step), out_shardings=out_shardings, donate_argnums=(0,) if donated else ())
    return jitted.lower(state, batch).compile(options or None)


def _place(array, sharding):
    return jax.make_array_from_callback(array.shape, sharding, lambda index: np.array(array[index]))


def _peak_bytes(memory):
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    return held - memory.alias_size_in_bytes


def _joined(*words):
    return ", ".join(filter(None, words))


PEERS = {"jit": plain_jit, "annotated": annotated_jit, "shard_map": hand_written, "floor": floor, "by_hand": by_hand}
