"""What the environment says about the job that this process belongs to. Nothing here needs JAX."""

import os
import socket
from dataclasses import dataclass
from glob import glob

# The launcher's variables.
COUNT = "MESHLOOM_PROCESS_COUNT"
RANK = "MESHLOOM_RANK"
LOCAL_COUNT = "MESHLOOM_LOCAL_COUNT"
LOCAL_RANK = "MESHLOOM_LOCAL_RANK"
COORDINATOR = "MESHLOOM_COORDINATOR"
RESTARTS = "MESHLOOM_RESTARTS"
REPORTS = "MESHLOOM_REPORTS"
STALL_TIMEOUT = "MESHLOOM_STALL_TIMEOUT"
STARTUP_TIMEOUT = "MESHLOOM_STARTUP_TIMEOUT"

# The id of the process that joined. Its children inherit the job's variables, but are not part of the job.
MEMBER = "MESHLOOM_MEMBER"


@dataclass(frozen=True)
class Job:
    starter: str
    """One of "launch", "slurm", "ompi" and "tpu"."""
    count: int | None
    """None where only the TPU VM's metadata server knows."""


def find_job() -> Job | None:
    """The job that started this process, or None if it is alone."""
    env = os.environ
    if env.get(MEMBER, str(os.getpid())) != str(os.getpid()):
        return None
    if COUNT in env:
        job = Job("launch", whole_number(COUNT))
    elif "OMPI_COMM_WORLD_SIZE" in env:
        job = Job("ompi", whole_number("OMPI_COMM_WORLD_SIZE"))
    # A batch script sees SLURM_NTASKS too, but only the tasks of `srun` see the step's variables.
    elif "SLURM_STEP_NODELIST" in env and "SLURM_NTASKS" in env:
        name = "SLURM_STEP_NUM_TASKS" if "SLURM_STEP_NUM_TASKS" in env else "SLURM_NTASKS"
        job = Job("slurm", whole_number(name))
    elif "tpu" not in (env.get("JAX_PLATFORMS") or "tpu"):
        return None
    elif workers := env.get("TPU_PROCESS_ADDRESSES") or env.get("TPU_WORKER_HOSTNAMES"):
        slices = int(env.get("MEGASCALE_NUM_SLICES") or 1)
        job = Job("tpu", len(workers.split(",")) * slices)
    # Importing JAX sets the first of these on a machine with TPU chips, and the second on any other.
    elif "TPU_ML_PLATFORM" in env and "TPU_SKIP_MDS_QUERY" not in env:
        job = Job("tpu", None)
    else:
        return None
    return None if job.count == 1 else job


def process_count() -> int:
    """The number of processes in the job, as far as the environment tells."""
    job = find_job()
    return (job and job.count) or 1


def whole_number(name: str) -> int:
    text = os.environ.get(name, "")
    if not text.isdecimal():
        raise ValueError(f"the environment variable {name} must be a whole number, not {text!r}")
    return int(text)


def core_count() -> int:
    """The number of CPU cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def memory_bytes() -> int:
    """This machine's physical memory."""
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def gpu_count() -> int:
    """The number of NVIDIA GPUs that this process may use."""
    present = len(glob("/dev/nvidia[0-9]*"))
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return present if visible is None else min(present, len(list(filter(None, visible.split(",")))))


def may_have_accelerator() -> bool:
    """False only if JAX is sure to compute on the CPU."""
    if platforms := os.environ.get("JAX_PLATFORMS"):
        return not platforms.startswith("cpu")
    return any(map(glob, ("/dev/nvidia*", "/dev/kfd", "/dev/dxg", "/dev/accel*", "/dev/vfio/[0-9]*")))


def machine() -> str:
    """A name that processes share when they can reach each other on loopback."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as boot:
            return f"{boot.read().strip()} {os.readlink('/proc/self/ns/net')}"
    except OSError:
        return socket.gethostname()
