"""Settings of the allocator, the threads and the scheduler for a process that computes on the CPU."""

import ctypes
import os
import platform
from contextlib import suppress

from meshloom._cluster.environment import core_count

# For each setting, its variable, its `mallopt` parameter and its value.
_SETTINGS = (
    ("MALLOC_MMAP_MAX_", -4, 0),
    ("MALLOC_TRIM_THRESHOLD_", -1, -1),
    ("MALLOC_ARENA_MAX", -8, 1),
)


def allocator_environment() -> dict[str, str]:
    """The settings as variables for a new process."""
    return {name: str(value % 2**63) for name, _, value in _SETTINGS}


def keep_freed_memory() -> None:
    """A step otherwise maps its temporaries, and faults them in, every time. The environment's settings stand."""
    if platform.libc_ver()[0] != "glibc":
        return
    mallopt = ctypes.CDLL(None).mallopt
    for name, parameter, value in _SETTINGS:
        if name not in os.environ:
            mallopt(parameter, value)


def heap_end() -> int:
    """Where glibc's heap ends, or 0 with another allocator."""
    if platform.libc_ver()[0] != "glibc":
        return 0
    sbrk = ctypes.CDLL(None).sbrk
    sbrk.restype, sbrk.argtypes = ctypes.c_size_t, [ctypes.c_ssize_t]
    return int(sbrk(0))


def release_freed_memory() -> None:
    """For after the heap has grown: what was kept has then turned out not to fit what came next."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def add_threads_for(devices: int) -> None:
    """XLA has one for each core or device, and a collective blocks one while it waits.

    A device can wait in two at once. With no thread left for another device, the step would then hang.
    """
    asked = os.environ.get("PJRT_NPROC") or os.environ.get("NPROC") or ""
    if devices > 1 and (int(asked) if asked.isdecimal() else core_count()) < 2 * devices:
        os.environ["PJRT_NPROC"] = str(2 * devices)


def stop_preemption_on_waking() -> None:
    """Give this process's threads, and so those that they start, Linux's batch policy, unless they have another.

    A thread that sends through Gloo wakes Gloo's own thread. On the same core that one would take over at once,
    and hold each message up for milliseconds.
    """
    if not hasattr(os, "SCHED_BATCH"):
        return
    with suppress(OSError):  # A sandbox may hide the threads or forbid the call. It costs only speed.
        for thread in map(int, os.listdir("/proc/self/task")):
            with suppress(ProcessLookupError):
                if os.sched_getscheduler(thread) == os.SCHED_OTHER:
                    os.sched_setscheduler(thread, os.SCHED_BATCH, os.sched_param(0))
