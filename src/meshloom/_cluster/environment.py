"""What the environment says about the job that this process belongs to. Nothing here needs JAX."""

import os
import re
import socket
from contextlib import suppress
from dataclasses import dataclass
from glob import glob
from pathlib import Path

# The launcher's variables.
COUNT = "MESHLOOM_PROCESS_COUNT"
RANK = "MESHLOOM_RANK"
LOCAL_COUNT = "MESHLOOM_LOCAL_COUNT"
LOCAL_RANK = "MESHLOOM_LOCAL_RANK"
COORDINATOR = "MESHLOOM_COORDINATOR"
SECRET = "MESHLOOM_SECRET"
RESTARTS = "MESHLOOM_RESTARTS"
REPORTS = "MESHLOOM_REPORTS"
ATTEMPT = "MESHLOOM_ATTEMPT"
STALL_TIMEOUT = "MESHLOOM_STALL_TIMEOUT"
STARTUP_TIMEOUT = "MESHLOOM_STARTUP_TIMEOUT"

# The id of the process that joined. Its children inherit the job's variables, but are not part of the job.
MEMBER = "MESHLOOM_MEMBER"


# The variables in which a starter gives a process's rank, in the job and on its machine.
_RANKS = {
    "launch": (RANK, LOCAL_RANK),
    "slurm": ("SLURM_PROCID", "SLURM_LOCALID"),
    "ompi": ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"),
    "mpich": ("PMI_RANK", "MPI_LOCALRANKID"),
}


@dataclass(frozen=True)
class Job:
    starter: str
    """One of "launch", "ompi", "mpich", "slurm", "tpu", "kubernetes" and "torchrun"."""
    count: int | None
    """None where only a server of the cluster knows."""

    def rank(self) -> int:
        name = _RANKS[self.starter][0]
        rank = whole_number(name)
        if self.count is not None and rank >= self.count:
            raise ValueError(f"{name} is {rank}, but must be below the number of processes, {self.count}")
        return rank

    def local_rank(self) -> int | None:
        name = _RANKS[self.starter][1] if self.starter in _RANKS else None
        return whole_number(name) if name and name in os.environ else None

    def name(self) -> str:
        """What tells this job from the scheduler's others."""
        variables = {"slurm": ("SLURM_JOB_ID", "SLURM_STEP_ID"), "ompi": ("PMIX_NAMESPACE",)}.get(self.starter, ())
        return "".join(f" {os.environ[variable]}" for variable in variables if variable in os.environ)

    def coordinator(self) -> str | None:
        """Where rank 0 listens, if the environment says so as well as which rank this is."""
        env = os.environ
        if self.starter == "launch":
            return env.get(COORDINATOR, "")
        if self.starter in _RANKS and env.get("JAX_COORDINATOR_ADDRESS"):
            return env["JAX_COORDINATOR_ADDRESS"]
        if self.starter != "slurm":
            return None
        host = re.sub(r"\[(\d+)[^]]*]", r"\1", env["SLURM_STEP_NODELIST"]).partition(",")[0]
        # The range is JAX's. Steps of one allocation may run side by side, so each has its own port.
        number = whole_number("SLURM_JOB_ID") + (whole_number("SLURM_STEP_ID") if "SLURM_STEP_ID" in env else 0)
        return f"{host}:{env.get('JAX_COORDINATOR_PORT') or 61440 + number % 4096}"


def find_job() -> Job | None:
    """The job that this process seems to be part of, or None if it is alone.

    JAX has no call that asks this without joining, and joining opens ports and may ask servers.
    """
    env = os.environ
    if not is_member():
        return None
    # A batch script sees SLURM_NTASKS too, but only the tasks of `srun` see the step's variables.
    under_srun = "SLURM_STEP_NODELIST" in env and "SLURM_NTASKS" in env
    if COUNT in env:
        job = Job("launch", whole_number(COUNT))
    elif "OMPI_COMM_WORLD_SIZE" in env:
        job = Job("ompi", whole_number("OMPI_COMM_WORLD_SIZE"))
    # `srun` may set the first itself. MPICH's starter sets both, and may have reached this machine by `srun`.
    elif "PMI_SIZE" in env and ("MPI_LOCALRANKID" in env or not under_srun):
        job = Job("mpich", whole_number("PMI_SIZE"))
    elif "TORCHELASTIC_RUN_ID" in env and "WORLD_SIZE" in env:
        job = Job("torchrun", whole_number("WORLD_SIZE"))
    elif under_srun:
        job = Job("slurm", whole_number("SLURM_STEP_NUM_TASKS" if "SLURM_STEP_NUM_TASKS" in env else "SLURM_NTASKS"))
    elif tpus := _tpu_job():
        job = tpus
    # Only the pods of an Indexed Job have ranks. Any other pod is alone.
    elif "KUBERNETES_SERVICE_HOST" in env and "JOB_COMPLETION_INDEX" in env:
        job = Job("kubernetes", None)
    else:
        return None
    return None if job.count == 1 else job


def is_member() -> bool:
    """False in the child of a process that has joined a job."""
    return os.environ.get(MEMBER, str(os.getpid())) == str(os.getpid())


def _tpu_job() -> Job | None:
    env = os.environ
    if "tpu" not in (env.get("JAX_PLATFORMS") or "tpu"):
        return None
    workers = env.get("TPU_PROCESS_ADDRESSES") or env.get("TPU_WORKER_HOSTNAMES")
    if path := env.get("TPU_PROCESS_ADDRESSES_PATH"):
        try:
            workers = Path(path).read_text(errors="replace").strip()
        except OSError as error:
            raise OSError(f"cannot read {path}, which TPU_PROCESS_ADDRESSES_PATH names: {error.strerror}") from None
        if not workers:
            raise ValueError(f"{path}, which TPU_PROCESS_ADDRESSES_PATH names, lists no address")
    if workers:
        slices = whole_number("MEGASCALE_NUM_SLICES") if env.get("MEGASCALE_NUM_SLICES") else 1
        return Job("tpu", len(workers.split(",")) * slices)
    # Importing JAX sets the first of these on a machine with TPU chips, and the second on any other.
    return Job("tpu", None) if "TPU_ML_PLATFORM" in env and "TPU_SKIP_MDS_QUERY" not in env else None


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


def spare_memory_bytes() -> int:
    """What could be taken without harm, within a container's limit too. Only Linux knows."""
    spare = memory_bytes()
    with suppress(OSError, KeyError):
        spare = _counts(Path("/proc/meminfo"))["MemAvailable:"] * 1024
        group = Path("/sys/fs/cgroup" + Path("/proc/self/cgroup").read_text().partition("0::")[2].strip())
        for folder in (group, *group.parents):
            if (file := folder / "memory.max").exists() and (limit := file.read_text().strip()).isdecimal():
                used = _counts(folder / "memory.stat")
                spare = min(spare, int(limit) - used["anon"] - used["shmem"])
    return spare


def _counts(file: Path) -> dict[str, int]:
    return {name: int(count) for name, count, *_ in map(str.split, file.read_text().splitlines())}


def may_have_accelerator() -> bool:
    """False only if JAX is sure to compute on the CPU."""
    if platforms := os.environ.get("JAX_PLATFORMS"):
        return not platforms.startswith("cpu")
    return any(map(glob, ("/dev/nvidia*", "/dev/kfd", "/dev/dxg", "/dev/accel*", "/dev/vfio/[0-9]*")))


def machine() -> str:
    """A name that processes share when they can reach each other on loopback."""
    return namespace("net") or socket.gethostname()


def namespace(kind: str) -> str | None:
    """A name for this process's Linux namespace of that kind, which no other machine or boot has."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink(f"/proc/self/ns/{kind}")
    except OSError:
        return None
