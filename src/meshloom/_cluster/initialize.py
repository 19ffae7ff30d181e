"""Process-wide set-up: CPU devices, the allocator, and joining a job of several processes."""

import os
import socket
from importlib.util import find_spec

import jax

from meshloom import _cluster
from meshloom._base.counts import checked_count
from meshloom._base.host import is_host
from meshloom._cluster import environment, faults, gpus, processor, wire
from meshloom._cluster.channel import Channel
from meshloom._cluster.cpu_settings import add_threads_for, keep_freed_memory, stop_preemption_on_waking
from meshloom._cluster.faults import Fault, HostError, Timeouts
from meshloom._cluster.identity import Identity, secret_needed
from meshloom._cluster.recovery.attempt import can_restart, current_attempt
from meshloom._cluster.recovery.imports import excusing_variables
from meshloom._cluster.watch import State, activity

# The side channel finds faults and names the rank. JAX's own timers must not fire first.
_LONG_SECONDS = 7 * 24 * 3600
_LEAD_SECONDS = 30

_GIVE_ADDRESS = "set JAX_COORDINATOR_ADDRESS to HOST:PORT, a free port on rank 0's machine"
# For each starter whose jobs JAX finds, its name and the way out if JAX does not.
_STARTERS = {
    "ompi": ("Open MPI", f"Install mpi4py, or {_GIVE_ADDRESS}, as with mpirun -x JAX_COORDINATOR_ADDRESS=HOST:PORT"),
    "mpich": ("MPI", f"Install mpi4py, or {_GIVE_ADDRESS}"),
    "tpu": ("a TPU slice", "Set TPU_WORKER_HOSTNAMES and TPU_WORKER_ID on each host"),
    "kubernetes": ("Kubernetes", "Install 'jax[k8s]', and give the Job a headless service and the right to read pods"),
    "torchrun": ("torchrun", "Start it with `meshloom launch`"),
}


def initialize(
    *,
    cpu_devices: int | None = None,
    stall_timeout: float | None = None,
    startup_timeout: float | None = None,
) -> None:
    """Set this process up, and join the job that started it, if any. Call it before JAX computes anything.

    It joins the jobs of `meshloom launch`, SLURM, MPI, TPU VMs and Kubernetes, and raises if it sees a job that it
    cannot join. When JAX computes on the CPU, it also has glibc keep freed memory for reuse, and gives the threads of
    a job Linux's batch policy.

    Args:
        cpu_devices: How many CPU devices this process has. An accelerator stays the default if there is one.
        stall_timeout: Seconds after which the job ends if one process keeps the others waiting and shows no sign of
            work, or if none does any. The default is the launcher's `--stall-timeout`, or 300.
        startup_timeout: Seconds to wait for all processes to start, and again for their devices. The default is the
            launcher's `--startup-timeout`, or 300.

    Raises:
        ValueError: An argument is not a positive number, or this process is part of a job that it cannot join.
        RuntimeError: JAX has started already, so it is too late to make the devices or to join the job.
        ConnectionError: Another process of the job did not start in time, or failed while starting.

    Example:
        ```python
        import meshloom as ml

        ml.initialize(cpu_devices=8)  # To try a mesh out on a machine with no accelerator.
        print(ml.Mesh("data:-1"))
        ```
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
        with faults.joining(), excusing_variables():
            _join(job, timeouts)
            _cluster.connect(timeouts)
            processor.share_flags()
    elif jax.distributed.is_initialized():
        _start_backend(timeouts)
    elif can_restart() and (own := _gpus_of_place()) and not has_started():
        jax.config.update("jax_cuda_visible_devices", ",".join(map(str, own)))
    channel = _cluster.connect(timeouts)
    if channel is not None and (stall_timeout or startup_timeout):
        channel.set_timeouts(timeouts)
    if not surely_cpu and is_host(jax.default_backend()):
        keep_freed_memory()
    if jax.distributed.is_initialized() and is_host(jax.default_backend()):
        stop_preemption_on_waking()


def _make_cpu_devices(count: int) -> None:
    try:
        jax.config.update("jax_num_cpu_devices", count)
        add_threads_for(count)
    except RuntimeError:
        present = jax.local_device_count("cpu")
        if present != count:
            raise _too_late(f"for cpu_devices={count}", f"with {present}") from None


def _too_late(purpose: str, state: str) -> RuntimeError:
    return RuntimeError(
        f"it is too late {purpose}: JAX has already started, {state}. "
        "Call meshloom.initialize() before anything that makes an array or asks for devices."
    )


def has_started() -> bool:
    """JAX tells this only by refusing a change of settings."""
    count = jax.config.jax_num_cpu_devices  # type: ignore[attr-defined]
    try:
        jax.config.update("jax_num_cpu_devices", count + 1)
    except RuntimeError:
        return True
    jax.config.update("jax_num_cpu_devices", count)
    return False


def _join(job: environment.Job, timeouts: Timeouts) -> None:
    if has_started():
        raise _too_late("to join the other processes", "alone")
    if jax.config.jax_cpu_collectives_implementation is None:  # type: ignore[attr-defined]
        jax.config.update("jax_cpu_collectives_implementation", "gloo")
    # That service swallows SIGTERM, so neither Python's handlers nor the default action would run.
    if "JAX_ENABLE_PREEMPTION_SERVICE" not in os.environ:
        jax.config.update("jax_enable_preemption_service", False)
    name = socket.gethostname()
    address = wire.resolve(name, "this machine's host name", "Gloo needs it: add it to /etc/hosts.")
    if (coordinator := job.coordinator()) is not None:
        _join_at(*wire.parse_address(coordinator), job, timeouts)
        if is_host(jax.default_backend()):
            _check_reachable(name, address)
    else:
        _join_as_jax_does(job, timeouts)
    os.environ[environment.MEMBER] = str(os.getpid())


def _join_as_jax_does(job: environment.Job, timeouts: Timeouts) -> None:
    starter, remedy = _STARTERS[job.starter]
    try:
        method, own_gpus = _detection_method(job), _scheduled_gpus(job)
        with faults.within(timeouts.startup, f"for the other processes of {starter} to join"):
            _start_jax(timeouts, num_processes=job.count, local_device_ids=own_gpus, cluster_detection_method=method)
    except Exception as error:  # JAX's detection lets through the errors of whichever client it uses.
        cause = "JAX does not find rank 0" if "should be defined" in str(error) else str(error).rstrip(".")
        raise ValueError(
            f"this looks like one process of a job of {starter}, but it cannot join the others: {cause}. "
            f"{remedy}. To run each process alone, set {environment.COUNT}=1."
        ) from error
    _start_backend(timeouts)


def _detection_method(job: environment.Job) -> str | None:
    """None lets JAX choose. An MPI job names its own, or JAX could take it for the SLURM job round it."""
    if job.starter in ("tpu", "kubernetes"):
        return None
    if job.starter == "torchrun":
        raise ValueError("JAX does not know that starter")
    if job.starter == "ompi" and "OMPI_MCA_orte_hnp_uri" in os.environ:
        return "ompi"
    if find_spec("mpi4py") is None:
        raise ValueError("this MPI does not say where rank 0 is")
    return "mpi4py"


def _start_backend(timeouts: Timeouts) -> None:
    with faults.within(timeouts.startup, "for the devices of the other processes"):
        jax.process_index()


def _join_at(host: str, port: int, job: environment.Job, timeouts: Timeouts) -> None:
    """Open the side channel first, so that strangers are refused and a failure to start is named too."""
    count, rank = job.count or 1, job.rank()
    interface = host
    if rank == 0 and job.starter != "launch" and (bound := os.environ.get("JAX_COORDINATOR_BIND_ADDRESS")):
        interface, port = wire.parse_address(bound)
    attempt = current_attempt()
    identity = Identity.of_environment(attempt.name if attempt else job.name())
    if not identity.secret and not wire.is_loopback(wire.resolve_coordinator(interface)):
        raise secret_needed(f"a job whose rank 0 listens at {interface}")
    channel = Channel(rank, count, timeouts, identity)
    if rank == 0:
        channel.host(wire.listen(interface, port))
    else:
        channel.join(host, port)
    channel.exchange("start-up")
    own_gpus = _launched_gpus(job, channel) if job.starter == "launch" else _scheduled_gpus(job)
    jax_port = channel.exchange("JAX's port", wire.free_port(interface) if rank == 0 else None)[0]
    with activity.marked(State.STARTING):
        try:
            _start_jax(
                timeouts,
                coordinator_address=wire.format_address(host, jax_port),
                coordinator_bind_address=wire.format_address(wire.interface_for(interface), jax_port),
                num_processes=count,
                process_id=rank,
                local_device_ids=own_gpus,
                cluster_detection_method="deactivate",
            )
        except RuntimeError as error:
            raise HostError(Fault("transient", [rank], f"rank {rank} could not start JAX: {error}")) from error
        index = jax.process_index()
    indices = channel.exchange("process indices", index)
    channel.order = sorted(range(count), key=indices.__getitem__)
    _cluster.adopt(channel)


def _start_jax(timeouts: Timeouts, **place: object) -> None:
    jax.distributed.initialize(
        initialization_timeout=int(min(timeouts.startup + _LEAD_SECONDS, _LONG_SECONDS)),
        heartbeat_timeout_seconds=_LONG_SECONDS,
        shutdown_timeout_seconds=_LONG_SECONDS,
        **place,  # type: ignore[arg-type]
    )


def _scheduled_gpus(job: environment.Job) -> list[int] | None:
    local_rank = job.local_rank()
    return None if local_rank is None else gpus.one_for(local_rank)


def _gpus_of_place() -> list[int] | None:
    """Those of a process that is left out stay unused, since they may be why it failed."""
    place, places = map(environment.whole_number, (environment.LOCAL_RANK, environment.LOCAL_COUNT))
    return gpus.equal_share(place, places) if 1 < places <= gpus.visible_count() else None


def _launched_gpus(job: environment.Job, channel: Channel) -> list[int] | None:
    """A launcher's ranks share the GPUs that they see alike. One that was given its own keeps them."""
    local_rank = job.local_rank() if environment.LOCAL_COUNT in os.environ else None
    attempt = current_attempt()
    ours = (
        None
        if local_rank is None
        else [attempt.first_rank if attempt else channel.rank - local_rank, *gpus.restrictions()]
    )
    sharers = [rank for rank, theirs in enumerate(channel.exchange("the GPUs", ours)) if theirs == ours]
    if attempt and len(sharers) == attempt.own_count:
        return _gpus_of_place() or gpus.equal_share(sharers.index(channel.rank), len(sharers))
    return None if ours is None else gpus.equal_share(sharers.index(channel.rank), len(sharers))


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
