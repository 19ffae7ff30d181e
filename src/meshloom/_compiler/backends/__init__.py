"""One record for each kind of device. A module here that has a `BACKEND` is found by its `platforms`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from operator import attrgetter
from pkgutil import iter_modules
from typing import Any

import jax

from meshloom._compiler.lower.collectives import Group


def _held_bytes(memory: Any) -> int:
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    return held - memory.alias_size_in_bytes


@dataclass(frozen=True)
class Backend:
    """The defaults are right for any accelerator that XLA compiles for."""

    platforms: tuple[str, ...] = ()
    """JAX's names for it."""
    is_host: bool = False
    """Whether its devices share the host's cores and memory. Those compute, read and send one after another."""
    is_exclusive: bool = False
    """Whether only one process at a time can open a device."""
    has_bfloat16: Callable[[Any], bool] = lambda device: True

    group: type[Group] = Group
    """Its collectives."""
    reduces_before_widening: bool = False
    """Whether a bfloat16 gradient is best reduced at its own width."""

    sends_ragged: bool = False
    """Whether it has an all-to-all whose sizes are known only when it runs."""
    least_piece_flops: float | None = None
    """Where a collective can run beside a product: the arithmetic below which a piece of one leaves the chip idle."""
    prefetches: bool = False
    """Whether its `options` have a scan gather the next layer's weights, and sum the last one's gradients."""

    attention: str | None = None
    """The family of its fused kernels."""
    nests_segments: bool = True
    """Whether those can let answers share a prompt, and not only ask whether two segments are the same."""
    skips_groups: bool = False
    """Whether it has a kernel for a grouped product, which leaves out the rows of other groups."""

    options: Mapping[str, object] = field(default_factory=dict)
    """For XLA."""
    options_if_absent: Mapping[str, object] = field(default_factory=dict)
    """More of them, for devices that are only planned for."""
    workarounds: tuple[str, ...] = ()
    """The passes that it needs and others do not."""
    caveats: Mapping[str, str] = field(default_factory=dict)
    """What to tell a user whose step meets a fault that has no workaround."""
    search_method: str = "sort"
    """For `jnp.searchsorted`. An accelerator is slow at the reads of a binary search."""
    looks_up_by_row: bool = False
    """Whether a device goes through every id of a batch, a row at a time, however few columns it has."""
    product_error: float = 0
    """How far a float32 product's operands are rounded, unless the step asks for more."""

    peak_bytes: Callable[[Any], int] = _held_bytes
    """From the compiler's analysis of memory."""
    refuses_too_large: bool = False
    """Whether its compiler says at once that a program does not fit."""
    pinned: tuple[str, int] | None = None
    """The variable that limits what a process keeps in the host's memory, in GiB, and its default."""
    island_of: Callable[[Any], int] = attrgetter("process_index")
    """Devices of one island have the fast links between them."""
    is_torus: bool = False
    overlaps_links: bool = False
    """Whether a collective keeps the links inside and between islands busy at once."""
    network_hop_seconds: float | None = None
    """Assumed: the makers give none."""
    float32_rate: float = 1
    """Of products, over that of bfloat16."""


def backend_of(device: Any = None) -> Backend:
    """For a device or the name of a platform. The default is JAX's own."""
    return _named(getattr(device, "platform", device) or jax.default_backend())


@cache
def _named(platform: str) -> Backend:
    records = (getattr(import_module(f"{__name__}.{each.name}"), "BACKEND", None) for each in iter_modules(__path__))
    return next((record for record in records if record and platform in record.platforms), Backend())
