"""One primitive for operations that bring their own rule, and that no transformation may take apart."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import cache, partial
from typing import Any, ClassVar

import jax
from jax import lax
from jax.extend import backend, core
from jax.interpreters import batching, mlir

from meshloom._graph.factors import Factors, Tiles
from meshloom._graph.graph import Node, Value
from meshloom._graph.traits import declare

KERNEL = "meshloom_kernel"


@dataclass(frozen=True, kw_only=True)
class Kernel(ABC):
    """Hashable, so that equal layers are lowered once."""

    precision: str | None = field(default_factory=lambda: jax.default_matmul_precision.value)
    """That of the step where it made the kernel, which is traced only later."""
    effects: frozenset[Any] = frozenset()
    calls_host: bool = False
    routes_rows: ClassVar[bool] = False
    """Whether it has `wanted_rows`, and a fourth operand whose first dimension counts experts."""

    @abstractmethod
    def results(self, *operands: Any) -> Sequence[jax.ShapeDtypeStruct]:
        """The shapes of the results, from those of the operands."""

    @abstractmethod
    def compute(self, platform: str, *operands: jax.Array) -> Sequence[jax.Array]:
        """The results on one device, of the platform that is being compiled for."""

    @abstractmethod
    def mapped(self, size: int, operands: Sequence[jax.Array], flags: Sequence[bool]) -> Sequence[jax.Array]:
        """The results under `vmap`. They and the flagged operands have a new first dimension."""

    @abstractmethod
    def factors(self, node: Node) -> Factors: ...

    def flops(self, node: Node) -> int:
        return 0

    def share(self, tiles: Tiles) -> float:
        """Of those `flops`, the part that the busiest device has."""
        return math.prod(tiles.length(factor) / factor.size for factor in tiles.parts)

    def wanted_rows(self, operands: Sequence[Any], tile: Any) -> Any:
        """The tokens of its first operand that a tile of the experts reads. For the others its first result is zero."""
        raise NotImplementedError

    def circulating(self, node: Node) -> Sequence[Value]:
        """The values that go round a factor that circulates."""
        return ()


declare(KERNEL, kernel=True)(lambda node: node.params["kernel"].factors(node))


def call(kernel: Kernel, *operands: Any) -> list[jax.Array]:
    return _primitive().bind(*operands, kernel=kernel)


def gpu_capability() -> float:
    """In `Kernel.compute` for "cuda", the compute capability of the target, or 0 if nothing is known of it."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    if not isinstance(device, _Gpu):
        # JAX names the target only inside a `shard_map`. Elsewhere Pallas too goes by the default device.
        device = backend.get_default_device()
    return float(device.compute_capability) if device.platform == "gpu" else 0


def varying_alike(*operands: Any) -> list[jax.Array]:
    """Inside a user's `shard_map`, the operands of a primitive must vary over the same axes."""
    own = [jax.typeof(x).manual_axis_type.varying for x in operands]
    missing = [tuple(frozenset().union(*own) - axes) for axes in own]
    return [lax.pcast(x, axes, to="varying") if axes else x for x, axes in zip(operands, missing, strict=True)]


@cache
def _primitive() -> core.Primitive:
    primitive = core.Primitive(KERNEL)
    primitive.multiple_results = True
    primitive.def_impl(_eagerly)
    primitive.def_effectful_abstract_eval(lambda *operands, kernel: (_types(kernel, operands), kernel.effects))
    batching.primitive_batchers[primitive] = _batched
    mlir.register_lowering(primitive, mlir.lower_fun(partial(_compute, "cpu")))
    mlir.register_lowering(primitive, mlir.lower_fun(partial(_compute, "tpu")), platform="tpu")
    mlir.register_lowering(primitive, _lower_for_gpu, platform="cuda")
    return primitive


@dataclass(frozen=True)
class _Gpu(jax.sharding.AbstractDevice):
    """Without this field, Pallas's Mosaic backend takes an absent GPU for a Hopper, and XLA aborts on an A100."""

    compute_capability: str


def _lower_for_gpu(context: mlir.LoweringRuleContext, *operands: Any, kernel: Kernel) -> Any:
    lower = mlir.lower_fun(partial(_compute, "cuda", kernel=kernel))
    concrete = getattr(context.module_context.axis_context, "mesh", None)
    if not isinstance(concrete, jax.sharding.Mesh) or concrete.devices.flat[0].platform != "gpu":
        return lower(context, *operands)
    named = asdict(concrete.abstract_mesh.abstract_device)
    target = _Gpu(**named, compute_capability=concrete.devices.flat[0].compute_capability)
    mesh = jax.sharding.get_abstract_mesh().update(abstract_device=target)
    given: Sequence[Any] = context.avals_in
    types = [each.update(sharding=each.sharding.update(mesh=mesh)) for each in given]
    with jax.sharding.use_abstract_mesh(mesh):
        return lower(context.replace(avals_in=types), *operands)


def _compute(platform: str, *operands: jax.Array, kernel: Kernel) -> Sequence[jax.Array]:
    with jax.default_matmul_precision(kernel.precision):
        return kernel.compute(platform, *operands)


def _eagerly(*operands: jax.Array, kernel: Kernel) -> Sequence[jax.Array]:
    # Each of these settings has `jit` call its function eagerly, which would lead back here.
    with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
        return jax.jit(call, static_argnums=0)(kernel, *operands)


def _types(kernel: Kernel, operands: Sequence[Any]) -> list[Any]:
    def typed(result: jax.ShapeDtypeStruct) -> Any:
        like = next((operand for operand in operands if operand.shape == result.shape), operands[0])
        sharding = like.sharding if like.shape == result.shape else like.sharding.update(spec=jax.P())
        return like.update(shape=result.shape, dtype=result.dtype, weak_type=False, sharding=sharding)

    return list(map(typed, kernel.results(*operands)))


def _batched(operands: Sequence[Any], dims: Sequence[int | None], *, kernel: Kernel) -> tuple[Sequence[Any], list[int]]:
    pairs = list(zip(operands, dims, strict=True))
    size = next(x.shape[dim] for x, dim in pairs if dim is not None)
    moved = [x if dim is None else batching.bdim_at_front(x, dim, size) for x, dim in pairs]
    results = kernel.mapped(size, moved, [dim is not None for dim in dims])
    return results, [0] * len(results)
