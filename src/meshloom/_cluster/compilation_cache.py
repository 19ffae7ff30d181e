"""Keep JAX's compilation cache from hanging a job of several processes.

Only process 0 writes to the cache, so it may load a program that the others compile. On the CPU that always happens,
as each process has keys of its own, and in JAX 0.12 a loaded program and a compiled one then wait for each other in
Gloo. GPUs share the work of autotuning, so those that compile wait for the one that does not.
"""

import warnings
from contextlib import suppress
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache

from meshloom._base.host import is_host
from meshloom._cluster import identity
from meshloom._cluster.channel import Channel


def disable_if_unsafe(channel: Channel) -> None:
    """Turn the cache off on every process, unless all would find the same programs in it."""
    settings = jax.config.values
    folder = settings["jax_compilation_cache_dir"] if settings["jax_enable_compilation_cache"] else None
    folders = channel.exchange("the compilation cache", str(folder) if folder else None)
    if is_host(jax.default_backend()):  # Even with no folder yet, since the script may go on to name one.
        reason = "on the CPU only process 0 would find its programs there"
    elif any(folders) and not (all(folders) and _is_shared(channel, folders)):
        reason = "the processes do not share its folder. Put it on shared storage"
    else:
        return
    jax.config.update("jax_enable_compilation_cache", False)
    compilation_cache.reset_cache()
    if any(folders) and channel.rank == 0:
        warnings.warn(f"JAX's compilation cache is turned off, as it could hang this job: {reason}.", stacklevel=2)


def _is_shared(channel: Channel, folders: list[str]) -> bool:
    if any("://" in folder for folder in folders):
        return len(set(folders)) == 1
    folder = Path(folders[channel.order.index(channel.rank)])
    mark = folder / f".meshloom-{identity.token()}"
    if channel.rank == 0:
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            mark.touch()
    name = channel.exchange("the cache's mark", mark.name)[channel.order.index(0)]
    seen = channel.exchange("who sees the cache's mark", (folder / name).exists())
    with suppress(OSError):
        mark.unlink()
    return all(seen)
