"""Deal a pipeline's layers out to its stages in several rounds. Only the compiled step shows which leaves those are."""

import math
from collections.abc import Callable
from typing import TypeVar

from meshloom._compiler.module import Module, Pipeline
from meshloom._compiler.strategy import Strategy
from meshloom._loop.held import HeldState

_ROUNDS = 2

T = TypeVar("T")


def interleaved(held: HeldState, strategy: Strategy, build: Callable[[], T], module_of: Callable[[T], Module]) -> T:
    """What `build` gives, with the state interleaved if that was asked for, or if it halves the bubble."""
    plain, rounds, is_asked = build(), strategy.interleave or _ROUNDS, strategy.interleave is not None
    before = module_of(plain)
    if rounds == 1 or held.rounds:
        return plain
    obstacles = (_obstacle(pipeline, before, rounds, is_asked) for pipeline in before.pipelines)
    obstacle = next(filter(None, obstacles), None) if before.pipelines else "no microbatches flow through stages"
    if obstacle is None:
        version = held.version
        held.interleave({(pipeline.axes, pipeline.layers): rounds for pipeline in before.pipelines})
        after = module_of(built := build())
        is_whole = [pipeline.rounds for pipeline in after.pipelines] == [rounds] * len(before.pipelines)
        if is_whole and (is_asked or _weights_sent(after) <= _weights_sent(before)):
            return built
        held.interleave({})
        held.version = version  # The programs so far are still good.
        obstacle = "the step scans other stacks than leaves of the loop's state, in their own order"
    if is_asked:
        raise ValueError(
            f"Cannot interleave={rounds}, since {obstacle}. Leave it out; explain() then says how the stages run."
        )
    return plain


def _obstacle(pipeline: Pipeline, module: Module, rounds: int, is_asked: bool) -> str | None:
    stages = math.prod(module.axes.sizes[axis] for axis in pipeline.axes)
    if pipeline.layers % (stages * rounds):
        return f"{pipeline.layers} layers do not divide into {rounds} rounds of {stages} stages"
    return "the last group of microbatches is short" if pipeline.microbatches % stages and not is_asked else None


def _weights_sent(module: Module) -> float:
    """Between stages, and in whole kibibytes. A step that also slices its stacks may have to gather them."""
    staged = {axis for pipeline in module.pipelines for axis in pipeline.axes}
    moves = (move for node in module.graph.nodes for move in node.moves if not staged.isdisjoint(move.axes))
    return sum(move.sent * move.wire.itemsize // 2**10 for move in moves)
