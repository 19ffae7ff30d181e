"""Where the experts' axis also splits the batch, send each token only to the devices of its experts.

The program has a gather of the tokens, the experts' kernel, and a reduce-scatter of what that gives. Those two moves
then hand their operands on as they are, and the kernel's node sends the rows itself, once it knows which are wanted.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from meshloom._compiler.lower.collectives import Group
from meshloom._compiler.module import Module
from meshloom._compiler.place.reshard import Move
from meshloom._graph.graph import Node, Value, users_of
from meshloom._graph.jaxprs import pass_through
from meshloom._graph.kernels import Kernel
from meshloom._graph.placement import named


def dispatch_tokens(module: Module) -> None:
    """Send a token only to the devices of its experts, in place of a gather of all the tokens."""
    for graph in module.graph.graphs():
        users, makers = users_of(graph), {value: node for node in graph.nodes for value in node.outputs}
        routed = {node for node in graph.nodes if node.traits.kernel and node.params["kernel"].routes_rows}
        for node in (node for node in graph.nodes if node in routed):
            # The tokens are gathered along the experts' axes, and perhaps along those of their hidden width.
            of_experts, gather = named(node.inputs[3].placement.dims[0]), makers.get(node.inputs[0])
            axes = gather.moves[0].axes if gather and gather.moves else of_experts
            if not of_experts or not set(of_experts) <= set(axes):
                continue

            def moves_rows(mover: Node | None, kind: str, axes: tuple[str, ...] = axes) -> bool:
                move = mover.moves[0] if mover and len(mover.moves) == 1 else None
                return move is not None and (move.kind, move.axes, move.dim) == (kind, axes, 0) and _is_even(move)

            def has_tokens(value: Value, node: Node = node) -> bool:
                return value.shape == node.inputs[0].shape

            taken = [
                i
                for i in (0, len(node.inputs) - 1)
                if has_tokens(value := node.inputs[i])
                and moves_rows(makers.get(value), "all_gather")
                and routed.issuperset(users[value])
                and len({(user.inputs[2], user.inputs[3].placement.dims[0]) for user in users[value] if user}) == 1
            ]
            scatter, *others = users[node.outputs[0]] or [None]
            returns = scatter is not None and not others and moves_rows(scatter, "reduce_scatter")
            if taken or returns:
                assert node.run is not None
                for mover in [*(makers[node.inputs[i]] for i in taken), *([scatter] if scatter and returns else [])]:
                    mover.run = pass_through
                node.run = _Dispatched(node.run, node.params["kernel"], module.group(axes), of_experts, taken, returns)
                node.label = module.label("ragged-all-to-all", axes, "the tokens of a mixture")


def _is_even(move: Move) -> bool:
    short, long = sorted((move.before[0], move.after[0]))
    return short * move.parts == long


@dataclass(frozen=True)
class _Dispatched:
    run: Callable[..., Sequence[Any]]
    kernel: Kernel
    group: Group
    of_experts: tuple[str, ...]
    taken: Sequence[int]
    """The operands that come as this device's own tokens."""
    returns: bool

    def __call__(self, *given: Any) -> Sequence[Any]:
        group, operands = self.group, list(given)
        # By device and token: whether this device wants that one's, and whether that one wants this one's.
        wanted = self.kernel.wanted_rows(operands, lax.axis_index(self.of_experts)).reshape(group.parts, -1)
        asked = lax.all_to_all(wanted, group.axes, 0, 0)
        for i in self.taken:
            tile = operands[i]
            rows = jnp.broadcast_to(tile.reshape(-1, tile.shape[-1]), (*asked.shape, tile.shape[-1]))
            operands[i] = self._exchanged(rows, asked, wanted).reshape(-1, *tile.shape[1:])
        first, *others = self.run(*operands)
        if self.returns:
            terms = self._exchanged(first.reshape(*wanted.shape, -1), wanted, asked)
            first = terms.sum(0).reshape(-1, *first.shape[1:])
        return [first, *others]

    def _exchanged(self, rows: Any, sent: Any, received: Any) -> Any:
        """`rows` are `[devices, tokens, width]`. Those that do not travel arrive as zeros."""
        packed = jnp.take_along_axis(rows, jnp.argsort(~sent, axis=1, stable=True)[..., None], 1, mode="clip")
        arrived = self.group.ragged(packed, sent.sum(1, dtype=np.int32), received.sum(1, dtype=np.int32))
        places = jnp.maximum(jnp.cumsum(received, axis=1, dtype=np.int32) - 1, 0)
        return jnp.where(received[..., None], jnp.take_along_axis(arrived, places[..., None], 1, mode="clip"), 0)
