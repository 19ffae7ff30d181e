"""A step of a Mixtral with 8 experts beside one with 2, when each token takes 2: python benchmarks/experts.py"""

from types import SimpleNamespace

import jax
import numpy as np
from speed.race import take_turns

import meshloom as ml

IDS = np.random.default_rng(0).integers(0, 1000, (4, 513))


def runner(experts):
    model = ml.models.Llama(1000, 512, 512, 2, 8, kv_heads=2, hidden=1792, experts=experts)

    def step(params, ids):
        loss, grads = jax.value_and_grad(model.loss)(params, ids)
        return jax.tree.map(lambda x, dx: x - 1e-3 * dx, params, grads), loss

    loop = ml.Loop(step, lambda: model.init(jax.random.key(0)), mesh=ml.Mesh("data:1"))
    return SimpleNamespace(peer=experts, run=lambda steps: float(loop.step(IDS)), step_seconds=[])


if __name__ == "__main__":
    take_turns(runners := [runner(2), runner(8)], 7, 1)
    two, eight = (each.step_seconds for each in runners)
    print(f"{np.median(two):.2f} and {np.median(eight):.2f} s a step: {np.median(np.divide(two, eight)):.2f}")
