"""Prove from a model's operations that texts which share a row cannot reach each other."""

import math
from collections.abc import Sequence

from meshloom._torch.aten import pointwise
from meshloom._torch.masks import counted_by
from meshloom._torch.program import Op, Value

_MOVES = {"transpose", "permute", "expand", "slice", "select", "cat", "stack", "split", "split_with_sizes", "chunk"}
_MOVES |= {"unbind", "detach", "dropout", "embedding", "one_hot", "zeros_like", "ones_like", "full_like"}
_ON_THE_LAST = {"linear", "layer_norm", "rms_norm"}
_ALONG = {"sum", "mean", "amax", "max", "var", "softmax", "topk", "sort", "gather", "scatter", "linalg_vector_norm"}


def keeps_texts_apart(ops: Sequence[Op], tokens: int) -> bool:
    """The program reads one row of `tokens` ids and their positions. No other size is a multiple of that.

    A value is apart if each token's part depends only on that token's own text, and on its position in that.
    """
    mixed: set[Value] = set()
    for op in ops:
        inputs = [op.first, op.others["k"], op.others["v"]] if op.name == "attention" else op.inputs()
        by_token = [x for x in inputs if _has_tokens(x, tokens)]
        if not mixed.isdisjoint(inputs):
            mixed.update(op.outputs)
        # Transformers' experts sort the tokens, and give each its own result back.
        elif any(kind.endswith("Experts") for kind in op.place.classes):
            continue
        elif not by_token:
            is_even = op.name in ("expand", "zeros", "ones", "full", "zeros_like", "ones_like", "full_like")
            mixed.update(x for x in op.outputs if _has_tokens(x, tokens) and not is_even)
        elif any(x.shape.count(tokens) != 1 for x in (*by_token, *op.outputs)) or not _is_by_token(op, tokens):
            mixed.update(op.outputs)
    return mixed.isdisjoint(ops[-1].outputs)


def _has_tokens(value: Value, tokens: int) -> bool:
    return any(size % tokens == 0 for size in value.shape if size)


def _is_by_token(op: Op, tokens: int) -> bool:
    if op.name in _MOVES or op.lowering.function.__module__ == pointwise.__name__:
        return True
    if not isinstance(op.first, Value) or tokens not in op.first.shape:
        return False
    shape, result = op.first.shape, op.outputs[0].shape
    axis = shape.index(tokens)
    if op.name == "attention":
        counts = [counted_by(segments) for segments in op.others["segments"] or [op.first]]
        return not op.others["real_keys"] and all(x and x.source and x.source.kind == "inputs" for x in counts)
    if op.name == "reshape":
        return math.prod(shape[:axis]) == math.prod(result[: result.index(tokens)])
    if op.name in _ON_THE_LAST:
        return axis < len(shape) - len(op.others.get("normalized_shape", [1])) and op.inputs().count(op.first) == 1
    dims = op.others.get("dim")
    dims = (dims,) if isinstance(dims, int) else dims
    return op.name in _ALONG and bool(dims) and all(dim % len(shape) != axis for dim in dims or ())
