"""Which kernels compute attention, by the device that is being compiled for."""

import warnings
from importlib.util import find_spec
from typing import Protocol

import jax

from meshloom._compiler.backends import backend_of
from meshloom._graph.kernels import gpu_capability
from meshloom._ops.attention import cudnn, plain
from meshloom._ops.attention.band import Band
from meshloom._ops.attention.operands import Gradients, Operands, Residuals
from meshloom._ops.attention.trial import Fused, is_trusted, variant_of

_REMEDIES = {
    "flash": "The kernels take bfloat16 or float16, with heads of 16, 32, 64 or 128, on Ampere or later.",
    "splash": "The kernel takes bfloat16 or float32, and a multiple of 128 tokens on each device.",
}

_mosaic_targets: list[float] = []


class Kernels(Protocol):
    def forward(self, band: Band, scale: float, operands: Operands) -> tuple[jax.Array, jax.Array]: ...

    def backward(self, band: Band, scale: float, operands: Operands, residuals: Residuals) -> Gradients: ...


def kernels_for(platform: str, operands: Operands, band: Band) -> Kernels:
    backend, is_here = backend_of(platform), _is_here(platform)
    candidates = [Fused(cudnn.__name__)] * (is_here and has_cudnn(platform, operands, band))
    own = None if band.nested and not backend.nests_segments else fused_for(platform, operands)
    for fused in filter(None, [*candidates, own]):
        if not is_here or is_trusted(fused, variant_of(operands, band.nested)):
            return fused.load()
    if backend.attention is None:
        return plain
    (_, queries, _, size), dtype = operands.q.shape, operands.q.dtype.name
    warnings.warn(
        f"Attention has no fused kernel here for {dtype} heads of {size} on {queries} tokens, so it runs in blocks of "
        f"plain JAX, which are right but slower. {_REMEDIES[backend.attention]}",
        RuntimeWarning,
        stacklevel=1,
    )
    return plain


def has_cudnn(platform: str, operands: Operands, band: Band) -> bool:
    return backend_of(platform).attention == "flash" and cudnn.takes(gpu_capability(), operands, band)


def _is_here(platform: str) -> bool:
    """A program for other chips is only compiled."""
    device = jax.local_devices()[0]
    if backend_of(device) is not backend_of(platform):
        return False
    return not hasattr(device, "compute_capability") or float(device.compute_capability) == gpu_capability()


def fused_for(platform: str, operands: Operands) -> Fused | None:
    """The modules are imported late, since Pallas takes a second to import and its backends come and go."""
    family = backend_of(platform).attention
    if family == "splash":
        from meshloom._ops.attention import tpu

        return Fused(tpu.__name__) if tpu.takes(operands) else None
    if family != "flash":
        return None
    capability = gpu_capability()
    if _has_triton():
        from meshloom._ops.attention import triton

        return Fused(triton.__name__) if triton.takes(capability, operands) else None
    from meshloom._ops.attention import mosaic

    takes = mosaic.takes(capability, operands) and _claim_mosaic(capability)
    return Fused(f"{mosaic.__name__}:Mosaic", (capability,)) if takes else None


def _has_triton() -> bool:
    """JAX 0.12.2 removed the backend. Where it is there it comes first, because it takes float32 too."""
    return find_spec("jax.experimental.pallas.triton") is not None


def _claim_mosaic(capability: float) -> bool:
    """The CUDA plugin assembles every Mosaic kernel of a process for the GPU of the first, and fails on another's."""
    if not _mosaic_targets:
        _mosaic_targets.append(capability)
    if capability not in _mosaic_targets:
        warnings.warn(
            f"This process has made attention's fused kernel for GPUs of compute capability {_mosaic_targets[0]}, and "
            f"JAX can compile it for only one. So this program, for {capability}, has blocks of plain JAX, and its "
            "memory may differ from that of a real run. Plan for each generation of GPU in a process of its own.",
            stacklevel=1,
        )
    return capability in _mosaic_targets
