"""A step on two large embedding tables, against the dense step of `jax.jit` and PyTorch's sparse Adagrad.

python benchmarks/tables.py [--rows 2000000] [--rounds 15] [--quick]

The job has two tables of 32 columns, and 512 examples with 6 ids for each table. Meshloom and `jax.jit` run the same
step, with `optax.adagrad` as it is. At ten times the rows the state takes 10 GB; `--quick` uses a tenth of the rows.
"""

import argparse
import importlib.util
import itertools
import statistics
import time
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax

import meshloom as ml

NAMES, WIDTH, EXAMPLES, IDS, RATE = ("users", "items"), 32, 512, 6, 0.05
OPTIMIZER = optax.adagrad(RATE)


def make_state(rows):
    params = {
        name: jnp.broadcast_to(0.1 * jnp.cos(jnp.arange(WIDTH) + i), (rows, WIDTH)) for i, name in enumerate(NAMES)
    }
    return params, OPTIMIZER.init(params)


def loss_of(params, batch, dtype):
    users, items = (jnp.take(params[name].astype(dtype), batch[name], 0).astype(np.float32).sum(1) for name in NAMES)
    return optax.sigmoid_binary_cross_entropy((users * items).sum(-1), batch["clicked"]).mean()


def step(state, batch, dtype=np.float32, microbatches=1):
    params, slots = state
    if microbatches > 1:
        loss, gradients = ml.accumulate(partial(loss_of, dtype=dtype), params, batch, microbatches=microbatches)
    else:
        loss, gradients = jax.value_and_grad(loss_of)(params, batch, dtype)
    updates, slots = OPTIMIZER.update(gradients, slots, params)
    return (optax.apply_updates(params, updates), slots), loss


def make_batch(rows, seed, examples=EXAMPLES):
    generator = np.random.default_rng(seed)
    ids = {name: generator.integers(0, rows, (examples, IDS), np.int32) for name in NAMES}
    return ids | {"clicked": generator.integers(0, 2, examples).astype(np.float32)}


def make_loop(rows, devices, **options):
    return ml.Loop(partial(step, **options), partial(make_state, rows), mesh=ml.Mesh({"data": devices}))


def with_jit(rows, donate):
    compiled, state = jax.jit(step, donate_argnums=0 if donate else ()), jax.jit(partial(make_state, rows))()

    def run(batch):
        nonlocal state
        state, loss = jax.block_until_ready(compiled(state, batch))
        return loss

    return run


def with_torch(rows):
    import torch

    torch.sparse.check_sparse_tensor_invariants.disable()
    weights = [torch.tensor(np.asarray(make_state(rows)[0][name])) for name in NAMES]
    bags = [torch.nn.EmbeddingBag.from_pretrained(x, freeze=False, mode="sum", sparse=True) for x in weights]
    optimizer = torch.optim.Adagrad([bag.weight for bag in bags], RATE, initial_accumulator_value=0.1)

    def run(batch):
        users, items = (bag(torch.from_numpy(batch[name])) for bag, name in zip(bags, NAMES, strict=True))
        scores, clicked = (users * items).sum(-1), torch.from_numpy(batch["clicked"])
        loss = torch.nn.functional.binary_cross_entropy_with_logits(scores, clicked)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return run


def one_by_one(step):
    return lambda batches: [float(step(batch)) for batch in batches]


def race(entries, rounds):
    """The median seconds of a step, for entries of (function of some batches, rows, steps a round) that take turns."""
    batches = {
        rows: itertools.cycle([make_batch(rows, seed) for seed in range(256)]) for _, rows, _ in entries.values()
    }
    first = [run([make_batch(100, 0)] * 2) for run, _, _ in entries.values()]
    np.testing.assert_allclose(first, first[:1] * len(first), rtol=1e-4, err_msg="The peers compute different things.")
    seconds = {name: [] for name in entries}
    for number in range(rounds):
        for name in np.random.default_rng(number).permutation(list(entries)):
            run, rows, steps = entries[name]
            # The threads of the entry before may still be spinning.
            run(list(itertools.islice(batches[rows], steps // 3)))
            start = time.perf_counter()
            run(list(itertools.islice(batches[rows], steps)))
            seconds[name].append((time.perf_counter() - start) / steps)
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    for name, median in medians.items():
        print(f"{name:40} {median * 1e3:8.2f} ms")
    return medians


def against_peers(rows, rounds):
    entries = {}
    for devices in (1, 4):
        entries[f"step, data:{devices}"] = one_by_one(make_loop(rows, devices).step), rows, 30
        entries[f"run, data:{devices}"] = make_loop(rows, devices).run, rows, 30
    entries |= {name: (one_by_one(with_jit(rows, "donated" in name)), rows, 1) for name in ("jit", "jit, donated")}
    if importlib.util.find_spec("torch"):
        entries["PyTorch"] = one_by_one(with_torch(rows)), rows, 30
    else:
        print("PyTorch is not installed; the `benchmarks` extra has it.")
    found = race(entries, rounds)
    dense = min(found["jit"], found["jit, donated"])
    for form in ("step", "run"):
        print(f"{form} on 4 devices: {dense / found[f'{form}, data:4']:.1f} times the dense step's speed (target: 15)")
        if peer := found.get("PyTorch"):
            print(f"{form} on 1 device: {peer / found[f'{form}, data:1']:.2f} times PyTorch's speed (target: 1)")


def with_more_rows(rows, rounds, devices):
    loops = {f"data:{devices}, {count:,} rows": (make_loop(count, devices), count) for count in (rows, 10 * rows)}
    few, many = race({name: (loop.run, count, 30) for name, (loop, count) in loops.items()}, rounds).values()
    small, large = (loop.explain().compiled.memory_analysis().temp_size_in_bytes for loop, _ in loops.values())
    print(f"Ten times the rows: {many / few:.2f} times the time, {large / small:.2f} the temporaries (targets: 1.3)")


def against_the_plan(rows, rounds):
    for examples in (EXAMPLES, 4 * EXAMPLES):
        batches, state = [make_batch(rows, seed, examples) for seed in range(30)], partial(make_state, rows)
        best = ml.plan(step, state, batches[0], mesh="data:4", update="sharded", compiles=1).best
        run, seconds = ml.Loop(step, state, plan=best).run, []
        for _ in range(rounds + 2):
            start = time.perf_counter()
            run(batches)
            seconds.append((time.perf_counter() - start) / len(batches))
        ratio = best.estimated_step_seconds / statistics.median(seconds[2:])
        print(f"The plan's estimate for {examples} examples: {ratio:.2f} times the time (target: 0.75 to 1.25)")


def traffic(rows):
    """The limit is twice the rows that are looked up, forward and back. The last case looks up over an eighth."""
    cases = {
        "as it is": (EXAMPLES, {}),
        "bfloat16": (EXAMPLES, {"dtype": jnp.bfloat16}),
        "two microbatches": (EXAMPLES, {"microbatches": 2}),
        "many ids": (rows // 180 * 4, {}),
    }
    for name, (examples, options) in cases.items():
        sent = make_loop(rows, 4, **options).explain(make_batch(rows, 0, examples)).sent_bytes
        moved = 2 * len(NAMES) * examples * IDS * WIDTH * np.dtype(options.get("dtype", np.float32)).itemsize
        print(f"Sent on 4 devices, {name:21} {sent / 2**20:8.2f} MiB, {sent / moved:.2f} times the rows (target: 2)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--quick", action="store_true")
    options = parser.parse_args()
    rows, rounds = (options.rows // 10, 3) if options.quick else (options.rows, options.rounds)
    ml.initialize(cpu_devices=4)
    against_peers(rows, rounds)
    for devices in (1, 4):
        with_more_rows(rows, rounds, devices)
    against_the_plan(rows, rounds)
    traffic(rows)
