"""Process-wide set-up: CPU devices, the allocator, and joining a job of several processes."""

import os
import socket
from importlib.util import find_spec

import jax

from meshloom import _cluster
from meshloom._base.counts import checked_count
from meshloom._cluster import environment, faults, wire
from meshloom._cluster.channel import Channel
from meshloom._cluster.cpu_settings import keep_freed_memory, stop_preemption_on_waking
from meshloom._cluster.faults import Fault, HostError, Timeouts

# The side channel finds faults and names the rank. JAX's own timers must not fire first.
_LONG_SECONDS = 7 * 24 * 3600


def initialize(
    *,
    cpu_devices: int | None = None,
    stall_timeout: float | None = None,
    startup_timeout: float | None = None,
) -> None:
    """Set this process up, and join the job that started it, if any. Call it before JAX computes anything.

    It joins the jobs of `meshloom launch`, SLURM, Open MPI and TPU VMs. When JAX computes on the CPU,
    it also has glibc keep freed memory for reuse, and gives the threads of a job Linux's batch policy.

    Args:
        cpu_devices: How many CPU devices this process has. An accelerator stays the default if there is one.
        stall_timeout: Seconds that a process may keep the others waiting, compilation aside, before the job
            ends. The default is the launcher's `--stall-timeout`, or 300.
        startup_timeout: Seconds to wait for all processes to start. The default is the launcher's
            `--startup-timeout`, or 300.
    """
    timeouts = Timeouts.choose(stall_timeout, startup_timeout)
    if cpu_devices is not None:
        _make_cpu_devices(checked_count("cpu_devices", cpu_devices))
    # Best done before JAX starts its threads, each of which takes an arena.
    surely_cpu = not environment.may_have_accelerator()
    if surely_cpu:
        keep_freed_memory()
    job = environment.find_job()
    if job is not None and not jax.distributed.is_initialized():
        with faults.joining():
            _join(job, timeouts)
    channel = _cluster.connect(timeouts)
    if channel is not None and (stall_timeout or startup_timeout):
        channel.set_timeouts(timeouts)
    if not surely_cpu and jax.default_backend() == "cpu":
        keep_freed_memory()
    if jax.distributed.is_initialized() and jax.default_backend() == "cpu":
        stop_preemption_on_waking()


def _make_cpu_devices(count: int) -> None:
    try:
        jax.config.update("jax_num_cpu_devices", count)
    except RuntimeError:
        present = jax.local_device_count("cpu")
        if present != count:
            raise _too_late(f"for cpu_devices={count}", f"with {present}") from None


def _too_late(purpose: str, state: str) -> RuntimeError:
    return RuntimeError(
        f"it is too late {purpose}: JAX has already started, {state}. "
        "Call meshloom.initialize() before anything that makes an array or asks for devices."
    )


def _has_started() -> bool:
    """JAX tells this only by refusing a change of settings."""
    count = jax.config.jax_num_cpu_devices  # type: ignore[attr-defined]
    try:
        jax.config.update("jax_num_cpu_devices", count + 1)
    except RuntimeError:
        return True
    jax.config.update("jax_num_cpu_devices", count)
    return False


def _join(job: environment.Job, timeouts: Timeouts) -> None:
    if _has_started():
        raise _too_late("to join the other processes", "alone")
    if jax.config.jax_cpu_collectives_implementation is None:  # type: ignore[attr-defined]
        jax.config.update("jax_cpu_collectives_implementation", "gloo")
    # That service swallows SIGTERM, so neither Python's handlers nor the default action would run.
    if "JAX_ENABLE_PREEMPTION_SERVICE" not in os.environ:
        jax.config.update("jax_enable_preemption_service", False)
    name = socket.gethostname()
    address = wire.resolve(name, "this machine's host name", "Gloo needs it: add it to /etc/hosts.")
    if job.starter == "launch":
        _join_launcher(timeouts)
        if jax.default_backend() == "cpu":
            _check_reachable(name, address)
    else:
        _start_jax(timeouts, num_processes=job.count, **_detection(job))
    os.environ[environment.MEMBER] = str(os.getpid())


def _detection(job: environment.Job) -> dict[str, object]:
    """How JAX finds its place in another starter's job. A named method keeps it from trying the rest."""
    if job.starter == "tpu":
        return {}
    if job.starter == "slurm" or "OMPI_MCA_orte_hnp_uri" in os.environ:
        return {"cluster_detection_method": job.starter}
    # Open MPI 5 no longer puts an address in the environment.
    if "JAX_COORDINATOR_ADDRESS" in os.environ:
        place: dict[str, object] = {"process_id": environment.whole_number("OMPI_COMM_WORLD_RANK")}
        if "JAX_LOCAL_DEVICE_IDS" not in os.environ:
            place["local_device_ids"] = [environment.whole_number("OMPI_COMM_WORLD_LOCAL_RANK")]
        return place | {"cluster_detection_method": "deactivate"}
    if find_spec("mpi4py") is None:
        raise ValueError(
            "this Open MPI does not say where rank 0 is. Install mpi4py, "
            "or pass a free port on rank 0's machine: mpirun -x JAX_COORDINATOR_ADDRESS=HOST:PORT"
        )
    return {"cluster_detection_method": "mpi4py"}


def _join_launcher(timeouts: Timeouts) -> None:
    """Open the side channel first, so that a failure to start has a plain message too."""
    count, rank = environment.whole_number(environment.COUNT), environment.whole_number(environment.RANK)
    if rank >= count:
        raise ValueError(f"{environment.RANK} is {rank}, but must be below {environment.COUNT}, {count}")
    host, port = wire.parse_address(os.environ.get(environment.COORDINATOR, ""))
    channel = Channel(rank, count, timeouts)
    if rank == 0:
        channel.host(wire.listen(host, port))
    else:
        channel.join(host, port)
    channel.exchange("start-up")
    jax_port = channel.exchange("JAX's port", wire.free_port(host) if rank == 0 else None)[0]
    try:
        _start_jax(
            timeouts,
            coordinator_address=wire.format_address(host, jax_port),
            coordinator_bind_address=wire.format_address(wire.interface_for(host), jax_port),
            num_processes=count,
            process_id=rank,
            local_device_ids=_own_gpus(),
            cluster_detection_method="deactivate",
        )
    except RuntimeError as error:
        raise HostError(Fault("transient", [rank], f"rank {rank} could not start JAX: {error}")) from error
    with _cluster.compiling():
        index = jax.process_index()
    indices = channel.exchange("process indices", index)
    channel.order = sorted(range(count), key=indices.__getitem__)
    _cluster.adopt(channel)


def _start_jax(timeouts: Timeouts, **place: object) -> None:
    jax.distributed.initialize(
        initialization_timeout=int(min(max(timeouts.startup, 30), _LONG_SECONDS)),
        heartbeat_timeout_seconds=_LONG_SECONDS,
        shutdown_timeout_seconds=_LONG_SECONDS,
        **place,  # type: ignore[arg-type]
    )


def _own_gpus() -> list[int] | None:
    """This process's share of its machine's GPUs, or None to leave the choice to JAX."""
    gpus = environment.gpu_count() if environment.may_have_accelerator() else 0
    if not gpus or environment.LOCAL_COUNT not in os.environ or "JAX_LOCAL_DEVICE_IDS" in os.environ:
        return None
    processes = environment.whole_number(environment.LOCAL_COUNT)
    share = gpus // processes
    if not share:
        raise ValueError(
            f"{processes} processes cannot share {gpus} GPU(s). "
            "Start at most one for each GPU, or set JAX_PLATFORMS=cpu."
        )
    first = environment.whole_number(environment.LOCAL_RANK) * share
    return list(range(first, first + share))


def _check_reachable(name: str, address: str) -> None:
    """Gloo tells its peers to call the address of the host's name, which many systems map to loopback."""
    places = _cluster.exchange("addresses", [environment.machine(), name, address])
    if len({machine for machine, _, _ in places}) > 1:
        for rank, (_, name, address) in enumerate(places):
            if wire.is_loopback(address):
                raise OSError(
                    f"the host name of rank {rank}, {name!r}, resolves there to {address}, which other "
                    "machines cannot reach. Gloo needs it: map it to the machine's own address in /etc/hosts."
                )
