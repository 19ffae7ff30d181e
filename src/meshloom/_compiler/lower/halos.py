"""Give each device a window onto a split dimension: a halo, a shifted tile, or a tile of another length."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from meshloom._compiler.place.reshard import Move
from meshloom._graph.factors import Window
from meshloom._graph.graph import Shape, Value
from meshloom._graph.placement import Placement
from meshloom._graph.rules.indexing import or_nothing

# Beyond this many rounds of messages, one collective is quicker.
_MOST_ROUNDS = 3

Permute = Callable[[Any, list[tuple[int, int]]], Any]


class _Message(NamedTuple):
    sender: int
    receiver: int
    start: int
    """In the whole dimension, as is `stop`."""
    stop: int


def window_moves(value: Value, dim: int, size: int, axes: tuple[str, ...], parts: int, window: Window) -> list[Move]:
    """From a tile whose dimension `dim` is one of `parts` pieces of `size` elements, or else all of them."""
    tile, where = value.shape, value.placement or Placement.whole(value.shape)
    split, whole = where.with_dim(dim, axes), where.with_dim(dim, ())

    def resized(length: int) -> Shape:
        return (*tile[:dim], length, *tile[dim + 1 :])

    move = Move("exchange", axes, parts, tile, resized(window.length), dim, window=window, size=size, placement=split)
    if not where.dims[dim]:
        return [replace(move, kind="window")]
    if window == (0, tile[dim], tile[dim]):
        return []
    if len(rounds := _rounds(move)) == 1:
        return [replace(move, kind="realign")]
    if len(rounds) - 1 <= _MOST_ROUNDS:
        return [move]
    if size <= parts * window.length:
        gather = Move("all_gather", axes, parts, tile, resized(size), dim, placement=whole)
        return [gather, replace(move, kind="window", before=gather.after)]
    offered = whole._replace(partial=where.partial.union(axes))
    offer = replace(move, kind="offer", after=resized(parts * window.length), placement=offered)
    return [offer, Move("reduce_scatter", axes, parts, offer.after, move.after, dim, placement=split)]


def local_window(move: Move, array: Any, index: Any) -> Any:
    start, step, length = _window(move)
    ends = start, start + (move.parts - 1) * step
    before, after = max(0, -min(ends)), max(0, max(ends) + length - move.size)
    return lax.dynamic_slice_in_dim(
        padded(array, move.dim, before, after), start + before + index * step, length, move.dim
    )


def offer(move: Move, tile: Any, index: Any) -> Any:
    """The windows of all devices, end to end, with zeros for what this one does not hold."""
    start, step, length = _window(move)
    wanted = (start + step * np.arange(move.parts)[:, None] + np.arange(length)).ravel()
    at = np.where(wanted < move.size, wanted, -1).astype(np.int32) - index * tile.shape[move.dim]
    found = jnp.take(tile, at, move.dim, mode="clip")
    own = lax.broadcast_in_dim((at >= 0) & (at < tile.shape[move.dim]), found.shape, [move.dim])
    return or_nothing(own, found)


def exchange(move: Move, tile: Any, index: Any, permute: Permute) -> Any:
    (start, step, length), dim, held = _window(move), move.dim, tile.shape[move.dim]
    if step == held:
        return _halos(move, tile, permute)
    result = lax.full((*tile.shape[:dim], length, *tile.shape[dim + 1 :]), 0, tile.dtype)
    at = lax.broadcasted_iota(np.int32, result.shape, dim)
    for number, messages in enumerate(_rounds(move)):
        if not messages:
            continue
        count = max(message.stop - message.start for message in messages)
        # For each device: where its piece begins, where the piece that it gets belongs, and which part of that counts.
        table = np.zeros((move.parts, 4), np.int32)
        for sender, receiver, low, high in messages:
            table[sender, 0] = first = min(low - sender * held, held - count)
            table[receiver, 1:] = np.subtract([sender * held + first, low, high], start + receiver * step)
        places = table[[message.receiver for message in messages], 1].tolist()
        before, after = max(0, *places), max(0, length - count - min(places))
        first, place, low, high = jnp.asarray(table)[index]
        piece = lax.dynamic_slice_in_dim(tile, first, count, dim)
        if number:
            piece = permute(piece, [(message.sender, message.receiver) for message in messages])
        placed = lax.dynamic_slice_in_dim(padded(piece, dim, before, after), before - place, length, dim)
        result = lax.select((at >= low) & (at < high), placed, result)
    return result


def padded(array: Any, dim: int, before: int, after: int) -> Any:
    if not before and not after:
        return array
    config = [(before, after, 0) if other == dim else (0, 0, 0) for other in range(array.ndim)]
    return lax.pad(array, np.zeros((), array.dtype), config)


def _halos(move: Move, tile: Any, permute: Permute) -> Any:
    """Every device needs the same pieces of its neighbours."""
    (start, held, length), pieces = _window(move), []
    pairs = [(message.sender, message.receiver) for messages in _rounds(move) for message in messages]
    for shift in range(start // held, (start + length - 1) // held + 1):
        low, high = max(start - shift * held, 0), min(start + length - shift * held, held)
        piece = lax.slice_in_dim(tile, low, high, axis=move.dim)
        needed = [(sender, receiver) for sender, receiver in pairs if sender - receiver == shift]
        pieces.append(permute(piece, needed) if shift and needed else piece)
    return lax.concatenate(pieces, move.dim)


def _window(move: Move) -> Window:
    assert move.window is not None
    return move.window


@lru_cache(maxsize=1024)
def _rounds(move: Move) -> list[list[_Message]]:
    """What each device keeps for itself, and then rounds in which each sends and receives at most once."""
    (start, step, length), held = _window(move), move.before[move.dim]
    messages = []
    for receiver in range(move.parts):
        low, high = max(start + receiver * step, 0), min(start + receiver * step + length, move.size)
        for sender in range(low // held, (high - 1) // held + 1) if low < high else ():
            messages.append(_Message(sender, receiver, max(low, sender * held), min(high, (sender + 1) * held)))
    rounds = [[message for message in messages if message.sender == message.receiver]]
    busy: list[set[int]] = []
    for message in sorted(messages, key=lambda message: message.sender - message.receiver):
        ends = {message.sender, ~message.receiver}
        if message.sender != message.receiver:
            number = next((i for i, taken in enumerate(busy) if taken.isdisjoint(ends)), len(busy))
            if number == len(busy):
                busy.append(set())
                rounds.append([])
            busy[number] |= ends
            rounds[number + 1].append(message)
    return rounds
