"""Which of a machine's GPUs a process takes. The numbers are JAX's: they count the visible GPUs from 0."""

import os
from glob import glob

import jax

from meshloom._cluster import environment

_CUDA = "CUDA_VISIBLE_DEVICES"
_JAX = "JAX_CUDA_VISIBLE_DEVICES"


def restrictions() -> list[str | None]:
    """Processes of one machine that agree on these see the same GPUs."""
    return [os.environ.get(_CUDA), _jax_setting()]


def equal_share(index: int, processes: int) -> list[int] | None:
    """The part that is due to one of the processes that see the same GPUs. None leaves the choice to JAX."""
    if "JAX_LOCAL_DEVICE_IDS" in os.environ or not environment.may_have_accelerator():
        return None
    gpus = _chosen_for_jax() or list(range(visible_count()))
    if not gpus or _listed_count(_CUDA) == 0:
        return None
    share = len(gpus) // processes
    if not share:
        raise ValueError(
            f"{processes} processes cannot share {len(gpus)} GPU(s). "
            "Start at most one for each GPU, or set JAX_PLATFORMS=cpu."
        )
    return gpus[index * share : (index + 1) * share]


def one_for(local_rank: int) -> list[int] | None:
    """The GPU of a scheduler's task, which may see all of its machine's or only its own."""
    if "JAX_LOCAL_DEVICE_IDS" in os.environ:
        return None
    counts = [
        count for name in (_CUDA, "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES") if (count := _listed_count(name))
    ]
    gpus = _chosen_for_jax() or range(min(counts, default=local_rank + 1))
    return [gpus[local_rank % len(gpus)]]


def visible_count() -> int:
    present, listed = present_count(), _listed_count(_CUDA)
    return present if listed is None else min(present, listed)


def present_count() -> int:
    return len(glob("/dev/nvidia[0-9]*"))


def _listed_count(variable: str) -> int | None:
    """A driver reads such a list up to the first entry that can name no GPU, such as -1."""
    if variable not in os.environ:
        return None
    entries = [entry.strip() for entry in os.environ[variable].split(",")]
    valid = [entry.isdecimal() or entry.startswith(("GPU-", "MIG-")) for entry in entries]
    return [*valid, False].index(False)


def _jax_setting() -> str:
    setting = jax.config.values["jax_cuda_visible_devices"]
    return os.environ.get(_JAX) or setting if setting == "all" else setting


def _chosen_for_jax() -> list[int]:
    if (setting := _jax_setting()) == "all":
        return []
    if not all(entry.strip().isdecimal() for entry in setting.split(",")):
        raise ValueError(f"{_JAX} must be 'all' or numbers of GPUs such as 0,1, not {setting!r}")
    return [int(entry) for entry in setting.split(",")]
