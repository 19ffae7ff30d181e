"""Each expert multiplies its own rows, however unevenly the router deals them."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st
from oracle import assert_trees_close

from meshloom.models._llama.grouped import block_sizes, by_expert

ROWS = 200


def expert(weights, rows, scales):
    return jnp.tanh(rows @ weights[0]) * scales + weights[1]


@jax.jit
def both_ways(weights, rows, scales, counts):
    owner = jnp.searchsorted(jnp.cumsum(counts), np.arange(ROWS), "right")[:, None]

    def by_all(weights, rows, scales):
        return sum((owner == i) * expert([w[i] for w in weights], rows, scales) for i in range(len(counts)))

    def by_blocks(*operands):
        return jnp.where(owner < len(counts), by_expert(expert, block_sizes(50, ROWS), *operands, counts), 0)

    pairs = (jax.vjp(fn, weights, rows, scales) for fn in (by_blocks, by_all))
    used = lambda x: jnp.where(owner < len(counts), x, 0)  # noqa: E731
    return [(out, (grads := pull_back(jnp.cos(out)))[0], *map(used, grads[1:])) for out, pull_back in pairs]


@settings(max_examples=30)
@given(st.lists(st.integers(0, ROWS), min_size=4, max_size=4).map(lambda ends: np.diff([0, *sorted(ends)])))
@example([0, 0, ROWS, 0])
@example([0, 0, 0, 0])
@example([49, 50, 100, 1])
def test_no_row_is_dropped(counts):
    draw = partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    found, expected = both_ways([draw((4, 3, 3)), draw((4, 3))], draw((ROWS, 3)), draw((ROWS, 1)), np.int32(counts))
    assert_trees_close(found, expected, atol=1e-4)


def test_the_rows_that_are_multiplied_are_few_more_than_the_tokens_need():
    sizes = []

    def counting(weights, rows, scales):
        jax.debug.callback(lambda: sizes.append(len(rows)))
        return rows

    counts = np.random.default_rng(0).multinomial(8192, np.random.default_rng(1).dirichlet([20] * 8)).astype(np.int32)
    by_expert(counting, block_sizes(1024, 4096), [np.zeros(8)], *np.zeros((2, 8192, 1), np.float32), counts)
    jax.effects_barrier()
    assert 8192 <= sum(sizes) <= 1.2 * 8192 and len(sizes) <= 12
