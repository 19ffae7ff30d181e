"""A module's forward pass in JAX, for one signature of its arguments."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
from torch.export.graph_signature import InputKind

from meshloom._torch.arrays import jax_type
from meshloom._torch.export import Exported, export
from meshloom._torch.faults import refusal
from meshloom._torch.masks import fuse_attention
from meshloom._torch.program import Arrays, Op, Source, Value, needed, read_from_outside, run
from meshloom._torch.reading import Reader
from meshloom._torch.rewrites import rewrite
from meshloom._torch.rolling import Roller
from meshloom._torch.tensors import Tensor
from meshloom._torch.trees import Arguments, Slot
from meshloom._torch.weights import Weights


@dataclass(frozen=True)
class Translation:
    ops: list[Op]
    """Before any is rolled."""
    draw: Op | None
    """The first that needs a key."""
    function: Callable[..., tuple[list[jax.Array], dict[str, jax.Array]]]
    """From the parameters, buffers, inputs and key, to the results' arrays and the buffers that changed."""
    outline: Any

    def results(self, arrays: list[jax.Array]) -> Any:
        return jax.tree.map(lambda x: arrays[x.index] if isinstance(x, Slot) else x, self.outline)


def translate(
    module: Any, weights: Weights, arguments: Arguments, operations: Mapping[Any, Callable[..., Any]], remat: bool
) -> Translation:
    exported, reader = export(module, arguments), Reader(operations)
    results, changed = _read(exported, reader, weights)
    outputs = [*results, *changed.values()]
    ops = needed(reader.ops, outputs)
    if faults := [*exported.faults, *((op.place.line, op.fault) for op in ops if op.fault)]:
        raise refusal(module, faults)
    ops = needed(fuse_attention(rewrite(ops), reader.constants), outputs)
    keys = {value for value in read_from_outside(ops) if value.source and value.source.kind == "keys"}
    if remat and not any(op.place.blocks for op in ops):
        raise ValueError("remat=True computes again each block of a ModuleList or a Sequential, and none ran; drop it")
    rolled = Roller(ops, outputs, remat).roll(ops)

    @jax.jit
    def forward(
        params: Any, buffers: Any, inputs: Any, key: jax.Array | None
    ) -> tuple[list[jax.Array], dict[str, Any]]:
        given = {"params": params, "buffers": jax.lax.stop_gradient(buffers), "inputs": inputs}
        given |= {"constants": reader.constants, "keys": [] if key is None else [jax.random.split(key, reader.draws)]}
        arrays = run(rolled, Arrays(given), outputs)
        new = zip(changed, jax.lax.stop_gradient(arrays[len(results) :]), strict=True)
        return arrays[: len(results)], {name: x.astype(buffers[name].dtype) for name, x in new}

    return Translation(ops, next((op for op in ops if keys & set(op.inputs())), None), forward, exported.outline)


def _read(exported: Exported, reader: Reader, weights: Weights) -> tuple[list[Value], dict[str, Value]]:
    """The results, and the new values of the buffers that change."""
    program, state, inputs, count = exported.program, dict[str, Tensor](), list[Tensor](), 0
    placeholders = program.graph.find_nodes(op="placeholder")
    for spec, node in zip(program.graph_signature.input_specs, placeholders, strict=True):
        example = node.meta["val"]
        if spec.kind == InputKind.CONSTANT_TENSOR:
            inputs.append(reader.constant(program.constants[spec.target]))
            if not spec.target.rpartition(".")[2].startswith("lifted_tensor"):
                state[spec.target.removeprefix("module.")] = inputs[-1]
            continue
        value = Value(tuple(example.shape), jax_type(example.dtype))
        if spec.kind == InputKind.USER_INPUT:
            value.source, count = Source("inputs", count), count + 1
            inputs.append(Tensor(value))
            continue
        if (name := weights.own_name.get(spec.target.removeprefix("module."))) is None:
            raise ValueError(f"the module has gained {spec.target.removeprefix('module.')}; call from_torch again")
        value.source = weights.sources[name]
        inputs.append(state.setdefault(name, Tensor(value)))
    before = {name: tensor.value for name, tensor in state.items()}
    results = [reader.read(tensor) for tensor in reader.graph(program.graph_module, inputs)]
    changed = {name: tensor.value for name, tensor in state.items() if tensor.value is not before[name]}
    for name in reversed(exported.assigned):
        changed[weights.own_name.get(name, name)] = results.pop()
    for name, value in changed.items():
        line, leaf = value.maker.place.line if value.maker else "", weights.leaves.get(name)
        if leaf is None or leaf.is_weight or leaf.like.shape != value.shape:
            cause = f"The forward pass changes {name}. Only a registered buffer may change, and it must keep its shape."
            exported.faults.append((line, cause))
    return results, changed
