"""NVIDIA's GPUs: their figures, and devices for which XLA compiles with no GPU and no driver."""

import math
import os
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec
from typing import NamedTuple

import jax
from jax.experimental import topologies

from meshloom._planner.targets.chips import Chip

MOST_IN_A_HOST = 8
# CUDA's libraries and NCCL's buffers need the rest.
_MOST_SHARE = 0.9
# What XLA's allocators take unless these variables say otherwise.
_SHARE_VARIABLES, _DEFAULT_SHARE = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"), 0.75


class Gpu(NamedTuple):
    """An SXM part on an HGX board. The rates of links are one GPU's, one way."""

    kind: str
    memory_bytes: int
    flops: float
    memory_bandwidth: float
    nvlink: float
    network: float
    pcie: float
    capability: int
    cores: int
    clock_ghz: float
    cache_bytes: int

    @property
    def chip(self) -> Chip:
        """The time of a hop is an assumption: the maker gives none."""
        share = min(_granted_share(), _MOST_SHARE)
        source = f"the peak rates of an {self.kind}, and the {share:.0%} of its memory that JAX may take"
        usable = int(self.memory_bytes * share)
        return Chip(usable, self.flops, self.memory_bandwidth, self.nvlink, 2e-6, source, self.network)


# docs/planning.md has the sources.
GPUS = {
    "a100": Gpu("NVIDIA A100-SXM4-80GB", 85100068864, 312e12, 2039e9, 300e9, 25e9, 32e9, 8, 108, 1.41, 40 << 20),
    "h100": Gpu("NVIDIA H100 80GB HBM3", 84942979072, 989e12, 3352e9, 450e9, 50e9, 64e9, 9, 132, 1.98, 50 << 20),
    "h200": Gpu("NVIDIA H200", 141 << 30, 989e12, 4800e9, 450e9, 50e9, 64e9, 9, 132, 1.98, 50 << 20),
    "b200": Gpu("NVIDIA B200", 191502876672, 2250e12, 7672e9, 900e9, 50e9, 64e9, 10, 148, 1.965, 132644864),
}


def absent_gpus(name: str, gpu: Gpu, hosts: int, each: int) -> list[jax.Device]:
    if not (find_spec("jax_cuda13_plugin") or find_spec("jax_cuda12_plugin")):
        raise ImportError(
            f"Planning for {name} needs the GPU compiler, though no GPU or driver: "
            f"pip install jax-cuda13-plugin=={jax.__version__} nvidia-cuda-nvcc"
        )
    try:
        # Each host is a partition of its own, which is how XLA learns that NVLink ends there.
        found = topologies.get_topology_desc(platform="cuda", target_config=_config(gpu), topology=f"{hosts}x1x{each}")
    except NotImplementedError:
        raise ValueError(
            f"JAX did not load its GPU compiler, which planning for {name} needs. On a machine with no NVIDIA driver, "
            f"set JAX_PLATFORMS=cpu before Python starts. The CUDA plugin must be of JAX's version, {jax.__version__}."
        ) from None
    return list(found.devices)


def memory_notes(target: str, peak_bytes: int, fits: bool) -> list[str]:
    """For the first candidate, if it needs more than JAX takes by default, and more could be had."""
    gpu = GPUS.get(target.partition(":")[0])
    if gpu is None or peak_bytes <= _DEFAULT_SHARE * gpu.memory_bytes:
        return []
    share = max(_MOST_SHARE, math.ceil(100 * peak_bytes / gpu.memory_bytes) / 100)
    setting = f"{_SHARE_VARIABLES[0]}={share}"
    default = f"JAX takes {_DEFAULT_SHARE:.0%} of a GPU's memory by default."
    if fits:
        return [f"{default} Run this with {setting}."]
    return [f"{default} To use more, plan and run with {setting}."] * (_granted_share() < share == _MOST_SHARE)


def _granted_share() -> float:
    return positive_setting(_SHARE_VARIABLES, _DEFAULT_SHARE)


def positive_setting(variables: Sequence[str], default: float) -> float:
    for name in variables:
        if text := os.environ.get(name):
            with suppress(ValueError):
                if 0 < float(text) < math.inf:
                    return float(text)
            raise ValueError(f"{name} must be a positive number, not {text!r}. Correct it, or unset it.")
    return default


def _config(gpu: Gpu) -> str:
    """A `GpuTargetConfigProto` as text, with the fields that the compiler cannot do without."""
    is_ampere = gpu.capability == 8
    shared = (164 if is_ampere else 228) << 10
    device = {
        "core_count": gpu.cores,
        "fpus_per_core": 64 if is_ampere else 128,
        "clock_rate_ghz": gpu.clock_ghz,
        "device_memory_size": gpu.memory_bytes,
        "memory_bandwidth": int(gpu.memory_bandwidth),
        "l2_cache_size": gpu.cache_bytes,
        "shared_memory_per_core": shared,
        "shared_memory_per_block": 48 << 10,
        "shared_memory_per_block_optin": shared - 1024,
        "registers_per_core_limit": 2**16,
        "registers_per_block_limit": 2**16,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": 2048,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
    }
    features = "NONE" if is_ampere else "ACCELERATED_FEATURES"
    fields = " ".join(f"{name}: {value}" for name, value in device.items())
    capability = f"cuda_compute_capability {{ major: {gpu.capability} feature_extension: {features} }}"
    # Without a version of CUDA, the compiler widens float8 products.
    rest = f'platform_name: "CUDA" device_description_str: "{gpu.kind}" runtime_version {{ major: 12 minor: 8 }}'
    return f"gpu_device_info {{ {fields} {capability} }} {rest}"
