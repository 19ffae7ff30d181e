"""The devices that a plan is for, and how fast they are."""

import importlib.util
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax.experimental import topologies

from meshloom._cluster.environment import core_count, memory_bytes
from meshloom._topology.topology import Topology


@dataclass(frozen=True)
class Chip:
    """One device. Rates are a second; `link_bandwidth` is one link's, one way."""

    memory_bytes: int
    flops: float
    memory_bandwidth: float
    link_bandwidth: float
    hop_seconds: float
    source: str


@dataclass(frozen=True)
class Target:
    name: str
    devices: Sequence[Any]
    chip: Chip


def _tpu(page: str, gib: int, flops: float, memory_bandwidth: float, link_bandwidth: float) -> Chip:
    """The time of a hop is an assumption: the maker gives none."""
    source = f"https://docs.cloud.google.com/tpu/docs/{page}"
    return Chip(gib * 2**30, flops, memory_bandwidth, link_bandwidth, 1e-6, source)


# A link's rate is the chip's two-way rate over its ports and directions. The pages for v3 and v4 give
# only the bisection bandwidth of a pod, which cuts 64 links of a 32x32 torus and 512 of a 16x16x16 one.
_TPUS = {
    "v3": _tpu("v3", 32, 123e12, 900e9, 6.4e12 / 64),
    "v4": _tpu("v4", 32, 275e12, 1200e9, 24e12 / 512),
    "v5e": _tpu("v5e", 16, 197e12, 819e9, 400e9 / 4 / 2),
    "v5p": _tpu("v5p-training", 95, 459e12, 2765e9, 1200e9 / 6 / 2),
    "v6e": _tpu("v6e", 32, 918e12, 1638e9, 800e9 / 4 / 2),
}
_ASSUMED = "assumed rates for a typical {}; the memory is this machine's"


def find_target(name: str) -> Target:
    """The job's own devices for "local", or else a TPU slice's, which can compile but not run."""
    if not isinstance(name, str):
        raise TypeError(f"target= is 'local' or a TPU slice such as 'v5e:4x4', not {name!r}.")
    name = name.strip().lower()
    if name == "local":
        return Target(name, jax.devices(), _chip(jax.devices()))
    generation = name.partition(":")[0]
    if generation not in _TPUS or not re.fullmatch(r"\w+:[\dx]+", name):
        raise ValueError(
            f"Cannot plan for {name!r}. A target is 'local', or a TPU generation ({', '.join(_TPUS)}) and "
            "the grid of its chips: a v5e-16 is 'v5e:4x4', and a v4-32 is 'v4:2x2x4'."
        )
    devices = _compile_only_devices(name, generation, Topology.named(name))
    return Target(name, devices, _chip(devices))


def _compile_only_devices(name: str, generation: str, topology: Topology) -> list[Any]:
    if importlib.util.find_spec("libtpu") is None:
        raise ImportError(f"Planning for {name} needs the TPU compiler: pip install 'jax[tpu]'")
    # JAX runs the two cores of a v4 chip as one device, but the compiler has to be told so.
    options: dict[str, Any] = {"chip_config_name": "megacore"} if generation == "v4" else {}
    if topology.num_tasks == 1:
        options["chips_per_host_bounds"] = topology.mesh_shape[:3].tolist()
    try:
        with _loading_libtpu():
            return list(topologies.get_topology_desc(name, "tpu", **options).devices)
    except jax.errors.JaxRuntimeError as error:
        raise ValueError(f"The TPU compiler does not take {name!r}: {str(error).splitlines()[0]}") from None


@contextmanager
def _loading_libtpu() -> Iterator[None]:
    """Hide its complaints that this is no TPU host. A plan opens no chip, so it needs no lock and no metadata.

    The variables must not outlast this: with the second, JAX would not find the other hosts of a TPU VM.
    """
    added = [name for name in ("ALLOW_MULTIPLE_LIBTPU_LOAD", "TPU_SKIP_MDS_QUERY") if name not in os.environ]
    os.environ.update(dict.fromkeys(added, "1"))
    sys.stderr.flush()
    stderr = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
        for name in added:
            del os.environ[name]


def _chip(devices: Sequence[Any]) -> Chip:
    if devices[0].platform == "cpu":
        return _share_of_host(len(devices) // jax.process_count())
    kind = devices[0].device_kind.removeprefix("TPU ").replace(" lite", "e")
    chip = _TPUS.get("v5p" if kind == "v5" else kind)
    if chip is None:
        memory = jax.local_devices()[0].memory_stats()["bytes_limit"]
        return Chip(memory, 200e12, 2e12, 100e9, 2e-6, _ASSUMED.format("accelerator"))
    # Each slice counts its coordinates from 0.
    cores = len(devices) // len({(getattr(device, "slice_index", 0), *device.coords) for device in devices})
    return replace(
        chip,
        memory_bytes=chip.memory_bytes // cores,
        flops=chip.flops / cores,
        memory_bandwidth=chip.memory_bandwidth / cores,
    )


def _share_of_host(devices: int) -> Chip:
    """The CPU devices of a process share its cores and memory, and a message between them is a copy."""
    memory, share = memory_bytes(), core_count() / devices
    link = 1e9 * min(share, 1)
    return Chip(memory // devices, 60e9 * share, 8e9 * share, link, 1e-5 / min(share, 1), _ASSUMED.format("CPU"))
