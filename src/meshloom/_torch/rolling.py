"""Roll repeated blocks into a `scan`, so that one is compiled for all.

PyTorch's numbered modules say where a block may begin. Whether blocks are alike is decided by their operations alone.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp

from meshloom._torch.program import Op, Value, as_function, mapped, read_from_outside
from meshloom._torch.table import KEPT, Lowering

# Layers may alternate, as Gemma's five with a window and one without do.
_LONGEST_PERIOD = 8
# Weights that are held apart have to be copied into stacks at every step. That pays for many blocks of few weights.
_FEWEST_BLOCKS, _MOST_COPIED = 4, 2**24
_STACK = Lowering(lambda arrays, /: jnp.stack(arrays))
# What lies between the products is cheap to make again, and a scan would have to store every step of it.
_PRODUCTS = jax.checkpoint_policies.save_only_these_names(KEPT, "attention")


class _Unit:
    """The operations of one trip, block by block."""

    def __init__(self, *blocks: Sequence[Op]) -> None:
        ops = [op for block in blocks for op in block]
        self.blocks, self.ops, self.outside = blocks, ops, read_from_outside(ops)
        self.made = [value for op in ops for value in op.outputs]
        self.position = {value: at for at, value in enumerate(self.made)}

    @cached_property
    def signature(self) -> list[Any]:
        names: dict[Value, Any] = {x: f"{at}: {x.shape} {x.dtype}" for at, x in enumerate(self.outside)}
        names |= {x: f"%{at}" for x, at in self.position.items()}
        return [
            (
                op.lowering,
                repr(mapped(names.get, (op.first, *op.others.items()))),
                [(x.shape, x.dtype) for x in op.outputs],
            )
            for op in self.ops
        ]


class Roller:
    def __init__(self, ops: Sequence[Op], outputs: Sequence[Value], remat: bool) -> None:
        self._remat = remat
        in_blocks = read_from_outside([op for op in ops if op.place.blocks])
        weights = {x: x.source for x in in_blocks if x.source and x.source.kind in ("params", "buffers")}
        self._has_stacks = any(source.part is not None for source in weights.values())
        self._may_copy = sum(math.prod(x.shape) for x in weights) <= _MOST_COPIED
        self._readers: dict[Value, list[Op | None]] = defaultdict(list)
        for op in ops:
            for value in op.inputs():
                self._readers[value].append(op)
        for value in outputs:
            self._readers[value].append(None)

    def roll(self, ops: Sequence[Op], depth: int = 0) -> list[Op]:
        blocks, rolled, at = _blocks(ops, depth), list[Op](), 0
        while at < len(blocks):
            if blocks[at][0] is None:
                rolled, at = rolled + blocks[at][1], at + 1
                continue
            alike = [ops for _, ops in itertools.takewhile(lambda x: x[0] == blocks[at][0], blocks[at:])]  # noqa: B023
            units, period = _best_run(alike, self._may_copy) if self._may_copy or self._has_stacks else ([], 1)
            if units:
                rolled += self._scan(units)
            else:
                inner = self.roll(alike[0], depth + 1)
                is_innermost = all(len(op.place.blocks) <= depth + 1 for op in alike[0])
                rolled += [self._recomputed(alike[0])] if self._remat and is_innermost and inner[1:] else inner
            at += len(units) * period or 1
        return rolled

    def _is_read_beyond(self, value: Value, ops: set[Op]) -> bool:
        return not ops.issuperset(self._readers[value])

    def _recomputed(self, ops: Sequence[Op], wanted: Collection[Value] = ()) -> Op:
        unit, inside = _Unit(ops), set(ops)
        outputs = [value for value in unit.made if value in wanted or self._is_read_beyond(value, inside)]
        function = jax.checkpoint(as_function(ops, unit.outside, outputs))
        return Op(
            "block", Lowering(lambda arrays, /: function(*arrays)), tuple(unit.outside), {}, outputs, ops[0].place
        )

    def _scan(self, units: Sequence[_Unit]) -> list[Op]:
        first, inside = units[0], {op for unit in units for op in unit.ops}
        columns = list(zip(*(unit.outside for unit in units), strict=True))
        carried = [column for column in columns if column[1] in first.position]
        closed = [column[0] for column in columns if len(set(column)) == 1]
        sliced = [column for column in columns if column not in carried and len(set(column)) > 1]
        carries = [first.position[column[1]] for column in carried]
        wanted = [
            (trip, at)
            for trip, unit in enumerate(units)
            for at, value in enumerate(unit.made)
            if self._is_read_beyond(value, inside)
        ]
        stored = sorted({at for trip, at in wanted if trip < len(units) - 1 or at not in carries})
        inputs = [*(column[0] for column in carried), *closed, *(column[0] for column in sliced)]
        by_block = self._remat and len(first.blocks) > 1
        leaving = [first.made[at] for at in (*carries, *stored)]
        ops = [self._recomputed(block, leaving) for block in first.blocks] if by_block else first.ops
        body = as_function(ops, inputs, leaving)
        body = body if by_block else jax.checkpoint(body, prevent_cse=False, policy=None if self._remat else _PRODUCTS)

        def scan(starts: Any, /, closed: Any, stacks: Any) -> list[jax.Array]:
            def trip(carry: Any, slices: Any) -> tuple[Any, Any]:
                results = body(*carry, *closed, *slices)
                return tuple(results[: len(carry)]), results[len(carry) :]

            last, each = jax.lax.scan(trip, starts, stacks, length=len(units))
            return [each[stored.index(at)][trip] if at in stored else last[carries.index(at)] for trip, at in wanted]

        stacks = tuple(map(_stacked, sliced))
        starts, outputs = tuple(column[0] for column in carried), [units[trip].made[at] for trip, at in wanted]
        op = Op(
            "scan", Lowering(scan), starts, {"closed": tuple(closed), "stacks": stacks}, outputs, first.ops[0].place
        )
        return [*(stack.maker for stack in stacks if stack.maker), op]


def _blocks(ops: Sequence[Op], depth: int) -> list[tuple[str | None, list[Op]]]:
    """With the path of their list. What a loop does between its blocks goes with the block before."""
    blocks: list[tuple[str | None, list[Op]]] = []
    groups = [(key, list(part)) for key, part in itertools.groupby(ops, lambda op: op.place.blocks[depth : depth + 1])]
    between = 0
    for at, (key, part) in enumerate(groups):
        if key:
            blocks.append((key[0][0], part))
            continue
        if blocks:
            goes_on = at + 1 < len(groups) and groups[at + 1][0][0][0] == blocks[-1][0]
            taken, between = (len(part), len(part)) if goes_on else (between, 0)
            blocks[-1][1].extend(part[:taken])
            part = part[taken:]
        blocks.append((None, part)) if part else None
    return blocks


def _best_run(blocks: Sequence[list[Op]], may_copy: bool) -> tuple[list[_Unit], int]:
    """The trips that begin at the first block and leave the least to compile, and how many blocks each has."""
    best: tuple[list[_Unit], int] = [], 1
    for period in range(1, min(_LONGEST_PERIOD, len(blocks) // 2) + 1):
        if (len(blocks) // period - 1) * period <= (len(best[0]) - 1) * best[1]:
            continue
        units: list[_Unit] = []
        for start in range(0, len(blocks) - period + 1, period):
            unit = _Unit(*blocks[start : start + period])
            if units and not _follows(units, unit):
                break
            units.append(unit)
        is_stacked = any(x.source and x.source.kind != "keys" and x.source.part is not None for x in units[0].outside)
        is_worth_it = len(units) > 1 and (is_stacked or (may_copy and len(units) * period >= _FEWEST_BLOCKS))
        if is_worth_it and (len(units) - 1) * period > (len(best[0]) - 1) * best[1]:
            best = units, period
    return best


def _follows(units: Sequence[_Unit], unit: _Unit) -> bool:
    """Each input must be, in every trip, the same result of the trip before, or one value, or a weight of its own."""
    first, second, last = units[0], (*units, unit)[1], units[-1]
    if len(unit.ops) != len(first.ops) or unit.signature != first.signature:
        return False
    tables = {op.first for op in unit.ops if op.name.startswith("embedding")}
    for start, then, now in zip(first.outside, second.outside, unit.outside, strict=True):
        if then in first.position:
            fits = last.position.get(now) == first.position[then]
        elif then is start:
            fits = now is start
        else:
            # In a stack, a table's update would no longer be sparse.
            fits = all(value.source for value in (start, then, now)) and now not in tables
        if not fits:
            return False
    return any(value in first.position for value in second.outside)


def _stacked(column: Sequence[Value]) -> Value:
    sources = [value.source for value in column if value.source]
    parts = [source.part for source in sources if isinstance(source.part, int)]
    stack = Value((len(column), *column[0].shape), column[0].dtype)
    is_one_stack = len({source[:2] for source in sources}) == 1 and len(parts) == len(column)
    if is_one_stack and (step := parts[1] - parts[0]) > 0 and parts == list(range(parts[0], parts[-1] + 1, step)):
        stack.source = sources[0]._replace(part=slice(parts[0], parts[-1] + 1, step))
        return stack
    Op("stack", _STACK, tuple(column), {}, [stack])
    return stack
