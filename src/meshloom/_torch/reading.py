"""From an exported graph, which changes tensors in place and switches gradients off, to a list of pure operations."""

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
import torch
from torch.fx.node import map_aggregate, map_arg

from meshloom._torch import schemas
from meshloom._torch.arrays import as_array, jax_type
from meshloom._torch.aten.indexing import puts_by_mask
from meshloom._torch.faults import SHAPE
from meshloom._torch.program import Op, Place, Source, Value, as_function, needed, read_from_outside
from meshloom._torch.table import TABLE, Like, Lowering, is_inexact
from meshloom._torch.tensors import Builder, Tensor, View

_NONE = Lowering(lambda _: None)
_UNKNOWN = Like((), np.dtype("V1"))
"""For what has a size that depends on the data."""


class Reader(Builder):
    """`operations` has the user's own functions, by an operation or by all its overloads."""

    def __init__(self, operations: Mapping[Any, Callable[..., Any]]) -> None:
        super().__init__()
        self.constants: list[np.ndarray] = []
        self.draws = 0
        self._operations = {target: Lowering(partial(_call_own, function)) for target, function in operations.items()}
        self._has_gradients, self._casts = True, False
        self._decompositions: dict[str, Any] = {}

    def constant(self, tensor: Any) -> Tensor:
        self.constants.append(array := as_array(tensor, "A constant of the module"))
        return Tensor(Value(array.shape, array.dtype, source=Source("constants", len(self.constants) - 1)))

    def graph(self, module: Any, inputs: Sequence[Any]) -> Any:
        known: dict[Any, Any] = {}
        each, outer = iter(inputs), self.place
        for node in module.graph.nodes:
            args, kwargs = map_arg((node.args, node.kwargs), known.__getitem__)
            if node.op == "output":
                self.place = outer
                return args[0]
            if node.op == "placeholder":
                known[node] = next(each)
            elif node.op == "get_attr":
                found = operator.attrgetter(node.target)(module)
                known[node] = self.constant(found) if isinstance(found, torch.Tensor) else found
            else:
                self.place = _place_of(node) or outer
                known[node] = self._call(node, args, kwargs)
        raise AssertionError("a graph ends with its output")

    def _call(self, node: Any, args: Any, kwargs: Any) -> Any:
        target, higher = node.target, torch.ops.higher_order
        if target is operator.getitem:
            return args[0][args[1]]
        if target is higher.wrap_with_set_grad_enabled:
            return self._within(args[1], args[2:], args[0], self._casts)
        if target is higher.wrap_with_autocast:
            return self._within(args[4], args[5:], self._has_gradients, args[2])
        if getattr(target, "__name__", None) == "_set_grad_enabled":  # Inside a cond.
            self._has_gradients = args[0]
            return None
        if target is higher.cond:
            return self._cond(node, *args)
        examples = map_arg((node.args, node.kwargs), lambda x: x.meta.get("val"))
        result = node.meta.get("val")
        if not hasattr(target, "overloadpacket"):
            return self._failed(result, (args, kwargs), f"{getattr(target, '__name__', target)} is not supported.")
        arguments = schemas.named(target, args, kwargs)
        changed = [] if torch.Tag.inplace_view in target.tags else schemas.changed(target)
        if result is None and not changed:
            return None  # An assertion, or a mark for the profiler.
        if schemas.pure_name(target) == "requires_grad":
            return args[0] if arguments["requires_grad"] else self.detached(args[0])
        if changed and (len(changed) > 1 or not isinstance(arguments[changed[0]], Tensor) or result is None):
            for tensor in _tensors_in([arguments[name] for name in changed]):
                fault = f"{target} changes several tensors, or returns none. Use one that returns its result."
                tensor.value = self.add("fault", _NONE, None, {}, [tensor.value.like], fault)[0]
                self.write(tensor, tensor.value)
            return self._failed(result, arguments, f"{target} changes several tensors.")
        made = self._operation(target, arguments, schemas.named(target, *examples), result, bool(changed))
        if not changed:
            return made
        self._change(arguments[changed[0]], self.read(made))
        return arguments[changed[0]]

    def _within(self, module: Any, inputs: Sequence[Any], has_gradients: bool, casts: bool) -> Any:
        before, self._has_gradients, self._casts = (self._has_gradients, self._casts), has_gradients, casts
        results = self.graph(module, inputs)
        self._has_gradients, self._casts = before
        return results

    def _change(self, tensor: Tensor, value: Value) -> None:
        """A change that autograd does not see leaves the tensor's gradient going where it went."""
        if value.like.shape != tensor.value.shape or _UNKNOWN in (value.like, tensor.value.like):
            fault = None if value.like == _UNKNOWN or tensor.value.like == _UNKNOWN else "A tensor is resized in place."
            (value,) = self.add("fault", _NONE, value, {}, [tensor.value.like], fault)
        self.write(tensor, value if self._has_gradients else self.carrying(value, self.read(tensor)))

    def _operation(
        self, target: Any, arguments: dict[str, Any], examples: dict[str, Any], result: Any, is_in_place: bool
    ) -> Any:
        results = list(result) if isinstance(result, tuple | list) else [result]
        likes = tuple(map(_like, results))
        if any(tensor.value.like == _UNKNOWN for tensor in _tensors_in(arguments)) or _UNKNOWN in likes:
            return self._failed(result, arguments, f"{target} {SHAPE}")
        if own := self._operations.get(target) or self._operations.get(target.overloadpacket):
            by_name = tuple(each.name for each in schemas.schema_of(target).arguments if each.kwarg_only)
            made = self.add(str(target), own, self._values(tuple(arguments.values())), {"last": by_name}, likes)
            return _shaped([Tensor(self._tracked(value)) for value in made], result)

        name, first, others = schemas.as_in_table(target, arguments)
        lowering = next((each for each in TABLE.get(name, ()) if each.takes(tuple(others))), None)
        if lowering is None:
            return self._decomposed(target, arguments, examples, result)
        example: Any = next(iter(examples.values()), None)
        is_view = not is_in_place and isinstance(first, Tensor) and all(_shares(x, example) for x in results)
        if is_view and not self._has_gradients and not _returns_itself(target, examples):
            first = self.detached(first)
        try:
            is_for_floats = bool(likes) and is_inexact(likes[0]) and not name.startswith("slice")
            given = {key: self._values(x, is_for_floats) for key, x in others.items()}
            value = self._values(first, is_for_floats)
        except OverflowError as error:
            return self._failed(result, arguments, str(error))
        if name == "index_put" and not _has_fixed_places(value, given):
            return self._failed(result, arguments, f"{target} {SHAPE}")
        if lowering.asks_for("strides"):
            given["strides"] = example.stride(), example.storage_offset()
        if lowering.asks_for("key"):
            given["key"] = self._key() if lowering.draws(given) else None
        written = [others[key] for key in lowering.writes]
        made = self.add(name, lowering, value, given, (*likes, *(x.value.like if x else _UNKNOWN for x in written)))
        if given.get("training", given.get("use_input_stats")):
            for tensor, new in zip(written, made[len(likes) :], strict=True):
                if tensor is not None:
                    self.write(tensor, new)
        if is_view:
            views = (View(name, lowering, tuple(given.items()), likes, index) for index in range(len(made)))
            return _shaped([Tensor(x, first, view, value) for x, view in zip(made, views, strict=True)], result)
        return _shaped([Tensor(self._tracked(x)) for x in made[: len(likes)]], result)

    def _tracked(self, value: Value) -> Value:
        return value if self._has_gradients else self.plain("detach", value, value.like)

    def _values(self, argument: Any, is_for_floats: bool = False) -> Any:
        if isinstance(argument, tuple | list):
            return tuple(self._values(each, is_for_floats) for each in argument)
        return self.read(argument) if isinstance(argument, Tensor) else schemas.fitted(argument, is_for_floats)

    def _key(self) -> Value:
        self.draws += 1
        return Value((), None, source=Source("keys", 0, self.draws - 1))

    def _decomposed(self, target: Any, arguments: dict[str, Any], examples: dict[str, Any], result: Any) -> Any:
        tensors, results = _tensors_in(arguments), result if isinstance(result, tuple | list) else [result]
        if self._casts and results[0].is_floating_point():
            dtype = results[0].dtype
            examples = map_aggregate(examples, lambda x: x.to(dtype) if _is_float(x) else x)
            tensors = [
                Tensor(self.plain("reshape", self.read(x), Like(x.value.shape, jax_type(dtype))))
                if is_inexact(x.value) and x.value.dtype != jax_type(dtype)
                else x
                for x in tensors
            ]
        outline = map_aggregate(examples, lambda x: (x.shape, x.dtype, x.stride()) if torch.is_tensor(x) else x)
        if (key := f"{target}{outline}") not in self._decompositions:
            has_gradient = any(is_inexact(x.value) for x in tensors) and any(is_inexact(_like(x)) for x in results)
            self._decompositions[key] = schemas.decomposed(target, examples, has_gradient)
        if (graph := self._decompositions[key]) is None:
            return self._failed(result, arguments, f"{target} has no JAX function. Give one in operations=.")
        return self.graph(graph, tensors)

    def _failed(self, result: Any, arguments: Any, cause: str) -> Any:
        """What follows from a fault is not another."""
        inputs = tuple(map(self.read, _tensors_in(arguments)))
        fault = None if any(value.like == _UNKNOWN for value in inputs) else cause
        likes = list(map(_like, result if isinstance(result, tuple | list) else [result]))
        return _shaped(list(map(Tensor, self.add("fault", _NONE, inputs, {}, likes, fault))), result)

    def _cond(self, node: Any, test: Tensor, *parts: Any) -> list[Tensor]:
        *graphs, operands = parts
        values, outer = self._values(operands), self.ops
        branches: list[tuple[list[Op], list[Value]]] = []
        for graph in graphs:
            self.ops = []
            inputs = [Tensor(x) if isinstance(x, Value) else x for x in values]
            outputs = [self.read(tensor) for tensor in self.graph(graph, inputs)]
            branches.append((needed(self.ops, outputs), outputs))
        self.ops = outer
        if failed := next((op for ops, _ in branches for op in ops if op.fault), None):
            self.place = failed.place
            return self._failed(node.meta["val"], (), failed.fault or "")
        outside = [
            *(x for x in values if isinstance(x, Value)),
            *(x for b in branches for x in read_from_outside(b[0])),
        ]
        taken = tuple(dict.fromkeys(outside))
        functions = [as_function(ops, taken, outputs) for ops, outputs in branches]
        lowering = Lowering(lambda test, /, taken: jax.lax.cond(test.reshape(()), *functions, *taken))
        likes = [value.like for value in branches[0][1]]
        return list(map(Tensor, self.add("cond", lowering, self.read(test), {"taken": taken}, likes)))


def _call_own(function: Callable[..., Any], arguments: tuple[Any, ...], /, last: tuple[str, ...]) -> Any:
    """`last` names those that the schema takes only by name."""
    count = len(arguments) - len(last)
    return function(*arguments[:count], **dict(zip(last, arguments[count:], strict=True)))


def _tensors_in(arguments: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_aggregate(arguments, lambda x: found.append(x) if isinstance(x, Tensor) else None)
    return found


def _shaped(tensors: list[Tensor], result: Any) -> Any:
    return tensors if isinstance(result, tuple | list) else tensors[0]


def _like(example: Any) -> Like:
    is_known = torch.is_tensor(example) and all(isinstance(size, int) for size in example.shape)
    return Like(tuple(example.shape), jax_type(example.dtype)) if is_known else _UNKNOWN


def _is_float(example: Any) -> bool:
    return torch.is_tensor(example) and example.is_floating_point()


def _shares(one: Any, other: Any) -> bool:
    return one.untyped_storage() is other.untyped_storage()


def _returns_itself(target: Any, examples: dict[str, Any]) -> bool:
    """As `to` may. The graph then names the tensor by that call, though it is no view and keeps its gradient."""
    first = next(iter(examples.values()))
    by_name = {each.name for each in schemas.schema_of(target).arguments if each.kwarg_only}
    args = [x for name, x in examples.items() if name not in by_name]
    if torch.Tag.inplace_view in target.tags:
        return True
    return target(*args, **{name: x for name, x in examples.items() if name in by_name}) is first


def _has_fixed_places(x: Value, given: dict[str, Any]) -> bool:
    kinds = {index.dtype.name for index in given["indices"] if index is not None}
    if kinds.isdisjoint(("bool", "uint8")):
        return True
    return kinds == {"bool"} and puts_by_mask(x, given["indices"], given["values"])


def _place_of(node: Any) -> Place | None:
    if not (stack := node.meta.get("nn_module_stack")):
        return None
    paths = {call: path.rpartition(".") for call, (path, _) in stack.items()}
    return Place(
        node.meta.get("custom", {}).get("line", ""),
        tuple((holder, call) for call, (holder, _, name) in paths.items() if name.isdigit()),
        tuple(str(kind) for _, kind in stack.values()),
    )
