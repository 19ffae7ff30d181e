"""Put a quicker form in place of what a module wrote: for indices that move nothing, even bags, and a head's loss."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from meshloom._torch.aten.losses import head_loss
from meshloom._torch.program import Op, Value
from meshloom._torch.table import TABLE, Lowering, is_inexact

_HEAD_LOSS = Lowering(head_loss)


def rewrite(ops: list[Op]) -> list[Op]:
    rewritten: list[Op] = []
    for op in ops:
        if op.name in _REWRITES:
            rewritten += _REWRITES[op.name](op) or []
        rewritten.append(op)
    return rewritten


def _step_of_range(value: Value | None) -> int | None:
    """If its elements, in order, are 0 and the multiples of a step."""
    while value and (view := value.made_by("reshape")):
        value = view.first
    if value is None or not (op := value.made_by("arange")):
        return None
    return op.others.get("step", 1) if "end" not in op.others or op.first == 0 else None


def _index(op: Op) -> None:
    """Transformers builds masks by indexing with ranges. As a look-up, that would gather the batch on a mesh."""
    x, indices, shape = op.first, op.others["indices"], op.outputs[0].shape
    if len(indices) != len(x.shape) or any(_step_of_range(index) != 1 for index in indices):
        return
    if any(math.prod(index.shape) != size for index, size in zip(indices, x.shape, strict=True)):
        return
    axes = [axis - len(index.shape) for index in indices for axis, size in enumerate(index.shape) if size > 1]
    if axes == sorted(set(axes)) and math.prod(shape) == math.prod(x.shape):
        op.become("reshape", TABLE["reshape"][0], x)


def _embedding_bag(op: Op) -> None:
    size = _step_of_range(op.others["offsets"])
    if size and size * op.outputs[0].shape[0] == math.prod(op.others["indices"].shape):
        op.others["bag_size"] = size


def _cross_entropy(op: Op) -> list[Op] | None:
    """Between the product and the loss there may be casts, reshapes, slices of the tokens, factors and a tanh."""
    logits, given = op.first, op.others
    if given["weight"] or given["label_smoothing"] or is_inexact(given["target"]) or logits.dtype == np.float64:
        return None
    if len(logits.shape) == 3 and (turn := logits.made_by("transpose")):
        if {turn.others["dim0"] % 3, turn.others["dim1"] % 3} != {1, 2}:
            return None
        logits = turn.first
    elif len(logits.shape) != 2:
        return None
    between: list[Op] = []
    while (step := logits.made_by("reshape", "slice", "mul", "div", "tanh")) and step.inputs() == [step.first]:
        if step.first.shape[-1:] != logits.shape[-1:] or not is_inexact(step.first) or step.others.get("rounding_mode"):
            return None
        between.insert(0, step)
        logits = step.first
    if not (product := logits.made_by("linear")) or len(logits.shape) < 3 or not math.prod(op.first.shape):
        return None
    x, added = product.first, list[Op]()
    if len(product.others["weight"].shape) != 2:
        return None

    def again(step: Op, x: Value, shape: tuple[int, ...]) -> Value:
        added.append(Op(step.name, step.lowering, x, step.others, [Value((*shape, x.shape[-1]), x.dtype)], op.place))
        return added[-1].outputs[0]

    if x.dtype != logits.dtype:  # Under autocast.
        added.append(Op("reshape", TABLE["reshape"][0], x, {}, [x := Value(x.shape, logits.dtype)], op.place))
    steps = [step for step in between if step.name not in ("reshape", "slice")]
    for step in between:
        if step.name == "slice":
            if step.first.shape[:-1] != x.shape[:-1]:
                return None
            x = again(step, x, step.outputs[0].shape[:-1])
    if product.others["bias"] is None and all(step.name != "tanh" for step in steps):
        while steps:
            x = again(steps.pop(0), x, x.shape[:-1])
    op.become(
        "head_loss",
        _HEAD_LOSS,
        x,
        **product.others,
        **{name: given[name] for name in ("target", "reduction", "ignore_index")},
        squash=partial(_through, steps) if steps else None,
    )
    return added


def _through(steps: list[Op], logits: jax.Array) -> jax.Array:
    for step in steps:
        logits = step.lowering.function(logits, **step.others)
    return logits


_REWRITES: dict[str, Callable[[Op], Any]] = {
    "index": _index,
    "embedding_bag": _embedding_bag,
    "cross_entropy_loss": _cross_entropy,
}
