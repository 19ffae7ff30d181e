"""Keep the queue of calls to CPU devices short."""

from collections.abc import Callable
from typing import Any

import jax

from meshloom._base.host import is_host
from meshloom._layout.formats import Format


def finish_on_cpu(mesh: jax.sharding.Mesh, results: Any) -> None:
    """Wait for a call's results if it runs on several CPU devices of this process.

    With 32 calls queued, XLA's CPU runtime blocks the threads that an earlier call needs for a collective, and
    deadlocks. The caller's own arithmetic on the results counts too, so no call may be left running.
    """
    devices = mesh.local_devices
    if len(devices) > 1 and is_host(devices[0]):
        jax.block_until_ready(results)


def jit_to(format: Format, fn: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """Compile `fn`, which returns a buffer in `format`."""
    compiled = jax.jit(fn, out_shardings=format.sharding)

    def call(*arguments: Any) -> jax.Array:
        buffer = compiled(*arguments)
        finish_on_cpu(format.mesh, buffer)
        return buffer

    return call
