"""How large and how fast a device is."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Chip:
    """The figures of one device, as `plan.chip`. Rates are a second, and those of links are one way.

    Attributes:
        memory_bytes: What a step may use.
        flops: In matrix products: of bfloat16 on an accelerator, and of float32 on a CPU.
        memory_bandwidth: Bytes read or written.
        link_bandwidth: To a neighbour in the same host, or on a TPU in the same slice.
        hop_seconds: What a message on that link takes, whatever its size.
        source: Where the figures are from.
        network_bandwidth: To another host, or on a TPU to another slice. None if that is not known.

    Example:
        ```python
        import jax.numpy as jnp
        import meshloom as ml

        plan = ml.plan(lambda w, x: (w + x.mean(), None), jnp.zeros(4), jnp.ones(8), compiles=1)
        print(plan.chip.flops, plan.chip.source)
        ```
    """

    memory_bytes: int
    flops: float
    memory_bandwidth: float
    link_bandwidth: float
    hop_seconds: float
    source: str
    network_bandwidth: float | None = None


@dataclass(frozen=True)
class Rates:
    """A chip's figures, and the finer ones that a plan does not show."""

    chip: Chip
    flops: Mapping[int, float]
    """By the bytes of an element, where that differs from the chip's."""
    launch_seconds: float
    """What any operation takes to start."""
    shares: Mapping[tuple[str, bool], float] = field(default_factory=dict)
    """By kind of collective, and whether it leaves the host, the share of the link's rate that it reaches."""
    burst_seconds: float = 0
    """Where the network is throttled, how much of its idle time it makes up for with the next message."""
    network_hop_seconds: float | None = None
    """What a message to another host or slice takes, whatever its size."""
    host_bandwidth: float | None = None
    """To the host's memory. None if that is the device's own."""
    jump_seconds: tuple[float, float, float] = 0, 0, 0
    """To go to an unforeseen place, such as the row of an id: in the cache, beyond it, and for each byte there."""
