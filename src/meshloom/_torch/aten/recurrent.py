"""Recurrent layers, each as one `scan` over time."""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from meshloom._torch.aten.products import linear
from meshloom._torch.aten.random import dropped
from meshloom._torch.table import lowers

State = tuple[Array, ...]
Cell = Callable[[Array, Array, State], State]
"""From the products with the input and with the hidden state, and the state, to the next state."""


def _lstm(of_input: Array, of_hidden: Array, state: State) -> State:
    enter, forget, candidate, leave = jnp.split(of_input + of_hidden, 4, -1)
    memory = jax.nn.sigmoid(forget) * state[1] + jax.nn.sigmoid(enter) * jnp.tanh(candidate)
    return jax.nn.sigmoid(leave) * jnp.tanh(memory), memory


def _gru(of_input: Array, of_hidden: Array, state: State) -> State:
    (reset, keep, new), (own_reset, own_keep, own_new) = jnp.split(of_input, 3, -1), jnp.split(of_hidden, 3, -1)
    candidate = jnp.tanh(new + jax.nn.sigmoid(reset + own_reset) * own_new)
    return (candidate + jax.nn.sigmoid(keep + own_keep) * (state[0] - candidate),)


def _through_time(
    cell: Cell, x: Array, state: State, weights: Sequence[Array], has_biases: bool, reverse: bool
) -> tuple[State, Array]:
    biases = weights[2:4] if has_biases else (None, None)
    projections = weights[4 if has_biases else 2 :]

    def step(state: State, of_input: Array) -> tuple[State, Array]:
        hidden, *rest = cell(of_input, linear(state[0], weights[1], biases[1]), state)
        hidden = linear(hidden, projections[0], None) if projections else hidden
        return (hidden, *rest), hidden

    return lax.scan(step, state, linear(x, weights[0], biases[0]), reverse=reverse)


def _layers(
    cell: Cell,
    x: Array,
    /,
    hx: Array | State,
    params: State,
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
    *,
    key: Array | None,
) -> State:
    starts, ways = hx if isinstance(hx, tuple) else (hx,), 1 + bidirectional
    each, ends = len(params) // (num_layers * ways), list[State]()
    x = x.swapaxes(0, 1) if batch_first else x
    for layer in range(num_layers):
        if layer and key is not None:
            x = dropped(x, dropout, jax.random.fold_in(key, layer))
        outputs = []
        for way in range(ways):
            at = layer * ways + way
            state, weights = tuple(start[at] for start in starts), params[at * each : (at + 1) * each]
            end, output = _through_time(cell, x, state, weights, has_biases, reverse=bool(way))
            ends.append(end)
            outputs.append(output)
        x = jnp.concatenate(outputs, -1)
    return x.swapaxes(0, 1) if batch_first else x, *map(jnp.stack, zip(*ends, strict=True))


_CELLS: dict[str, Cell] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda of_input, of_hidden, _: (jnp.tanh(of_input + of_hidden),),
    "rnn_relu": lambda of_input, of_hidden, _: (jax.nn.relu(of_input + of_hidden),),
}
for _name, _cell in _CELLS.items():
    lowers(
        _name, operands="result", draws=lambda given: given["train"] and given["dropout"] and given["num_layers"] > 1
    )(partial(_layers, _cell))
