"""Export a module's forward pass, and watch for what the exported graph would not show."""

import inspect
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, PendingUnbackedSymbolNotFound

from meshloom._torch.faults import BRANCH, SHAPE, line_in, refusal
from meshloom._torch.trees import Arguments, Slot, outline_of

_BRANCHES = GuardOnDataDependentSymNode, DataDependentOutputException
_SHAPES = DynamicOutputShapeException, PendingUnbackedSymbolNotFound
_OWN_GRADIENT = "Write it with detach(), or as a torch.library.custom_op whose JAX function you give in operations=."
# Every input is traced as if it needed a gradient, which PyTorch refuses for these arguments.
_WITHOUT_GRADIENT = {
    getattr(torch.nn.functional, name): set(arguments.split())
    for names, arguments in {
        "cross_entropy nll_loss multi_margin_loss binary_cross_entropy": "weight",
        "binary_cross_entropy_with_logits": "weight pos_weight",
        "batch_norm instance_norm": "running_mean running_var",
        "soft_margin_loss": "target",
    }.items()
    for name in names.split()
}


Settings = dict[tuple[str, str], object]
"""Numbers and strings among the attributes, by their module's path and their name."""


def settings_of(module: Any) -> Settings:
    attributes = (((path, name), x) for path, part in module.named_modules() for name, x in vars(part).items())
    return {key: x for key, x in attributes if type(x) in (bool, int, float, str)}


@dataclass
class Exported:
    program: Any = None
    """Its results are the tensors of `outline`, and then the buffers that were `assigned`."""
    outline: Any = None
    assigned: list[str] = field(default_factory=list)
    faults: list[tuple[str, str]] = field(default_factory=list)
    changed: Settings = field(default_factory=dict)


def export(module: Any, arguments: Arguments) -> Exported:
    """Python runs only now. An attribute that one call sets may be a cache, but not one that the next sets again."""
    found = _export(module, arguments, {})
    for key in _export(module, arguments, found.changed).changed if found.changed else ():
        found.faults.append(("", f"Each call changes the attribute {'.'.join(filter(None, key))}. Make it a buffer."))
    return found


def _export(module: Any, arguments: Arguments, settings: Settings) -> Exported:
    found = Exported()
    device = next((x.device for x in (*module.parameters(), *module.buffers())), None)
    for name, weight in module.named_parameters():
        if weight._backward_hooks or weight._post_accumulate_grad_hooks:  # noqa: SLF001
            found.faults.append(("", f"{name} has a hook on its gradient. Change the gradient in the step instead."))
    try:
        with torch.inference_mode(False), torch.enable_grad(), _left_as_it_was(module), warnings.catch_warnings():
            # PyTorch's own recurrent layers and weight_norm set off the first.
            warnings.filterwarnings("ignore", "The tensor attributes? .* assigned during export|.*LeafSpec")
            for (path, name), value in settings.items():
                setattr(module.get_submodule(path), name, value)
            with _without_stack_traces():
                found.program = torch.export.export(_Flat(module, arguments, found), arguments.examples(device))
    except (*_BRANCHES, *_SHAPES) as error:
        line = line_in(reversed(list(traceback.walk_tb(error.__traceback__))))
        raise refusal(
            module,
            [
                *found.faults,
                (line, f"An operation {SHAPE}" if isinstance(error, _SHAPES) else BRANCH),
            ],
        ) from None
    except Exception as error:
        if found.faults:
            raise refusal(module, found.faults) from error
        raise
    return found


@contextmanager
def _without_stack_traces() -> Iterator[None]:
    """They have only the functions named forward, and take long."""
    before, torch.fx.config.do_not_emit_stack_traces = torch.fx.config.do_not_emit_stack_traces, True
    try:
        yield
    finally:
        torch.fx.config.do_not_emit_stack_traces = before


@contextmanager
def _left_as_it_was(module: Any) -> Iterator[None]:
    """A forward pass may set attributes, such as a count or a cached table."""
    before = [(part, dict(vars(part))) for part in module.modules()]
    try:
        yield
    finally:
        for part, attributes in before:
            vars(part).clear()
            vars(part).update(attributes)


class _Flat(torch.nn.Module):
    """The module, from a list of tensors to a list of tensors."""

    def __init__(self, module: Any, arguments: Arguments, found: Exported) -> None:
        super().__init__()
        self.module, self.arguments, self.found = module, arguments, found

    def forward(self, *tensors: Any) -> list[Any]:
        results: list[Any] = []

        def slot(tensor: Any) -> Slot:
            results.append(tensor)
            return Slot(len(results) - 1)

        # A leaf that needs a gradient cannot be changed in place, as the module may do to its input.
        args, kwargs = self.arguments.holding([tensor.clone() for tensor in tensors])
        buffers, before = dict(self.module.named_buffers(remove_duplicate=False)), settings_of(self.module)
        with torch.fx.traceback.preserve_node_meta(), _Watcher(self.found.faults):
            self.found.outline = outline_of(self.module(*args, **kwargs), slot)
        self.found.changed = {key: x for key, x in settings_of(self.module).items() if repr(before.get(key)) != repr(x)}
        self.found.faults += _custom_gradients(results)
        for name, new in dict(self.module.named_buffers(remove_duplicate=False)).items():
            if new is not (old := buffers.get(name)):
                holder, _, leaf = name.rpartition(".")
                setattr(self.module.get_submodule(holder), leaf, old)
                self.found.assigned.append(name)
                results.append(new)
        return results


class _Watcher(torch.overrides.TorchFunctionMode):
    def __init__(self, faults: list[tuple[str, str]]) -> None:
        super().__init__()
        self._faults = faults
        self._uniform: list[Any] = []
        self._false: list[Any] = []

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():  # Inside a cond, which refuses or records all that is watched for.
            return function(*args, **(kwargs or {}))
        with torch.fx.traceback.annotate({"line": _line()}):
            return self._call(function, args, kwargs)

    def _call(self, function: Any, args: Sequence[Any], kwargs: Any) -> Any:
        tensor = torch.Tensor
        if function == tensor.data.__get__:
            return args[0].detach()
        if function == tensor.data.__set__:
            return self._refuse("A tensor's .data is replaced. Make a new tensor, or use copy_ on a buffer.")
        if function == tensor.requires_grad.__set__ and args[0].requires_grad == args[1]:
            return None  # It is set on an input, which is a leaf elsewhere.
        if function is tensor.register_hook:
            self._refuse(f"A hook changes a gradient. {_OWN_GRADIENT}")
        if torch.is_inference_mode_enabled():
            self._refuse("torch.inference_mode is not recorded. Use torch.no_grad.")
        # Only a tensor that stands for data has the attribute, and has None in it.
        if function is tensor.__bool__ and getattr(args[0], "constant", True) is None:
            # The first answer passes an assertion, and the second ends a loop, so that later faults are found too.
            return not any(args[0] is known for known in self._false) and self._refuse(BRANCH)
        if names := _WITHOUT_GRADIENT.get(function):
            bound = inspect.signature(function).bind(*args, **(kwargs or {}))
            for name in names & bound.arguments.keys():
                if getattr(bound.arguments[name], "requires_grad", False):
                    bound.arguments[name] = bound.arguments[name].detach()
            args, kwargs = bound.args, bound.kwargs
        result = function(*args, **(kwargs or {}))
        # Transformers drops a layer if `torch.rand([]) < rate`, even where the rate is zero.
        if function is torch.rand:
            self._uniform.append(result)
        elif function in (tensor.lt, tensor.__lt__) and any(args[0] is drawn for drawn in self._uniform):
            self._false += [result] * (isinstance(args[-1], int | float) and args[-1] <= 0)
        return result

    def _refuse(self, cause: str) -> bool:
        """Whether that is news."""
        fault = _line(), cause
        self._faults.append(fault)
        return self._faults.count(fault) == 1


def _line() -> str:
    return line_in(traceback.walk_stack(inspect.currentframe()))


def _custom_gradients(results: Sequence[Any]) -> list[tuple[str, str]]:
    """The graph has only the inside of a `Function`'s forward, which JAX would differentiate otherwise."""
    waiting, seen, faults = [result.grad_fn for result in results], set(), []
    while waiting:
        if (node := waiting.pop()) is None or node in seen:
            continue
        seen.add(node)
        waiting += [earlier for earlier, _ in node.next_functions]
        function: Any = getattr(node, "_forward_cls", None)
        # A custom_op and a cond stay whole in the graph.
        if function and not function.__module__.startswith(("torch._library", "torch._higher_order_ops")):
            code = inspect.unwrap(function.backward).__code__
            cause = f"{function.__name__} has a backward pass of its own. {_OWN_GRADIENT}"
            faults.append((f"{code.co_filename}:{code.co_firstlineno}", cause))
    return faults
