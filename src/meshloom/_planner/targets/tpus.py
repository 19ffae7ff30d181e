"""Google's TPUs: their figures, devices for which XLA compiles with no TPU, and what that compiler says."""

import importlib.util
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import jax
from jax.experimental import topologies

from meshloom._compiler.report.hlo import instructions
from meshloom._planner.targets.chips import Chip
from meshloom._topology.topology import Topology

_SIZE = r"([\d.]+)([KMGTP]?)B?"
_REFUSALS = (rf"\({_SIZE}\) exceeds available HBM \({_SIZE}\)", rf"Used {_SIZE} of {_SIZE} hbm")


def _tpu(page: str, gib: int, flops: float, memory_bandwidth: float, link_bandwidth: float) -> Chip:
    """The time of a hop is an assumption. The network is a v5e pod's, for every generation."""
    source, network = f"https://docs.cloud.google.com/tpu/docs/{page}", 6.4e12 / 8 / 256
    return Chip(gib * 2**30, flops, memory_bandwidth, link_bandwidth, 1e-6, source, network)


# A link's rate is the chip's two-way rate over its ports and directions. The pages for v3 and v4 give
# only the bisection bandwidth of a pod, which cuts 64 links of a 32x32 torus and 512 of a 16x16x16 one.
TPUS = {
    "v3": _tpu("v3", 32, 123e12, 900e9, 6.4e12 / 64),
    "v4": _tpu("v4", 32, 275e12, 1200e9, 24e12 / 512),
    "v5e": _tpu("v5e", 16, 197e12, 819e9, 400e9 / 4 / 2),
    "v5p": _tpu("v5p-training", 95, 459e12, 2765e9, 1200e9 / 6 / 2),
    "v6e": _tpu("v6e", 32, 918e12, 1638e9, 800e9 / 4 / 2),
}

# Cycles a second: the peak rate, over two operations a cycle in each cell of the chip's 128 by 128 matrix units.
CLOCKS = {
    name: TPUS[name].flops / (2 * 128 * 128 * units) for name, units in {"v3": 4, "v4": 8, "v5e": 4, "v5p": 8}.items()
}


def generation_of(device: jax.Device) -> str:
    kind = device.device_kind.removeprefix("TPU ").replace(" lite", "e")
    return "v5p" if kind == "v5" else kind


def share_of_chip(devices: Sequence[jax.Device]) -> Chip:
    """The figures of one of these devices, of which a chip may have two."""
    chip = TPUS[generation_of(devices[0])]
    # Each slice counts its coordinates from 0.
    cores = len(devices) // len({(getattr(device, "slice_index", 0), *device.coords) for device in devices})
    return replace(
        chip,
        memory_bytes=chip.memory_bytes // cores,
        flops=chip.flops / cores,
        memory_bandwidth=chip.memory_bandwidth / cores,
    )


def absent_tpus(name: str, slices: int) -> list[jax.Device]:
    """`name` is that of one slice."""
    topology = Topology.named(name)
    if importlib.util.find_spec("libtpu") is None:
        raise ImportError(f"Planning for {name} needs the TPU compiler: pip install 'jax[tpu]'")
    # JAX runs the two cores of a v4 chip as one device, but the compiler has to be told so.
    options: dict[str, Any] = {"chip_config_name": "megacore"} if name.startswith("v4:") else {}
    if topology.num_tasks == 1:
        options["chips_per_host_bounds"] = topology.mesh_shape[:3].tolist()
    if slices > 1:
        options["num_slices"] = slices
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


def read_refusal(message: str) -> tuple[int, int] | None:
    """The bytes needed and usable, from the TPU compiler's error for a program that is too large."""
    match = next(filter(None, (re.search(form, message) for form in _REFUSALS)), None)
    if match is None:
        return None
    needed, usable = (int(float(match[i]) * 1024 ** " KMGTP".index(match[i + 1] or " ")) for i in (1, 3))
    return needed, usable


def count_cycles(text: str) -> int:
    """The TPU compiler's estimate for one step of a compiled program. Kernels and collectives carry none."""
    if "estimated_cycles" not in text:
        return 0
    # Where it has no estimate, the compiler gives the largest integer.
    found = ((re.search(r'"estimated_cycles":"(\d{1,15})"', x.text), x) for x in instructions(text))
    return sum(int(match[1]) * x.runs for match, x in found if match and "tpu_custom_call" not in x.text)
